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
#define NL_QUEUE_CALL(method, Call, what) \
  void method(const Call& call) const override { cuda::method(queue(), call); }
  NL_FOR_EACH_GPU_CALL(NL_QUEUE_CALL)

 private:
  Queue queue() const { return {device_, stream_, allocator_.get()}; }

  const int device_;
  const cudaStream_t stream_;
  const std::shared_ptr<Allocator> allocator_;
};

}  // namespace

void copy(const Queue& queue, const CopyCall& call) { copy(queue, call.from, call.to); }

std::unique_ptr<Backend> make_backend(int device, cudaStream_t stream,
                                      std::shared_ptr<Allocator> allocator) {
  return std::make_unique<CudaBackend>(device, stream, std::move(allocator));
}

}  // namespace nonlin::cuda
