#include "cpu/runtime/blas.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "core/array_view.h"
#include "core/out_of_memory.h"
#include "cpu/runtime/interrupt.h"

namespace nonlin::cpu {
namespace {

constexpr int kRowMajor = 101, kAsItIs = 111, kTransposed = 112;
/// OpenBLAS's 32 MiB, and the stack of a thread that may yet have to start.
constexpr size_t kBufferBytes = size_t{48} << 20;

template <class T>
std::atomic<Gemm<T>> gemm;

std::atomic<int> callers_inside = 0;
std::atomic<bool> is_exiting = false;

/// OpenBLAS unmaps its buffers as the process exits, when a daemon thread may still be using them.
void wait_for_callers() {
  is_exiting = true;
  while (callers_inside > 0) usleep(1000);
}

template <class Function>
Function symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (!address) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function>(address);
}

}  // namespace

void load_openblas(const std::string& path) {
  check_room_for_blas(1);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  symbol<void (*)(int)>(library, "scipy_openblas_set_num_threads")(1);
  std::atexit(wait_for_callers);
  pthread_atfork(nullptr, nullptr, [] { callers_inside = 0; });
  use_blas(symbol<Gemm<float>>(library, "scipy_cblas_sgemm"),
           symbol<Gemm<double>>(library, "scipy_cblas_dgemm"));
}

void use_blas(Gemm<float> single, Gemm<double> twice) {
  gemm<float> = single;
  gemm<double> = twice;
}

void check_room_for_blas(int callers) {
  rlimit address_space, data;
  getrlimit(RLIMIT_AS, &address_space);
  getrlimit(RLIMIT_DATA, &data);
  if (address_space.rlim_cur == RLIM_INFINITY && data.rlim_cur == RLIM_INFINITY) return;
  const size_t bytes = callers * kBufferBytes;
  void* room = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED)
    throw OutOfMemory("no room for " + std::to_string(bytes) +
                      " bytes of OpenBLAS's working memory");
  munmap(room, bytes);
}

bool has_blas() { return gemm<double> != nullptr; }

template <class T>
void multiply_by_blas(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c, bool add,
                      int64_t c_pitch) {
  const auto pitch = [](int64_t given, int64_t packed) { return given ? given : packed; };
  if (m == 0 || n == 0 || k == 0) {
    for (int64_t row = 0; row < m && !add; ++row) std::fill_n(c + row * pitch(c_pitch, n), n, 0);
    return;
  }
  const int64_t a_pitch = pitch(a.pitch, a.transposed ? m : k),
                b_pitch = pitch(b.pitch, b.transposed ? k : n);
  require(std::max({m, n, k, a_pitch, b_pitch, c_pitch}) <= INT32_MAX,
          "a matrix has a length or a stride of 2^31 elements or more; split it");
  if (should_stop()) return;
  ++callers_inside;
  if (is_exiting) {
    for (--callers_inside;;) pause();
  }
  gemm<T>.load()(kRowMajor, a.transposed ? kTransposed : kAsItIs,
                 b.transposed ? kTransposed : kAsItIs, int(m), int(n), int(k), 1, a.data,
                 int(a_pitch), b.data, int(b_pitch), add, c, int(pitch(c_pitch, n)));
  --callers_inside;
}

template void multiply_by_blas(int64_t, int64_t, int64_t, Factor<float>, Factor<float>, float*,
                               bool, int64_t);
template void multiply_by_blas(int64_t, int64_t, int64_t, Factor<double>, Factor<double>, double*,
                               bool, int64_t);

}  // namespace nonlin::cpu
