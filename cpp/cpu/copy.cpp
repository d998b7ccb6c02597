#include "cpu/access/memory_order.h"
#include "cpu/access/transposed_copy.h"
#include "cpu/backend.h"
#include "cpu/runtime/threads.h"
#include "cpu/sizes.h"
#include "ops/indices.h"

namespace nonlin::cpu {
namespace {

constexpr int64_t kBlock = 1024;
constexpr int64_t kMinBlocksPerThread = 32;

template <class Index>
void write_indices(const double* values, const Elements& to, int64_t first, int64_t count) {
  Index indices[kBlock];
  for (int64_t i = 0; i < count; ++i) indices[i] = as_index<Index>(values[i]);
  to.copy_from(indices, to.dtype(), first, count);
}

void copy_block(const Elements& from, const Elements& to, int64_t first, int64_t count) {
  alignas(kCacheLine) double buffer[kBlock];
  if (converts_indices(from.dtype(), to.dtype())) {
    const auto write = to.dtype() == DType::int64 ? write_indices<int64_t> : write_indices<int32_t>;
    return write(from.read(first, count, buffer), to, first, count);
  }
  if (is_half(to.dtype()) && compute_type(from.dtype()) == DType::float64) {
    return to.write(first, count, from.read(first, count, buffer));
  }
  const DType as = from.dtype() == to.dtype() ? to.dtype() : compute_type(to.dtype());
  const void* found = from.find(first, count, as);
  void* destination = to.find(first, count, as);
  if (found && found == destination) return;
  if (destination && !found) return from.copy_to(destination, as, first, count);
  if (!found) from.copy_to(buffer, as, first, count);
  to.copy_from(found ? found : buffer, as, first, count);
}

}  // namespace

void CpuBackend::copy(const CopyCall& call) const {
  const ArrayView &from = call.from, &to = call.to;
  require(from.dtype == to.dtype || is_float(to.dtype) || converts_indices(from.dtype, to.dtype),
          "a copy converts only to a float type, or else indices");
  if (is_transposed_copy(from, to)) return copy_transposed(from, to);
  const MemoryOrder order(to);
  std::optional<Elements> source, target;
  order.flatten(from, source);
  order.flatten(to, target);
  const int64_t size = to.size(), blocks = ceil_div(size, kBlock);
  parallel_for(blocks, part_count(blocks, kMinBlocksPerThread),
               [&](int, int64_t begin, int64_t end) {
                 for (int64_t first = begin * kBlock; first < end * kBlock; first += kBlock) {
                   copy_block(*source, *target, first, std::min(kBlock, size - first));
                 }
               });
}

}  // namespace nonlin::cpu
