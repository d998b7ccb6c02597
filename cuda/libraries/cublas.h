// Matrix products in full float32 or float64.
#pragma once

#include <memory>
#include <string>

#include "cuda/libraries/library.h"
#include "cuda/runtime/queue.h"

namespace nonlin::cuda {

void load_cublas(const std::string& path);
void warm_cublas(int device);

/// A row-major matrix, with `stride` elements from row to row, which a product may take transposed.
template <class T>
struct Factor {
  const T* data;
  int64_t stride;
  bool transposed = false;
};

struct CublasApi;

class Cublas {
 public:
  static constexpr int64_t kWorkspaceBytes = 4 << 20;
  /// cuBLAS demands it, and another library's allocator may not give it.
  static constexpr int64_t kWorkspaceAlignment = 256;

  explicit Cublas(const Queue& queue);
  ~Cublas();

  /// c = a b, or c += a b, for a packed c of m rows and n columns. All lengths are below 2^31.
  template <class T>
  void multiply(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c, bool add) const;

 private:
  const Queue& queue_;
  const std::unique_ptr<const Session<CublasApi>> session_;
  /// The handle's own would be shared by the streams that it serves, and allocated in each capture.
  const Scratch<char> workspace_;
};

}  // namespace nonlin::cuda
