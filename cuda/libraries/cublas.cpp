#include "cuda/libraries/cublas.h"

#include <cublas_v2.h>

namespace nonlin::cuda {

struct CublasApi {
  using Handle = cublasHandle_t;
  static constexpr const char* name = "cuBLAS";

  Library library;
  NL_FUNCTION(describe, cublasGetStatusString);
  NL_FUNCTION(create, cublasCreate_v2);
  NL_FUNCTION(set_math_mode, cublasSetMathMode);
  NL_FUNCTION(set_stream, cublasSetStream_v2);
  NL_FUNCTION(set_workspace, cublasSetWorkspace_v2);
  NL_FUNCTION(sgemm, cublasSgemm_v2);
  NL_FUNCTION(dgemm, cublasDgemm_v2);

  void check(cublasStatus_t status, const char* doing) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    const std::string message = std::string("cuBLAS failed to ") + doing + ": " + describe(status);
    if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemory(message);
    throw BackendError(message);
  }

  Handle make_handle() const {
    Handle handle;
    check(create(&handle), "start");
    // This mode keeps every bit of the type, which rules TF32 out.
    check(set_math_mode(handle, CUBLAS_DEFAULT_MATH), "set its precision");
    return handle;
  }
};

void load_cublas(const std::string& path) { Session<CublasApi>::load(path); }
void warm_cublas(int device) { Session<CublasApi>::warm(device); }

Cublas::Cublas(const Queue& queue)
    : queue_(queue),
      session_(std::make_unique<Session<CublasApi>>(queue.device())),
      workspace_(queue, kWorkspaceBytes + kWorkspaceAlignment) {
  const CublasApi& api = session_->api();
  // In this order, since setting the stream resets the workspace.
  api.check(api.set_stream(session_->handle(), queue.stream()), "set its stream");
  api.check(
      api.set_workspace(session_->handle(),
                        workspace_.data() + -uintptr_t(workspace_.data()) % kWorkspaceAlignment,
                        kWorkspaceBytes),
      "set its workspace");
}

Cublas::~Cublas() = default;

template <class T>
void Cublas::multiply(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c,
                      bool add) const {
  if (m == 0 || n == 0 || k == 0) {
    if (!add) queue_.fill_with_zeros(c, m * n * sizeof(T));
    return;
  }
  const CublasApi& api = session_->api();
  const auto gemm = std::get<sizeof(T) == 8>(std::pair(api.sgemm, api.dgemm));
  const auto operation = [](Factor<T> factor) {
    return factor.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  const T one = 1, kept = add;
  // cuBLAS is column-major, and so sees the transposes: c^T = b^T a^T.
  api.check(gemm(session_->handle(), operation(b), operation(a), int(n), int(m), int(k), &one,
                 b.data, int(b.stride), a.data, int(a.stride), &kept, c, int(n)),
            "multiply matrices");
}

template void Cublas::multiply(int64_t, int64_t, int64_t, Factor<float>, Factor<float>, float*,
                               bool) const;
template void Cublas::multiply(int64_t, int64_t, int64_t, Factor<double>, Factor<double>, double*,
                               bool) const;

}  // namespace nonlin::cuda
