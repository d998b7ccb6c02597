#pragma once

#include <memory>
#include <string>

#include "core/out_of_memory.h"
#include "cpu/runtime/memory.h"
#include "cpu/sizes.h"

namespace nonlin::cpu {

/// Equal buffers, uninitialized and each on cache lines of its own. A call makes all its scratch
/// before it writes anything, since this throws OutOfMemory.
template <class T>
class Scratch {
 public:
  Scratch(int64_t buffers, int64_t length) : pitch_(round_up(length, kCacheLine / sizeof(T))) {
    if (buffers == 0 || length == 0) return;
    size_t bytes;
    if (__builtin_mul_overflow(buffers * sizeof(T), pitch_, &bytes)) {
      throw OutOfMemory("the call needs more working memory than can be addressed");
    }
    data_.reset(static_cast<T*>(allocate(bytes)));
    if (!data_)
      throw OutOfMemory("no room for " + std::to_string(bytes) + " bytes of working memory");
  }

  T* operator[](int64_t buffer) const { return data_.get() + buffer * pitch_; }
  int64_t pitch() const { return pitch_; }

 private:
  struct Release {
    void operator()(T* data) const { release(data); }
  };

  int64_t pitch_;
  std::unique_ptr<T, Release> data_;
};

}  // namespace nonlin::cpu
