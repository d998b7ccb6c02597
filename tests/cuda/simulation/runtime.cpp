// The calls of the CUDA runtime, with the rules that a capture sets for them.
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "simulation.h"

struct CUevent_st {
  cudaStream_t stream;
};

struct CUgraph_st {
  std::vector<std::function<void()>> work;
  std::vector<std::shared_ptr<void>> memory;
  cudaStreamCaptureMode mode;
  size_t bytes = 0;
  int unfreed = 0;
  bool is_invalid = false;
};

namespace simulation {
namespace {

constexpr int kDevices = 2;
constexpr size_t kDeviceBytes = size_t{16} << 30, kMostFilled = 256 << 20, kLongestLog = 1 << 16;

struct Allocation {
  std::shared_ptr<void> owner;
  size_t size;
};

struct State {
  std::mutex mutex;
  std::deque<Event> log;
  std::map<void*, Allocation> allocations;
  std::map<cudaStream_t, CUgraph_st> captures;
  size_t bytes = 0, base_bytes = 0, peak_bytes = 0;
  size_t graph_bytes[kDevices] = {};
  std::set<cudaStream_t> blocking;
  std::set<int> contexts;
  std::set<uintptr_t> memory_streams;
  bool is_busy = false, runs_work = true;
  std::condition_variable idle;
  uintptr_t next_stream = 0x5eed0000;
};

/// Never destroyed, since Python may free memory late in its exit.
State& state = *new State;
thread_local int device = 0;
thread_local bool has_context = false;
thread_local cudaStreamCaptureMode own_mode = cudaStreamCaptureModeGlobal;
thread_local std::string launch_failure;

int get_context(void** context) {
  return *context = reinterpret_cast<void*>(has_context ? uintptr_t(1 + device) : 0), 0;
}
int set_context(void* context) {
  if ((has_context = context)) device = int(uintptr_t(context)) - 1;
  return 0;
}

void note(const char* what, uintptr_t first, cudaStream_t second) {
  if (state.log.size() == kLongestLog) state.log.pop_front();
  state.log.emplace_back(what, first, uintptr_t(second));
}

CUgraph_st* capture_of(cudaStream_t stream) {
  const auto found = state.captures.find(stream);
  return found == state.captures.end() ? nullptr : &found->second;
}

/// For what may not be captured.
cudaError_t spoil(CUgraph_st& capture) {
  capture.is_invalid = true;
  return cudaErrorStreamCaptureUnsupported;
}

/// For what CUDA calls potentially unsafe, which only a relaxed thread may do beside a global
/// capture.
cudaError_t unsafe_call() {
  cudaError_t status = cudaSuccess;
  for (auto& [stream, capture] : state.captures) {
    if (own_mode == cudaStreamCaptureModeGlobal && capture.mode == own_mode)
      status = spoil(capture);
  }
  return status;
}

/// The capture that this stream would have to wait for.
CUgraph_st* capture_blocking(cudaStream_t stream) {
  for (auto& [other, capture] : state.captures) {
    if (stream == cudaStreamLegacy && state.blocking.contains(other)) return &capture;
  }
  return nullptr;
}

cudaError_t use_of(cudaStream_t stream) {
  CUgraph_st* capture = capture_blocking(stream);
  return capture ? (spoil(*capture), cudaErrorStreamCaptureImplicit) : cudaSuccess;
}

/// To allocate or free is unsafe unless it is captured itself.
cudaError_t memory_call(cudaStream_t stream) {
  if (const cudaError_t status = use_of(stream)) return status;
  return capture_of(stream) ? cudaSuccess : unsafe_call();
}

cudaError_t status_of(cudaStream_t stream, std::function<void()> work) {
  try {
    enqueue(stream, std::move(work));
    return cudaSuccess;
  } catch (const std::runtime_error& error) {
    launch_failure = error.what();
    return cudaErrorLaunchFailure;
  }
}

}  // namespace

std::vector<Event> take_log() {
  const std::lock_guard lock(state.mutex);
  const std::deque<Event> log = std::exchange(state.log, {});
  return {log.begin(), log.end()};
}

std::set<int> take_contexts() {
  const std::lock_guard lock(state.mutex);
  return std::exchange(state.contexts, {});
}

std::set<uintptr_t> take_memory_streams() {
  const std::lock_guard lock(state.mutex);
  return std::exchange(state.memory_streams, {});
}

void set_busy(bool is_busy) {
  const std::lock_guard lock(state.mutex);
  state.is_busy = is_busy;
  state.idle.notify_all();
}

void set_runs_work(bool runs) { state.runs_work = runs; }

size_t bytes_in_use() { return state.bytes; }

size_t graph_bytes(int of) { return state.graph_bytes[of]; }

size_t take_peak_bytes() {
  const std::lock_guard lock(state.mutex);
  return std::exchange(state.peak_bytes, state.bytes) -
         std::exchange(state.base_bytes, state.bytes);
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::lock_guard lock(state.mutex);
  if (CUgraph_st* capture = capture_of(stream)) return capture->work.push_back(std::move(work));
  note("launch", device, stream);
  if (state.runs_work) work();
}

cudaError_t launch(const cudaLaunchConfig_t& config, void (*body)(void (*)(), const void*),
                   void (*kernel)(), const void* arguments, size_t size) {
  if (config.gridDim.x - 1 >= INT32_MAX || config.blockDim.x - 1 >= 1024 ||
      config.dynamicSmemBytes > 48 << 10) {
    return cudaErrorInvalidConfiguration;
  }
  const char* bytes = static_cast<const char*>(arguments);
  return status_of(config.stream, [=, copy = std::vector(bytes, bytes + size)] {
    run_grid(config, [&] { body(kernel, copy.data()); });
  });
}

}  // namespace simulation

