#include "cpu/runtime/scratch.h"

#include <string>

#include "core/out_of_memory.h"
#include "cpu/runtime/memory.h"

namespace nonlin::cpu {
namespace {

/// The sanitizer would not see where a small block ends.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLargestSmallBlock = 0;
#else
constexpr size_t kLargestSmallBlock = 8192;
#endif

/// A small call would notice the shared cache's lock. Its blocks are cut from this one after
/// another, and from the start again once none is left.
struct SmallBlocks {
  int count;
  size_t used;
  alignas(kCacheLine) char bytes[32768];
};
thread_local SmallBlocks small_blocks;

}  // namespace

ScratchBlock allocate_scratch(size_t item_bytes, size_t items) {
  size_t bytes;
  if (__builtin_mul_overflow(item_bytes, items, &bytes)) {
    throw OutOfMemory("the call needs more working memory than can be addressed");
  }
  if (bytes <= kLargestSmallBlock && !replaced_allocator.allocate) {
    // Or GCC would look the thread's address up again for each use.
    SmallBlocks* volatile const address = &small_blocks;
    SmallBlocks& own = *address;
    const size_t start = own.count ? round_up(own.used, kCacheLine) : 0;
    if (start + bytes <= sizeof(own.bytes)) {
      own.used = start + bytes, ++own.count;
      return {own.bytes + start, {&own.count}};
    }
  }
  if (void* data = allocate(bytes)) return ScratchBlock(data);
  throw OutOfMemory("no room for " + std::to_string(bytes) + " bytes of working memory");
}

void ReleaseScratch::operator()(void* data) const {
  small_blocks ? void(--*small_blocks) : release(data);
}

}  // namespace nonlin::cpu
