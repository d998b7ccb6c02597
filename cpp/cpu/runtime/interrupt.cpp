#include "cpu/runtime/interrupt.h"

#include <utility>

namespace nonlin::cpu {

Interruptible::Interruptible(std::function<bool()> is_wanted)
    : is_wanted_(std::move(is_wanted)), outer_(std::exchange(current(), this)) {}

Interruptible::~Interruptible() { current() = outer_; }

Interruptible*& Interruptible::current() {
  thread_local Interruptible* scope = nullptr;
  return scope;
}

bool Interruptible::poll() {
  if (has_stopped_ || std::this_thread::get_id() != owner_) return has_stopped_;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_question_) return false;
  // The first poll only starts the clock, so that a short call never asks.
  if (next_question_ != decltype(now){}) has_stopped_ = is_wanted_();
  next_question_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  return has_stopped_;
}

bool should_stop() {
  Interruptible* const scope = Interruptible::current();
  return scope && scope->poll();
}

}  // namespace nonlin::cpu
