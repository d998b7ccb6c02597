#include "cuda/kernels/copy.h"
#include "cuda/kernels/strided.h"
#include "cuda/kernels/threads.h"
#include "ops/indices.h"

namespace nonlin::cuda {
namespace {

template <int kCapacity>
struct Copy {
  Strided<kCapacity> from, to;
  int64_t from_first, to_first, count;
  bool adds;
};

// A thread takes one element, in the order of the target, so that the stores are coalesced.
// The types are told apart as it runs, which is the same for all threads and keeps this one kernel.
template <int kCapacity>
__global__ void copy_elements(const __grid_constant__ Copy<kCapacity> copy) {
  const int64_t index = first_item();
  if (index >= copy.count) return;
  const void* from = copy.from.at(copy.from_first + index);
  void* to = copy.to.at(copy.to_first + index);
  const DType from_type = copy.from.dtype, to_type = copy.to.dtype;
  if (copy.adds) {
    store_as(to, to_type, load_as<double>(to, to_type) + load_as<double>(from, from_type));
    return;
  }
  if (converts_indices(from_type, to_type)) {
    const double value = load_as<double>(from, from_type);
    if (to_type == DType::int64) {
      *static_cast<int64_t*>(to) = as_index<int64_t>(value);
    } else {
      *static_cast<int32_t*>(to) = as_index<int32_t>(value);
    }
    return;
  }
  with_type(from_type, [&]<class S>(S) {
    const S item = *static_cast<const S*>(from);
    if (from_type == to_type) {
      *static_cast<S*>(to) = item;
    } else {
      store_as(to, to_type, item);
    }
  });
}

template <int kCapacity>
void launch_copy(const Queue& queue, const Run& from, const Run& to, int64_t count, bool adds) {
  using Array = Strided<kCapacity>;
  queue.launch(
      copy_elements<kCapacity>, grid_for(count),
      Copy<kCapacity>{Array(from.view), Array(to.view), from.first, to.first, count, adds});
}

}  // namespace

void copy_run(const Queue& queue, const Run& from, const Run& to, int64_t count, bool adds) {
  const bool is_exact = from.view.dtype == to.view.dtype && !adds;
  const bool is_of_indices = !adds && converts_indices(from.view.dtype, to.view.dtype);
  require(is_exact || is_float(to.view.dtype) || is_of_indices,
          "a copy can only convert to a float type, or else indices");
  if (count == 0) return;
  if (is_exact && is_packed(from.view) && is_packed(to.view)) {
    const int size = item_size(to.view.dtype);
    const char* source = static_cast<const char*>(from.view.data) + from.first * size;
    char* target = static_cast<char*>(to.view.data) + to.first * size;
    if (source == target) return;
    check(cudaMemcpyAsync(target, source, count * size, cudaMemcpyDeviceToDevice, queue.stream()),
          "copy on the GPU");
  } else if (has_few_axes(from.view) && has_few_axes(to.view)) {
    launch_copy<kFewAxes>(queue, from, to, count, adds);
  } else {
    launch_copy<kMaxRank>(queue, from, to, count, adds);
  }
}

void copy(const Queue& queue, const ArrayView& from, const ArrayView& to) {
  const std::vector<int> order = memory_order(to);
  copy_run(queue, {Layout(from, to.shape, order)}, {Layout(to, to.shape, order)}, to.size());
}

}  // namespace nonlin::cuda
