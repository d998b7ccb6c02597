// The memory of Tensors, and its transfers. The legacy default stream orders it, unless told.
#pragma once

#include <atomic>
#include <cstddef>

#include "cuda/runtime/device.h"

namespace nonlin::cuda {

/// Freed memory that another stream may still use is set aside, since only waiting for the whole
/// device makes it safe. So is what cannot be freed during another library's capture. An allocation
/// waits once there is this much, or when memory runs out.
inline constexpr size_t kMostSetAside = size_t{1} << 30;

class Memory {
 public:
  /// It is allocated and freed in the order of that stream, which must outlive it.
  Memory(int device, size_t size, cudaStream_t stream = cudaStreamLegacy);
  Memory(const Memory&) = delete;
  /// Never waits.
  ~Memory();

  void* data() const { return data_; }
  /// Another stream may use it.
  void share() { is_shared_ = true; }

 private:
  const int device_;
  const size_t size_;
  const cudaStream_t stream_;
  void* const data_;
  std::atomic<bool> is_shared_ = false;
};

/// Waits for the devices that have a pool, and gives back all that they keep for it and for graphs.
void empty_cache();

/// Waiting for a device would ruin a capture, so while one of these lives, nothing here does.
class NoWaitScope {
 public:
  NoWaitScope();
  NoWaitScope(const NoWaitScope&) = delete;
  ~NoWaitScope();
};

/// The end of what has been queued when it is first asked, or later if a capture bars the stream.
class Milestone {
 public:
  explicit Milestone(int device);
  Milestone(const Milestone&) = delete;
  ~Milestone();

  bool is_reached();
  void wait();

 private:
  /// Does it once, as soon as that is allowed. Returns whether it is done.
  bool record();

  const int device_;
  cudaEvent_t event_;
  bool is_recorded_ = false;
};

/// The host's memory is done with when these return.
void upload(const void* source, int device, void* target, size_t size);
void download(int device, const void* source, void* target, size_t size);
void move(int from_device, const void* source, int to_device, void* target, size_t size);

/// Makes `then` wait for what is queued on `first`.
void order(int device, cudaStream_t first, cudaStream_t then);

}  // namespace nonlin::cuda
