#include "cuda/runtime/memory.h"

#include <chrono>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <utility>
#include <vector>

#include "cuda/runtime/queue.h"

namespace nonlin::cuda {
namespace {

struct Block {
  void* data;
  size_t size;
};

struct SetAside {
  std::vector<Block> blocks;
  size_t bytes = 0;
};

/// Never destroyed, since Python may free memory late in its exit.
auto& set_aside = *new std::map<int, SetAside>;
std::mutex set_aside_mutex;
/// A capture holds its share of this, and a wait for a device all of it.
std::shared_mutex no_waiting;

/// Whether a blocking stream is being captured, which any use of the legacy stream would ruin.
bool is_legacy_stream_barred() {
  cudaStreamCaptureStatus unused;
  const cudaError_t status = cudaStreamIsCapturing(cudaStreamLegacy, &unused);
  return forget(status), status == cudaErrorStreamCaptureImplicit;
}

/// Sets it aside if it may still be in use, or if it cannot be freed now.
void release(int device, Block block, bool may_be_in_use, cudaStream_t stream = cudaStreamLegacy) {
  const auto free = [&] {
    const bool is_barred = stream == cudaStreamLegacy && is_legacy_stream_barred();
    return is_barred ? cudaErrorStreamCaptureImplicit : cudaFreeAsync(block.data, stream);
  };
  if (!may_be_in_use && release_on(device, free)) return;
  const std::lock_guard lock(set_aside_mutex);
  set_aside[device].blocks.push_back(block);
  set_aside[device].bytes += block.size;
}

/// Frees what is set aside, if that is `least` bytes or more. Returns whether it has waited.
bool reclaim(int device, size_t least) {
  std::unique_lock lock(set_aside_mutex);
  if (set_aside[device].bytes < least) return false;
  const std::unique_lock may_wait(no_waiting, std::try_to_lock);
  if (!may_wait) return false;
  const SetAside taken = std::exchange(set_aside[device], {});
  lock.unlock();
  const DeviceScope scope(device);
  const cudaError_t status = cudaDeviceSynchronize();
  for (const Block& block : taken.blocks) release(device, block, status != cudaSuccess);
  check(status, "wait for the GPU");
  return true;
}

void* allocate(int device, size_t size, cudaStream_t stream) {
  const Queue queue(device, stream);
  reclaim(device, kMostSetAside);
  try {
    return queue.allocate(size);
  } catch (const OutOfMemory&) {
    if (!reclaim(device, 1)) throw;
    return queue.allocate(size);
  }
}

}  // namespace

Memory::Memory(int device, size_t size, cudaStream_t stream)
    : device_(device), size_(size), stream_(stream), data_(allocate(device, size, stream)) {}

Memory::~Memory() {
  if (data_) release(device_, {data_, size_}, is_shared_, stream_);
}

void empty_cache() {
  for (int device : devices_with_pools()) {
    const DeviceScope scope(device);
    // A pool gives back only what it has seen freed, and a free is queued like a kernel.
    if (reclaim(device, 0)) check(cudaStreamSynchronize(cudaStreamLegacy), "wait for the GPU");
    check(cudaMemPoolTrimTo(memory_pool(device), 0), "trim a memory pool");
    // What is allocated during a capture belongs to the graph, and not to the pool.
    check(cudaDeviceGraphMemTrim(device), "trim the memory of graphs");
  }
}

NoWaitScope::NoWaitScope() { no_waiting.lock_shared(); }
NoWaitScope::~NoWaitScope() { no_waiting.unlock_shared(); }

Milestone::Milestone(int device) : device_(device) {
  const DeviceScope scope(device);
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming | cudaEventBlockingSync),
        "make an event");
}

Milestone::~Milestone() {
  release_on(device_, [&] { return cudaEventDestroy(event_); });
}

bool Milestone::record() {
  if (is_recorded_ || is_legacy_stream_barred()) return is_recorded_;
  check(cudaEventRecord(event_, cudaStreamLegacy), "record an event");
  return is_recorded_ = true;
}

bool Milestone::is_reached() {
  const DeviceScope scope(device_);
  if (!record()) return false;
  const SetupScope beside_a_capture;
  const cudaError_t status = cudaEventQuery(event_);
  if (status == cudaErrorNotReady) return forget(status), false;
  return check(status, "ask for an event"), true;
}

void Milestone::wait() {
  const DeviceScope scope(device_);
  while (!record()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const SetupScope beside_a_capture;
  check(cudaEventSynchronize(event_), "wait for an event");
}

void upload(const void* source, int device, void* target, size_t size) {
  if (size == 0) return;
  const DeviceScope scope(device);
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, source), "inspect the host's memory");
  check(cudaMemcpyAsync(target, source, size, cudaMemcpyHostToDevice, cudaStreamLegacy),
        "copy to the GPU");
  // Pageable memory has been read by now, but pinned memory is read in the stream's own time.
  if (attributes.type != cudaMemoryTypeUnregistered) {
    check(cudaStreamSynchronize(cudaStreamLegacy), "copy to the GPU");
  }
}

void download(int device, const void* source, void* target, size_t size) {
  if (size == 0) return;
  const DeviceScope scope(device);
  check(cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToHost, cudaStreamLegacy),
        "copy from the GPU");
  check(cudaStreamSynchronize(cudaStreamLegacy), "copy from the GPU");
}

void move(int from_device, const void* source, int to_device, void* target, size_t size) {
  if (size == 0) return;
  const DeviceScope scope(to_device);
  // This is ordered with the earlier and later work of both devices, and the host does not wait.
  check(cudaMemcpyPeer(target, to_device, source, from_device, size), "copy between GPUs");
}

void order(int device, cudaStream_t first, cudaStream_t then) {
  if (first == then) return;
  const DeviceScope scope(device);
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
  cudaError_t status = cudaEventRecord(event, first);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(then, event, 0);
  forget(cudaEventDestroy(event));
  check(status, "order two streams");
}

}  // namespace nonlin::cuda
