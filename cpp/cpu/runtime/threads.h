// Sharing a loop among threads. They start on first use and survive a fork.
#pragma once

#include <atomic>
#include <cstdint>

namespace nonlin::cpu {

inline constexpr int kMaxThreads = 1024;

/// 1 <= count <= kMaxThreads.
void set_num_threads(int count);
int num_threads();
/// For the calls that this thread makes. Returns the limit that held before.
int limit_threads(int limit);
/// The CPUs that the process could use before OMP_PROC_BIND made OpenMP pin its first thread.
int openmp_cpus();
/// From now on, ask OpenMP for as many threads as another library in the process does, and use no
/// more. It would otherwise end and start workers whenever the two take turns.
void share_openmp_team();

/// Into how many parts to cut `count` items, so that each is worth a thread. At least 1.
int part_count(int64_t count, int64_t min_per_part);

/// Orders a thread's streaming stores before what follows.
inline void finish_streaming() { std::atomic_thread_fence(std::memory_order_seq_cst); }

using PartTask = void (*)(const void* context, int part, int64_t begin, int64_t end);
void run_parts(int64_t count, int parts, PartTask task, const void* context);

/// Calls task(part, begin, end) on `parts` ranges that cover [0, count), each on a thread and in
/// the default floating-point mode. No result may depend on where they are cut. The task must not
/// throw. This throws Interrupted if the task has seen should_stop().
template <class Task>
void parallel_for(int64_t count, int parts, const Task& task) {
  const PartTask call = [](const void* context, int part, int64_t begin, int64_t end) {
    (*static_cast<const Task*>(context))(part, begin, end);
  };
  run_parts(count, parts, call, &task);
}

}  // namespace nonlin::cpu
