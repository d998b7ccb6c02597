#pragma once

#include <memory>

#include "core/attributes.h"
#include "cpu/sizes.h"

namespace nonlin::cpu {

struct ReleaseScratch {
  /// The count of a thread's small blocks, if this is one of them.
  int* small_blocks = nullptr;
  void operator()(void* data) const;
};
using ScratchBlock = std::unique_ptr<void, ReleaseScratch>;

ScratchBlock allocate_scratch(size_t item_bytes, size_t items);

/// Equal buffers, uninitialized and each on cache lines of its own. A call makes all its scratch
/// before it writes anything, since this throws OutOfMemory. The thread that made it destroys it.
template <class T>
class Scratch {
 public:
  NL_INLINE Scratch(int64_t buffers, int64_t length)
      : pitch_(round_up(length, kCacheLine / sizeof(T))),
        block_(buffers && length ? allocate_scratch(buffers * sizeof(T), pitch_) : nullptr) {}

  T* operator[](int64_t buffer) const { return static_cast<T*>(block_.get()) + buffer * pitch_; }
  int64_t pitch() const { return pitch_; }

 private:
  int64_t pitch_;
  ScratchBlock block_;
};

}  // namespace nonlin::cpu
