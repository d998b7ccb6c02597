#include "cuda/runtime/device.h"

#include <cstdint>
#include <map>
#include <mutex>

namespace nonlin::cuda {
namespace {

std::mutex pools_mutex;
std::map<int, cudaMemPool_t> pools;

template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr),
        "reach its driver");
  return reinterpret_cast<Function*>(address);
}

/// The runtime cannot tell a thread that has no context from one on GPU 0, and going back to that
/// GPU would make a context there, which takes hundreds of megabytes.
const auto& contexts() {
  static const struct {
    int (*get_current)(void**) = driver_function<int(void**)>("cuCtxGetCurrent");
    int (*set_current)(void*) = driver_function<int(void*)>("cuCtxSetCurrent");
  } functions;
  return functions;
}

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

DeviceScope::DeviceScope(int device) {
  int current = -1;
  contexts().get_current(&previous_);
  if (previous_) check(cudaGetDevice(&current), "find the current GPU");
  has_changed_ = current != device;
  if (has_changed_) check(cudaSetDevice(device), "select the GPU");
}

DeviceScope::~DeviceScope() {
  if (has_changed_) contexts().set_current(previous_);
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

std::vector<int> devices_with_pools() {
  const std::lock_guard lock(pools_mutex);
  std::vector<int> devices;
  for (const auto& [device, pool] : pools) devices.push_back(device);
  return devices;
}

}  // namespace nonlin::cuda
