// Memory for results. Freed blocks of a size that recurs are kept, since a fresh one costs more in
// page faults than most kernels take. Every function is thread-safe.
#pragma once

#include <cstddef>

namespace nonlin::cpu {

/// Aligned to a cache line. Null if there is no memory, even with the cache emptied.
void* allocate(size_t bytes) noexcept;
/// Takes null too.
void release(void* data) noexcept;
/// At least what was asked for.
size_t capacity_of(const void* data) noexcept;

/// The longest-unused blocks go first when the cache is over its limit.
void set_cache_limit(size_t bytes) noexcept;
/// What another cache holds, which counts towards the same limit.
void set_held_elsewhere(size_t bytes) noexcept;
/// The most room that the other cache has cost a freed block since the last call.
size_t take_shortfall() noexcept;
void empty_cache() noexcept;
size_t cached_bytes() noexcept;

/// For the test that guards every result and all scratch. It sets this once, before any allocation.
inline struct Allocator {
  void* (*allocate)(size_t bytes);
  void (*release)(void* data);
} replaced_allocator;

}  // namespace nonlin::cpu
