cmake_minimum_required(VERSION 3.25)
project(nonlin LANGUAGES CXX)

option(NONLIN_CUDA "Build the CUDA and cuDNN backends" OFF)
option(NONLIN_SIMULATION "With the tests, run the CUDA kernels on the host" OFF)
option(NONLIN_TESTS "Build the C++ tests" OFF)
option(NONLIN_PORTABLE512 "For the tests, add portable kernels with the width of AVX-512" OFF)
option(NONLIN_SANITIZE "Check addresses and undefined behaviour, for the C++ tests" OFF)
option(NONLIN_WERROR "Treat warnings as errors" OFF)
set(NONLIN_ISAS all CACHE STRING
  "The instruction sets to compile: all, usable (on this machine), best, or names with commas")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE)
  # With them, a build in another folder would find nothing in the cache.
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(nonlin_options INTERFACE)
target_include_directories(nonlin_options INTERFACE cpp)
# The maths depends on which operations are fused, so it says so itself.
target_compile_options(nonlin_options INTERFACE
  -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-missing-braces
  $<$<BOOL:${NONLIN_WERROR}>:-Werror>)
if(NONLIN_SANITIZE)
  # The other checks would pin each of a kernel's vectors in memory, and take ten times as long to
  # compile. Everything but the kernels has them.
  target_compile_options(nonlin_options INTERFACE -O1 -fno-sanitize-recover=all
    -fsanitize=address,shift,signed-integer-overflow,integer-divide-by-zero,bool
    -fno-sanitize-address-use-after-scope)
  target_link_options(nonlin_options INTERFACE -fsanitize=address,undefined)
endif()

add_library(nonlin_cpu STATIC
  cpp/core/graph.cpp
  cpp/cpu/attention/backward.cpp
  cpp/cpu/attention/forward.cpp
  cpp/cpu/attention/key_bits.cpp
  cpp/cpu/bilinear.cpp
  cpp/cpu/bilinear_backward.cpp
  cpp/cpu/runtime/blas.cpp
  cpp/cpu/copy.cpp
  cpp/cpu/access/elements.cpp
  cpp/cpu/elementwise.cpp
  cpp/cpu/runtime/interrupt.cpp
  cpp/cpu/runtime/isa.cpp
  cpp/cpu/lrn.cpp
  cpp/cpu/matmul.cpp
  cpp/cpu/runtime/memory.cpp
  cpp/cpu/products.cpp
  cpp/cpu/access/row_layout.cpp
  cpp/cpu/access/transposed_copy.cpp
  cpp/cpu/rows.cpp
  cpp/cpu/runtime/scratch.cpp
  cpp/cpu/runtime/threads.cpp)
