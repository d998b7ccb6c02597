#include "cuda/backend.h"

#include "cuda/operations.h"

namespace nonlin::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, cudaStream_t stream, std::shared_ptr<Allocator> allocator)
      : device_(device), stream_(stream), allocator_(std::move(allocator)) {}

  void elementwise(std::span<const Link> links) const override {
    cuda::elementwise(queue(), links);
  }
  void rows(const RowCall& call) const override { cuda::rows(queue(), call); }
  void lrn(const LrnCall& call) const override { cuda::lrn(queue(), call); }
  void bilinear(const BilinearCall& call) const override { cuda::bilinear(queue(), call); }
  void bilinear_backward(const BilinearBackwardCall& call) const override {
    cuda::bilinear_backward(queue(), call);
  }
  void copy(const ArrayView& from, const ArrayView& to) const override {
    cuda::copy(queue(), from, to);
  }
  void matmul(const MatmulCall& call) const override { cuda::matmul(queue(), call); }

 private:
  Queue queue() const { return {device_, stream_, allocator_.get()}; }

  const int device_;
  const cudaStream_t stream_;
  const std::shared_ptr<Allocator> allocator_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int device, cudaStream_t stream,
                                      std::shared_ptr<Allocator> allocator) {
  return std::make_unique<CudaBackend>(device, stream, std::move(allocator));
}

}  // namespace nonlin::cuda
