#include "cuda/kernels/rows/sum.h"
#include "cuda/operations.h"

namespace nonlin::cuda {
namespace {

template <class T>
void sum_rows(const Queue& queue, int row_rank, const ArrayView& x, Divisor divisor,
              const ArrayView& out) {
  require(row_rank >= 0 && row_rank <= x.rank() && is_float(out.dtype) &&
              out.size() == x.size_of_axes(0, x.rank() - row_rank),
          "expected one float for each row");
  for_each_row(queue, RowSum<T>{Strided<>(out), divisor}, row_rank, x, {}, {});
}

}  // namespace

void sum_in_double(const Queue& queue, const ArrayView& x, Divisor divisor, const ArrayView& out) {
  sum_rows<double>(queue, x.rank(), x, divisor, out);
}

void sum(const Queue& queue, const SumCall& call) {
  const auto run = call.out.dtype == DType::float64 ? sum_rows<double> : sum_rows<float>;
  run(queue, call.row_rank, call.x, {call.divisor}, call.out);
}

}  // namespace nonlin::cuda