target_link_libraries(nonlin_cpu PUBLIC nonlin_options PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_compile_options(nonlin_cpu PUBLIC $<$<BOOL:${NONLIN_SANITIZE}>:-fsanitize=undefined>)

# A translation unit for each function over rows, which includes only the header of its struct.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cpp/ops/rows/list.h)
file(READ cpp/ops/rows/list.h row_ops)
file(GLOB row_headers cpp/ops/rows/*.h)
foreach(header IN LISTS row_headers)
  file(READ ${header} text)
  string(REGEX MATCHALL "\n(struct|using) [A-Za-z]+" types "${text}")
  list(TRANSFORM types REPLACE "\n[a-z]+ " "")
  cmake_path(GET header FILENAME name)
  foreach(op IN LISTS types)
    if(row_ops MATCHES ", ${op}\\)")
      configure_file(cpp/cpu/kernels/row_op.cpp.in rows/${op}.cpp)
      list(APPEND row_sources ${PROJECT_BINARY_DIR}/rows/${op}.cpp)
    endif()
  endforeach()
endforeach()

# Takes the tests for optional arrays out of the short loops.
set_source_files_properties(${row_sources} PROPERTIES COMPILE_OPTIONS
  "$<$<CXX_COMPILER_ID:GNU>:-funswitch-loops;--param=max-unswitch-insns=100>")

# Compiles the kernels for one instruction set, if it is wanted. `feature` is a macro that the
# compiler defines on a processor that has the set. The other arguments are its compiler flags.
include(CheckCXXSymbolExists)
function(nonlin_add_isa isa feature)
  set(is_wanted OFF)
  if(NONLIN_ISAS STREQUAL usable OR (NONLIN_ISAS STREQUAL best AND NOT has_an_isa))
    set(CMAKE_REQUIRED_FLAGS ${native_flag})
    check_cxx_symbol_exists(${feature} "" NONLIN_RUNS_${isa})
    set(is_wanted ${NONLIN_RUNS_${isa}})
  endif()
  if(NOT (is_wanted OR NONLIN_ISAS STREQUAL all OR ",${NONLIN_ISAS},portable512," MATCHES ",${isa},"))
    return()
  endif()
  set(has_an_isa ON PARENT_SCOPE)
  string(TOUPPER ${isa} macro)
  add_library(nonlin_${isa} OBJECT
    $<$<NOT:$<STREQUAL:${isa},portable512>>:cpp/cpu/kernels/elementwise.cpp>
    cpp/cpu/kernels/attention.cpp
    cpp/cpu/kernels/bilinear.cpp
    cpp/cpu/kernels/conversions.cpp
    cpp/cpu/kernels/lrn.cpp
    cpp/cpu/kernels/panels.cpp
    cpp/cpu/kernels/products.cpp
    cpp/cpu/kernels/table.cpp
    cpp/cpu/kernels/transpose.cpp
    ${row_sources})
  target_precompile_headers(nonlin_${isa} PRIVATE <ops/lookup.h> <math.h> <numbers> <tuple>)
  target_compile_definitions(nonlin_${isa} PRIVATE NL_TARGET_${macro})
  target_compile_options(nonlin_${isa} PRIVATE ${ARGN})
  target_link_libraries(nonlin_${isa} PRIVATE nonlin_options)
  target_sources(nonlin_cpu PRIVATE $<TARGET_OBJECTS:nonlin_${isa}>)
  set_property(SOURCE cpp/cpu/runtime/isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS NL_HAS_${macro})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(native_flag -march=native)
  # Skylake decodes a loop anew each time if one of its jumps crosses a 32-byte boundary.
  set(aligned_jumps $<$<CXX_COMPILER_ID:GNU>:-Wa$<COMMA>-mbranches-within-32B-boundaries>)
  nonlin_add_isa(avx512 __AVX512VL__
    -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c ${aligned_jumps})
  # GCC's scheduler would shuffle the halves of cache lines, and Intel's cores store those slowly.
  nonlin_add_isa(avx2 __AVX2__
    -mavx2 -mfma -mf16c $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns2> ${aligned_jumps})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  nonlin_add_isa(neon __ARM_NEON)
endif()
nonlin_add_isa(portable __cplusplus)
if(NOT has_an_isa)
  message(FATAL_ERROR "NONLIN_ISAS is ${NONLIN_ISAS}, which names no instruction set of this target")
endif()
if(NONLIN_PORTABLE512)
  nonlin_add_isa(portable512 __cplusplus -O1 -Wno-psabi)
  target_include_directories(nonlin_portable512 BEFORE PRIVATE tests/cpp/portable512)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS
    cpp/bindings/call_key.cpp
    cpp/bindings/calls.cpp
    cpp/bindings/dlpack.cpp
    cpp/bindings/elementwise.cpp
    cpp/bindings/graph.cpp
    cpp/bindings/module.cpp
    cpp/bindings/numpy_arrays.cpp
    cpp/bindings/planned.cpp
    cpp/bindings/settings.cpp
    cpp/bindings/shortcuts.cpp)
  # pybind11 takes longer to compile than all that uses it, so once is enough.
  set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set(blas_file libnonlin_blas${CMAKE_SHARED_LIBRARY_SUFFIX})
  target_compile_definitions(_core PRIVATE
    NL_VERSION="${SKBUILD_PROJECT_VERSION_FULL}" NL_BLAS_FILE="${blas_file}")
  target_link_libraries(_core PRIVATE nonlin_cpu Python::NumPy)
  install(TARGETS _core DESTINATION nonlin)

  # auditwheel would bundle this under another name, and PyTorch would then get a second pool of
  # threads that spins against ours.
  if(LINUX AND OpenMP_gomp_LIBRARY)
    file(REAL_PATH ${OpenMP_gomp_LIBRARY} libgomp)
    install(FILES ${libgomp} DESTINATION nonlin RENAME libgomp.so.1)
    set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)
  endif()

  # The wheel carries OpenBLAS with its licence. It is renamed, so that tools which set the threads
  # of every OpenBLAS in the process leave it at one.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m; \
print(*(f.locate() for f in m.files('scipy-openblas32')), sep=';', end='')"
    OUTPUT_VARIABLE openblas_files COMMAND_ERROR_IS_FATAL ANY)
  foreach(file IN LISTS openblas_files)
    if(file MATCHES "/libscipy_openblas[^/]*$")
      install(FILES ${file} DESTINATION nonlin RENAME ${blas_file})
    elseif(file MATCHES "/LICENSE.txt$")
      install(FILES ${file} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME OpenBLAS.txt)
    endif()
  endforeach()
endif()

if(NONLIN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(NONLIN_CUDA)
  add_subdirectory(cuda)
endif()
if(NONLIN_SIMULATION)
  add_subdirectory(tests/cuda)
endif()
