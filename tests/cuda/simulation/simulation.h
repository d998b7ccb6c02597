// What the tests can ask of the simulated GPUs. There are two, whose memory is the host's. Any
// integer is a stream, which blocks only if it was made so. Work is done as it is queued, unless it
// is being captured.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

namespace simulation {

/// ("launch", device, stream), ("wait", waiting stream, awaited stream), ("synchronize", device,
/// stream or 0) or ("trim", device, 0).
using Event = std::tuple<std::string, uintptr_t, uintptr_t>;

/// What has happened since the last call, or the latest part of it if that is very long.
std::vector<Event> take_log();
/// The streams in whose order memory has been allocated or freed since the last call.
std::set<uintptr_t> take_memory_streams();
size_t bytes_in_use();
/// What a device keeps for the allocations in graphs, from a launch until it is trimmed.
size_t graph_bytes(int device);
/// The most that was allocated at once since the last call, beyond what was then.
size_t take_peak_bytes();

/// The devices that have been selected since the last call, which makes a context on each.
std::set<int> take_contexts();
/// While the GPUs are busy, no event is reached.
void set_busy(bool is_busy);
/// Without that, what is queued is only logged and new memory is left untouched, so that the
/// host's own part can be measured at any size.
void set_runs_work(bool runs);

/// Each thread runs as far as it can before the next one starts, in this order of threads and
/// blocks. A missing barrier then shows in one order or the other.
enum class Order { ascending, descending };
void set_order(Order order);

/// For the simulated libraries.
void enqueue(cudaStream_t stream, std::function<void()> work);
/// Runs a kernel. Throws std::runtime_error if its threads diverge at a barrier or a shuffle.
void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

}  // namespace simulation
