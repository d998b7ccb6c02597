# An installed GoogleTest comes first, and a download is the last resort.
include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  GIT_SHALLOW ON
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_executable(nonlin_tests
  arithmetic_test.cpp
  attention_test.cpp
  bilinear_test.cpp
  conversion_test.cpp
  elementwise_test.cpp
  graph_test.cpp
  lrn_test.cpp
  math_test.cpp
  memory_test.cpp
  softmax_test.cpp
  threads_test.cpp)
target_link_libraries(nonlin_tests PRIVATE nonlin_cpu GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(nonlin_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

add_executable(kernel_server kernel_server.cpp)
target_link_libraries(kernel_server PRIVATE nonlin_cpu)
