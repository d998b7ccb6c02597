// Shares attention among the threads. They take whole tasks while there are enough for all, and
// then work on each of the rest together, by segments of the keys. The bits are the same either
// way.
#pragma once

#include <algorithm>
#include <atomic>

#include "core/counts.h"
#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu::attention {

/// The threads that work on one task. They share the task's scratch, which has the number `slot`.
struct Team {
  int slot, threads;

  /// Calls visit(thread, i) for each i, of which a thread takes the next whenever it is free.
  void for_each(int64_t count, auto visit) const {
    if (threads == 1) {
      for (int64_t i = 0; i < count && !should_stop(); ++i) visit(slot, i);
      return;
    }
    std::atomic<int64_t> next = 0;
    parallel_for(threads, threads, [&](int thread, int64_t, int64_t) {
      for (int64_t i; (i = next++) < count && !should_stop();) visit(thread, i);
    });
  }
};

inline int threads_for(double multiplications) {
  return part_count(int64_t(std::min(multiplications, 1e18)), 1 << 19);
}

class Schedule {
 public:
  Schedule(int64_t tasks, int64_t segments, double work_in_task)
      : tasks_(tasks), most_threads_(threads_for(double(tasks) * work_in_task)) {
    together_ = int(std::min<int64_t>(most_threads_, segments));
    // Only the calling thread hears of Ctrl-C, so it must not wait long for another's task.
    const bool is_long = work_in_task > 0x1p34 && 2 * most_threads_ <= segments;
    const int64_t rest = tasks % most_threads_;
    alone_ = is_long ? 0 : rest < together_ && tasks < 8 * most_threads_ ? tasks - rest : tasks;
  }

  int slots() const { return int(std::clamp<int64_t>(alone_, 1, most_threads_)); }
  int threads() const { return alone_ < tasks_ ? std::max(slots(), together_) : slots(); }

  /// Calls run(team, task) for each task.
  void run(auto run) const {
    const auto run_alone = [&](int thread, int64_t task) { run(Team{thread, 1}, task); };
    // Even one thread goes through parallel_for, for its floating-point mode and its Interrupted.
    parallel_for(1, 1, [&](int, int64_t, int64_t) {
      Team{0, slots()}.for_each(alone_, run_alone);
      for (int64_t task = alone_; task < tasks_ && !should_stop(); ++task) {
        run(Team{0, together_}, task);
      }
    });
  }

 private:
  const int64_t tasks_;
  const int most_threads_;
  int together_;
  int64_t alone_;
};

}  // namespace nonlin::cpu::attention