using namespace simulation;

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorLaunchFailure:
      return launch_failure.c_str();
    case cudaErrorStreamCaptureUnsupported:
    case cudaErrorStreamCaptureInvalidated:
    case cudaErrorStreamCaptureImplicit:
      return "operation not permitted when stream is capturing";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned,
                                             unsigned long long, void*) {
  const bool is_getter = std::string(name) == "cuCtxGetCurrent";
  *address =
      is_getter ? reinterpret_cast<void*>(get_context) : reinterpret_cast<void*>(set_context);
  return is_getter || std::string(name) == "cuCtxSetCurrent" ? cudaSuccess : cudaErrorInvalidValue;
}
cudaError_t cudaGetDeviceCount(int* count) { return *count = kDevices, cudaSuccess; }
// Few multiprocessors, so that a small array already makes each take several turns.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 2, cudaSuccess;
}
cudaError_t cudaGetDevice(int* current) { return *current = device, cudaSuccess; }

cudaError_t cudaSetDevice(int chosen) {
  if (chosen < 0 || chosen >= kDevices) return cudaErrorInvalidDevice;
  const std::lock_guard lock(state.mutex);
  state.contexts.insert(chosen);
  return device = chosen, has_context = true, cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(state.mutex);
  cudaError_t status = cudaSuccess;
  for (auto& [stream, capture] : state.captures) status = spoil(capture);
  note("synchronize", device, nullptr);
  return status;
}

