# What both the real module and its simulation compile.
set(nonlin_kernel_sources
  elementwise/dense_bfloat16.cu
  elementwise/dense_float16.cu
  elementwise/dense_float32.cu
  elementwise/dense_float64.cu
  rows/softmax.cu
  rows/softmax_backward.cu
  rows/cross_entropy.cu
  products/bilinear.cu
  elementwise/chain.cu
  copy.cu
  elementwise/elementwise.cu
  lrn/lrn.cu
  lrn/lrn_passes.cu
  lrn/lrn_tiles.cu
  rows/sum.cu)
list(TRANSFORM nonlin_kernel_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/kernels/)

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
