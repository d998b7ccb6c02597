// Devices, their memory pools, and what a failed call of the CUDA runtime throws.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "core/backend.h"
#include "core/out_of_memory.h"

namespace nonlin::cuda {

/// Throws OutOfMemory or BackendError. `doing` follows "CUDA failed to".
void check(cudaError_t status, const char* doing);
/// For a destructor, which cannot throw. A fault of the device shows again in the next call.
void forget(cudaError_t status);

/// At least 1, or else BackendError says why there is none. Makes no context.
int device_count();

int multiprocessors(int device);

/// Makes a device current, and afterwards the caller's context again, if it had one.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  void* previous_ = nullptr;
  bool has_changed_;
};

/// Lets this thread set something up or release it, though it or another is capturing a stream.
class SetupScope {
 public:
  SetupScope() { forget(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  SetupScope(const SetupScope&) = delete;
  ~SetupScope() { forget(cudaThreadExchangeStreamCaptureMode(&mode_)); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// For a destructor, which Python's collector may run in the middle of anyone's capture. Returns
/// whether it has worked.
template <class Release>
bool release_on(int device, Release release) noexcept {
  try {
    const DeviceScope scope(device);
    const SetupScope beside_a_capture;
    const cudaError_t status = release();
    return forget(status), status == cudaSuccess;
  } catch (const std::exception&) {
    return false;
  }
}

/// Our own pool, which keeps what is freed. The default one, which other libraries share, gives its
/// memory back at every synchronization.
cudaMemPool_t memory_pool(int device);
std::vector<int> devices_with_pools();

}  // namespace nonlin::cuda
