#include "cpu/access/row_loop.h"
#include "cpu/backend.h"
#include "cpu/runtime/isa.h"

namespace nonlin::cpu {
namespace {

template <class T>
void run(const SumCall& call) {
  const RowLayout layout(call.x, call.row_rank);
  require(call.out.size() == layout.rows, "expected one sum for each row");
  const typename RowLoop<T>::Arrays arrays{layout.number(call.x), {}, {}, {}};
  const Elements out(call.out);
  const auto write_sums = [&](const RowTile<T>& tile, const TileOrigin& origin) {
    T* sums = tile.fields + kMass * tile.pitch;
    for (int64_t row = 0; row < tile.rows; ++row) sums[row] = T(sums[row] / call.divisor);
    out.write(origin.row, tile.rows, sums);
  };
  RowLoop<T>(layout, arrays, selected_kernels().softmax.of<T>().sum, false, {})
      .run(write_sums, nullptr);
}

}  // namespace

void CpuBackend::sum(const SumCall& call) const {
  call.out.dtype == DType::float64 ? run<double>(call) : run<float>(call);
}

}  // namespace nonlin::cpu
