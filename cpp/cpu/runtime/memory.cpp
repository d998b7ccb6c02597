#include "cpu/runtime/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <new>
#include <utility>

namespace nonlin::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
/// A size or a block that so many requests have not asked for is no longer being reused.
constexpr uint64_t kPatience = 4096;
/// A new size from here on says that the program has moved on to other shapes.
constexpr size_t kLarge = size_t{1} << 20;

/// Stands just before a block's data.
struct alignas(64) Header {
  size_t capacity;
  /// What the system gave.
  void* base;
  Header* newer = nullptr;
  Header* older = nullptr;
  bool has_recurring_size = false;
  /// As a count of requests.
  uint64_t freed_at = 0;
};

/// Sizes go up in eighths of a power of two, so that similar requests share blocks.
size_t size_class(size_t bytes) {
  const size_t step = std::max(std::bit_floor(bytes) / 8, sizeof(Header));
  return (bytes + step - 1) / step * step;
}

int class_index(size_t capacity) {
  const int width = std::bit_width(capacity);
  return 8 * width + int(capacity >> (width - 4)) - 16;
}

/// A large block's data starts on a huge page, with the header at the end of the page before.
bool is_mapped(size_t capacity) { return capacity >= kHugePage; }

Header* from_system(size_t capacity) {
  if (!is_mapped(capacity)) {
    void* base = std::aligned_alloc(alignof(Header), sizeof(Header) + capacity);
    return base ? new (base) Header{capacity, base} : nullptr;
  }
  void* base = mmap(nullptr, capacity + kHugePage, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  char* data = static_cast<char*>(base) + (kHugePage - uintptr_t(base) % kHugePage);
#ifdef MADV_HUGEPAGE
  madvise(data, capacity, MADV_HUGEPAGE);
#endif
  return new (data - sizeof(Header)) Header{capacity, base};
}

void to_system(Header* block) {
  if (is_mapped(block->capacity)) {
    munmap(block->base, block->capacity + kHugePage);
  } else {
    std::free(block->base);
  }
}

/// The freed blocks, linked through their headers so that keeping one cannot fail.
struct Cache {
  std::mutex mutex;
  Header* newest = nullptr;
  Header* oldest = nullptr;
  size_t bytes = 0;
  size_t limit = size_t{256} << 20;
  size_t held_elsewhere = 0;
  std::atomic<size_t> shortfall = 0;
  uint64_t requests = kPatience;
  /// By class_index().
  uint64_t last_request[8 * 64] = {};

  size_t room() const { return limit - std::min(limit, held_elsewhere); }

  void add(Header* block) {
    block->freed_at = requests;
    block->newer = nullptr;
    block->older = newest;
    (newest ? newest->newer : oldest) = block;
    newest = block;
    bytes += block->capacity;
  }

  Header* remove(Header* block) {
    (block->newer ? block->newer->older : newest) = block->older;
    (block->older ? block->older->newer : oldest) = block->newer;
    bytes -= block->capacity;
    return block;
  }

  /// Says whether that size recurs, and lets go of the blocks that are no longer being reused.
  bool note_request(size_t capacity) {
    ++requests;
    const bool recurs =
        requests - std::exchange(last_request[class_index(capacity)], requests) <= kPatience;
    if (!recurs && capacity >= kLarge) shrink_to(0);
    while (oldest && requests - oldest->freed_at > kPatience) to_system(remove(oldest));
    return recurs;
  }

  /// The newest block is the likeliest to be in the CPU's caches.
  Header* take(size_t capacity) {
    for (Header* block = newest; block; block = block->older) {
      if (block->capacity == capacity) return remove(block);
    }
    return nullptr;
  }

  void shrink_to(size_t allowed) {
    while (oldest && bytes > allowed) to_system(remove(oldest));
  }
};

constinit Cache cache;

[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { cache.mutex.lock(); }, [] { cache.mutex.unlock(); }, [] { cache.mutex.unlock(); });

}  // namespace

void* allocate(size_t bytes) noexcept {
  if (replaced_allocator.allocate) return replaced_allocator.allocate(bytes);
  if (bytes > SIZE_MAX / 2) return nullptr;
  const size_t capacity = size_class(std::max<size_t>(bytes, 1));
  std::unique_lock lock(cache.mutex);
  const bool recurs = cache.note_request(capacity);
  Header* block = cache.take(capacity);
  lock.unlock();
  if (!block) block = from_system(capacity);
  if (!block) {
    empty_cache();
    block = from_system(capacity);
  }
  if (!block) return nullptr;
  block->has_recurring_size = recurs;
  return block + 1;
}

void release(void* data) noexcept {
  if (!data) return;
  if (replaced_allocator.release) return replaced_allocator.release(data);
  Header* block = static_cast<Header*>(data) - 1;
  const std::lock_guard lock(cache.mutex);
  if (!block->has_recurring_size || block->capacity > cache.limit) return to_system(block);
  cache.add(block);
  if (const size_t wanted = std::min(cache.bytes, cache.limit); wanted > cache.room()) {
    cache.shortfall = std::max<size_t>(cache.shortfall, wanted - cache.room());
  }
  cache.shrink_to(cache.room());
}

size_t capacity_of(const void* data) noexcept {
  return static_cast<const Header*>(data)[-1].capacity;
}

void set_cache_limit(size_t bytes) noexcept {
  const std::lock_guard lock(cache.mutex);
  cache.limit = bytes;
  cache.shrink_to(cache.room());
}

void set_held_elsewhere(size_t bytes) noexcept {
  const std::lock_guard lock(cache.mutex);
  cache.held_elsewhere = bytes;
  cache.shrink_to(cache.room());
}

size_t take_shortfall() noexcept { return cache.shortfall.exchange(0); }

void empty_cache() noexcept {
  const std::lock_guard lock(cache.mutex);
  cache.shrink_to(0);
}

size_t cached_bytes() noexcept {
  const std::lock_guard lock(cache.mutex);
  return cache.bytes;
}

}  // namespace nonlin::cpu
