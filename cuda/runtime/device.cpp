#include "cuda/runtime/device.h"

#include <cstdint>
#include <map>
#include <mutex>

namespace nonlin::cuda {
namespace {

std::mutex pools_mutex;
std::map<int, cudaMemPool_t> pools;

}  // namespace

void forget(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  forget(status);
  const std::string message =
      std::string("CUDA failed to ") + doing + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  if (status == cudaErrorNoKernelImageForDevice) {
    throw BackendError(message + "; build nonlin again with this GPU's architecture in CUDAARCHS");
  }
  throw BackendError(message);
}

int device_count() {
  int count = 0, driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  forget(status);
  if (status == cudaErrorInsufficientDriver) {
    check(cudaDriverGetVersion(&driver), "read the driver's version");
    const std::string found =
        driver == 0 ? "there is no NVIDIA driver" : "the NVIDIA driver is too old";
    throw BackendError(found + "; install one for CUDA " + std::to_string(CUDART_VERSION / 1000));
  }
  if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
    throw BackendError("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  check(status, "count the GPUs");
  return count;
}

int multiprocessors(int device) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "inspect the GPU");
  return count;
}

DeviceScope::DeviceScope(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "find the current GPU");
  if (device_ != previous_) check(cudaSetDevice(device_), "select the GPU");
}

DeviceScope::~DeviceScope() {
  if (device_ != previous_) forget(cudaSetDevice(previous_));
}

cudaMemPool_t memory_pool(int device) {
  const std::lock_guard lock(pools_mutex);
  if (const auto found = pools.find(device); found != pools.end()) return found->second;

  const SetupScope setup;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t pool;
  check(cudaMemPoolCreate(&pool, &properties), "make a memory pool");
  uint64_t everything = UINT64_MAX;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything),
        "set up the memory pool");
  return pools[device] = pool;
}

void empty_pools() {
  const std::lock_guard lock(pools_mutex);
  for (const auto& [device, pool] : pools) check(cudaMemPoolTrimTo(pool, 0), "trim a memory pool");
}

}  // namespace nonlin::cuda
