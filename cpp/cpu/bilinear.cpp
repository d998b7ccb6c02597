#include "cpu/bilinear_layout.h"
#include "cpu/bilinear_tiles.h"

namespace nonlin::cpu {
namespace {

template <class T>
void run(const BilinearCall& call) {
  const BilinearLayout layout(call.layer);
  const BilinearTiles<T> tiles(layout.layer);
  require(call.out.size() == tiles.batch * tiles.k, "the result does not fit the weight");
  require(!call.activation || call.activation->pass == Pass::forward, "expected a forward pass");
  const Elements out(call.out);
  check_room_for_blas(tiles.parts());
  tiles.forward({0, tiles.batch}, [&](Slice rows, Slice outputs, T* values) {
    if (call.activation) {
      const Packed<T> packed{values, rows.count * outputs.count};
      const ArrayView view = packed.view();
      backend().elementwise(call.activation->op, Pass::forward, {&view, 1}, view);
    }
    const int64_t together = outputs.count == tiles.k ? rows.count : 1;
    for (int64_t row = 0; row < rows.count; row += together) {
      out.write((rows.first + row) * tiles.k + outputs.first, together * outputs.count,
                values + row * outputs.count);
    }
  });
}

}  // namespace

void CpuBackend::bilinear(const BilinearCall& call) const {
  call.out.dtype == DType::float64 ? run<double>(call) : run<float>(call);
}

}  // namespace nonlin::cpu
