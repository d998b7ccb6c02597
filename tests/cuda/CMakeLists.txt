# cuda/ compiled for the host, against the simulation's headers. It needs no part of CUDA.
include(${PROJECT_SOURCE_DIR}/cuda/python.cmake)
include(${PROJECT_SOURCE_DIR}/cuda/sources.cmake)
set_source_files_properties(${nonlin_kernel_sources} PROPERTIES LANGUAGE CXX)

# Without these instructions the results are the same, but slow.
include(CheckCXXSourceRuns)
check_cxx_source_runs([[
  int main() { return !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("f16c"); }
]] NONLIN_HOST_HAS_FMA)

add_library(simulation OBJECT
  ${nonlin_kernel_sources}
  ${nonlin_host_sources}
  simulation/cublas.cpp
  simulation/cudnn.cpp
  simulation/library.cpp
  simulation/runtime.cpp
  simulation/threads.cpp)
target_include_directories(simulation PUBLIC ${PROJECT_SOURCE_DIR} simulation simulation/include)
target_compile_definitions(simulation PUBLIC NL_TARGET_SCALAR)
target_compile_options(simulation PUBLIC -O1 -Wno-unknown-pragmas -fno-strict-aliasing
  "$<$<BOOL:${NONLIN_HOST_HAS_FMA}>:-mfma;-mf16c>"
  "$<$<BOOL:${NONLIN_SANITIZE}>:-fsanitize=alignment;--param=asan-stack=0>")
target_link_libraries(simulation PUBLIC nonlin_options)

# Python gets the plain simulation, and its C++ tests need the sanitizers.
if(NOT NONLIN_SANITIZE)
  pybind11_add_module(simulated_cuda NO_EXTRAS simulation/module.cpp)
  set_target_properties(simulated_cuda PROPERTIES OUTPUT_NAME _cuda)
  target_link_libraries(simulated_cuda PRIVATE simulation)
  return()
endif()

add_executable(nonlin_cuda_tests
  cudnn_test.cpp
  elementwise_test.cpp
  lrn_test.cpp
  products_test.cpp
  rows_test.cpp
  runtime_test.cpp
  simulation_test.cpp)
# Under AddressSanitizer, libcudnn.so.9 cannot find this part of itself.
nonlin_find_in_package(real_cudnn nvidia-cudnn-cu13 libcudnn_ops.so.9)
set_source_files_properties(cudnn_test.cpp PROPERTIES
  COMPILE_DEFINITIONS NL_REAL_CUDNN="${real_cudnn}")
find_package(GTest QUIET)
target_link_libraries(nonlin_cuda_tests PRIVATE
  simulation nonlin_cpu GTest::gtest_main ${CMAKE_DL_LIBS})

include(GoogleTest)
gtest_discover_tests(nonlin_cuda_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
  PROPERTIES LABELS simulation)
