#pragma once

#include <memory>

#include "core/backend.h"
#include "cuda/runtime/queue.h"

namespace nonlin::cuda {

/// Our own kernels, queued on this stream. The allocator is for scratch memory.
std::unique_ptr<Backend> make_backend(int device, cudaStream_t stream,
                                      std::shared_ptr<Allocator> allocator = {});
/// cuDNN's. What it cannot do throws BackendError.
std::unique_ptr<Backend> make_cudnn_backend(int device, cudaStream_t stream,
                                            std::shared_ptr<Allocator> allocator = {});

}  // namespace nonlin::cuda
