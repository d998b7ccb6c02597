// What the threads of a block have in common.
#pragma once

#include "cuda/kernels/elements.h"
#include "cuda/runtime/queue.h"

/// As long as the launch asked for.
extern __shared__ uint4 nonlin_shared_memory[];

namespace nonlin::cuda {

template <class T>
NL_DEVICE T* shared_memory() {
  return reinterpret_cast<T*>(nonlin_shared_memory);
}

/// A block takes `each * kThreads` items in a row. A thread's are kThreads apart, from first_item.
inline Grid grid_for(int64_t items, int each = 1) {
  return {ceil_div(items, each * kThreads), kThreads};
}
NL_DEVICE int64_t first_item(int each = 1) {
  return int64_t(blockIdx.x) * (each * kThreads) + threadIdx.x;
}

/// Combines the first `count` values of each `width` neighbouring lanes as a tree, and gives all of
/// them the results. `width` is a power of two, and the whole warp must call this together.
template <class T, int kCount, class Combine>
NL_DEVICE void across_lanes(T (&values)[kCount], int count, int width, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= width) break;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) values[i] = combine(values[i], __shfl_xor_sync(~0u, values[i], distance));
    }
  }
}

template <class T, class Combine>
NL_DEVICE T across_lanes(T value, int width, Combine combine) {
  T values[] = {value};
  across_lanes(values, 1, width, combine);
  return values[0];
}

/// Into the second-level cache.
NL_DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace nonlin::cuda
