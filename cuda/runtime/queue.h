// Where a call's work goes. Nothing here waits for the GPU, and all of it may be captured.
#pragma once

#include <cstdint>

#include "cuda/runtime/device.h"

namespace nonlin::cuda {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

/// Another library's, which reuses memory in the order of the stream that it is used with.
class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual void* allocate(size_t bytes) = 0;
  virtual void free(void* data) noexcept = 0;
};

/// A stream, whose device is current for as long as this lives.
class Queue {
 public:
  /// Without an allocator, memory comes from our own pool.
  Queue(int device, cudaStream_t stream, Allocator* allocator = nullptr)
      : scope_(device), device_(device), stream_(stream), allocator_(allocator) {}

  int device() const { return device_; }
  cudaStream_t stream() const { return stream_; }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) const {
    if (grid.blocks == 0) return;
    if (grid.blocks > INT32_MAX) throw BackendError("the array is too large for a GPU; split it");
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(unsigned(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
  }

  /// Null for no bytes.
  void* allocate(size_t bytes) const {
    void* data = nullptr;
    if (bytes == 0) return data;
    if (allocator_) return allocator_->allocate(bytes);
    check(cudaMallocFromPoolAsync(&data, bytes, memory_pool(device_), stream_),
          "allocate GPU memory");
    return data;
  }

  void free(void* data) const noexcept {
    if (!data) return;
    if (allocator_) return allocator_->free(data);
    release_on(device_, [&] { return cudaFreeAsync(data, stream_); });
  }

  void fill_with_zeros(void* data, size_t bytes) const {
    if (bytes > 0) check(cudaMemsetAsync(data, 0, bytes, stream_), "clear GPU memory");
  }

 private:
  const DeviceScope scope_;
  const int device_;
  const cudaStream_t stream_;
  Allocator* const allocator_;
};

/// Memory for the work that is queued while this lives.
template <class T>
class Scratch {
 public:
  Scratch(const Queue& queue, int64_t count)
      : queue_(queue), data_(static_cast<T*>(queue.allocate(count * sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { queue_.free(data_); }

  T* data() const { return data_; }

 private:
  const Queue& queue_;
  T* const data_;
};

}  // namespace nonlin::cuda
