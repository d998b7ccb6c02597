#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace nonlin::cpu {

/// Rounds to nearest and keeps subnormals, on this thread, for as long as it lives. Another library
/// may have set the caller to flush them, and the result would then depend on who computed it.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : saved_(read()) {
    if (is_changed()) write(kDefault);
  }
  ~DefaultFloatMode() {
    if (is_changed()) write(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDefault = 0x1f80, kStatusFlags = 0x3f;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0, kStatusFlags = 0;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kDefault = 0, kStatusFlags = 0;
  static uint64_t read() { return kDefault; }
  static void write(uint64_t) {}
#endif

  bool is_changed() const { return (saved_ & ~kStatusFlags) != kDefault; }

  uint64_t saved_;
};

}  // namespace nonlin::cpu
