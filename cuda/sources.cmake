# What both the real module and its simulation compile.
set(nonlin_kernel_sources
  copy.cu
  elementwise/chain.cu
  elementwise/elementwise.cu
  elementwise/partials.cu
  lrn/lrn.cu
  lrn/lrn_columns.cu
  lrn/lrn_passes.cu
  lrn/lrn_tiles.cu
  products/bilinear.cu
  rows/rows.cu)
list(TRANSFORM nonlin_kernel_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/kernels/)

# A file for each type, so that they compile side by side.
foreach(folder elementwise rows)
  foreach(type __half __nv_bfloat16 float double)
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${folder}_${type}.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT
      "#define NL_STORAGE ${type}\n#include \"cuda/kernels/${folder}/typed.cu\"\n")
    list(APPEND nonlin_kernel_sources ${source})
  endforeach()
endforeach()

set(nonlin_host_sources
  backend.cpp
  bilinear.cpp
  cudnn_backend.cpp
  graph.cpp
  kernels/rows/row_plan.cpp
  layout.cpp
  libraries/cublas.cpp
  libraries/cudnn.cpp
  matmul.cpp
  runtime/device.cpp
  runtime/memory.cpp)
list(TRANSFORM nonlin_host_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