cudaError_t cudaDeviceGraphMemTrim(int of) { return state.graph_bytes[of] = 0, cudaSuccess; }

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = reinterpret_cast<cudaMemPool_t>(uintptr_t(properties->location.id));
  return cudaSuccess;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t) {
  const std::lock_guard lock(state.mutex);
  return note("trim", uintptr_t(pool), nullptr), cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, size_t size, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  const std::lock_guard lock(state.mutex);
  if (int(uintptr_t(pool)) != device) return cudaErrorInvalidValue;
  if (const cudaError_t status = memory_call(stream)) return status;
  if (size > kDeviceBytes - state.bytes || posix_memalign(data, 256, size) != 0) {
    return cudaErrorMemoryAllocation;
  }
  if (state.runs_work && size < kMostFilled) std::memset(*data, 0xff, size);
  const std::shared_ptr<void> owner(*data, std::free);
  state.memory_streams.insert(uintptr_t(stream));
  state.allocations[*data] = {owner, size};
  state.peak_bytes = std::max(state.peak_bytes, state.bytes += size);
  if (CUgraph_st* capture = capture_of(stream)) {
    capture->memory.push_back(owner);
    capture->bytes += size;
    ++capture->unfreed;
  }
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const std::lock_guard lock(state.mutex);
  if (const cudaError_t status = memory_call(stream)) return status;
  const auto allocation = state.allocations.extract(data);
  if (!allocation) return cudaErrorInvalidValue;
  state.bytes -= allocation.mapped().size;
  state.memory_streams.insert(uintptr_t(stream));
  if (CUgraph_st* capture = capture_of(stream)) --capture->unfreed;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return attributes->type = cudaMemoryTypeUnregistered, cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int byte, size_t size, cudaStream_t stream) {
  return status_of(stream, [=] { std::memset(data, byte, size); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto work = [=] { std::memcpy(to, from, size); };
  if (kind == cudaMemcpyDeviceToDevice) return status_of(stream, work);
  const std::lock_guard lock(state.mutex);
  if (CUgraph_st* capture = capture_of(stream)) return spoil(*capture);
  return work(), cudaSuccess;
}

cudaError_t cudaMemcpyPeer(void* to, int, const void* from, int from_device, size_t size) {
  if (from_device < 0 || from_device >= kDevices) return cudaErrorInvalidDevice;
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, cudaStreamLegacy);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const std::lock_guard lock(state.mutex);
  *stream = reinterpret_cast<cudaStream_t>(++state.next_stream);
  if (flags == cudaStreamDefault) state.blocking.insert(*stream);
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(state.mutex);
  if (CUgraph_st* capture = capture_of(stream)) return spoil(*capture);
  return note("synchronize", device, stream), cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const std::lock_guard lock(state.mutex);
  return note("wait", uintptr_t(stream), event->stream), cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = new CUevent_st{}, cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::lock_guard lock(state.mutex);
  return event->stream = stream, use_of(stream);
}
cudaError_t cudaEventQuery(cudaEvent_t) {
  const std::lock_guard lock(state.mutex);
  if (const cudaError_t status = unsafe_call()) return status;
  return state.is_busy ? cudaErrorNotReady : cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t) {
  std::unique_lock lock(state.mutex);
  if (const cudaError_t status = unsafe_call()) return status;
  return state.idle.wait(lock, [] { return !state.is_busy; }), cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(own_mode, *mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const std::lock_guard lock(state.mutex);
  if (stream == cudaStreamLegacy || capture_of(stream)) return cudaErrorStreamCaptureUnsupported;
  return state.captures[stream].mode = mode, cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const std::lock_guard lock(state.mutex);
  if (capture_blocking(stream)) return cudaErrorStreamCaptureImplicit;
  *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(state.mutex);
  auto capture = state.captures.extract(stream);
  // A graph that does not free all that it allocates could be launched only once.
  if (!capture || capture.mapped().is_invalid || capture.mapped().unfreed != 0) {
    return cudaErrorStreamCaptureInvalidated;
  }
  return *graph = new CUgraph_st(std::move(capture.mapped())), cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  return *executable = new CUgraph_st(*graph), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return status_of(stream, [=] {
    state.graph_bytes[device] = std::max(state.graph_bytes[device], executable->bytes);
    for (const auto& work : executable->work) work();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  const std::lock_guard lock(state.mutex);
  const cudaError_t status = unsafe_call();
  return status ? status : cudaGraphDestroy(graph);
}
