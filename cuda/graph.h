#pragma once

#include <functional>

#include "cuda/runtime/device.h"

namespace nonlin::cuda {

/// A CUDA graph of all that record(stream) queues on that stream. None of it runs meanwhile.
class Graph {
 public:
  Graph(int device, const std::function<void(cudaStream_t)>& record);
  Graph(const Graph&) = delete;
  ~Graph() {
    release_on(device_, [&] { return cudaGraphExecDestroy(executable_); });
  }

  /// On the legacy default stream.
  void launch() const;

 private:
  const int device_;
  cudaGraphExec_t executable_;
};

}  // namespace nonlin::cuda
