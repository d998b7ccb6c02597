#include "cpu/access/row_loop.h"
#include "cpu/backend.h"
#include "cpu/runtime/isa.h"

namespace nonlin::cpu {
namespace {

template <class T>
void run(const SoftmaxCall& call) {
  const RowLayout layout(call.saved, call.row_rank);
  const typename RowLoop<T>::Arrays arrays{
      .x = layout.number(call.saved),
      .other = call.dy ? std::optional(layout.number(*call.dy)) : std::nullopt,
      .weights = {},
      .out = layout.number(call.out)};
  if (call.out.size() == 0) return;

  const SoftmaxKernels<T>& kernels = selected_kernels().softmax.of<T>();
  const auto forward = call.log ? kernels.log_softmax : kernels.softmax;
  const auto backward = call.log ? kernels.log_softmax_backward : kernels.softmax_backward;
  RowTile<T> settings{};
  settings.safe = call.safe;
  RowLoop<T>(layout, arrays, call.dy ? backward : forward, !call.log && !call.dy, settings)
      .run(nullptr, nullptr);
}

}  // namespace

void CpuBackend::softmax(const SoftmaxCall& call) const {
  call.out.dtype == DType::float64 ? run<double>(call) : run<float>(call);
}

}  // namespace nonlin::cpu
