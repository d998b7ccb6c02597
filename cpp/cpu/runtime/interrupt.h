// Ending a call early, as for Ctrl-C. Only loops whose time can far exceed their data's size ask.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

namespace nonlin::cpu {

/// What a call throws once its loops have stopped. Its outputs may hold anything.
struct Interrupted {};

/// Lets the calls that this thread makes be interrupted, for as long as it lives.
class Interruptible {
 public:
  /// `is_wanted` is asked on this thread, some ten times a second.
  explicit Interruptible(std::function<bool()> is_wanted);
  Interruptible(const Interruptible&) = delete;
  ~Interruptible();

  /// That of this thread's call, or null. A worker borrows its caller's.
  static Interruptible*& current();
  bool poll();
  bool has_stopped() const { return has_stopped_; }

 private:
  const std::function<bool()> is_wanted_;
  Interruptible* const outer_;
  const std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_question_{};
  std::atomic<bool> has_stopped_ = false;
};

/// For the task of a parallel_for: whether to leave out the rest of its work.
bool should_stop();

}  // namespace nonlin::cpu
