#include "cuda/kernels/rows/exponentials.h"
#include "cuda/kernels/rows/softmax.h"

namespace nonlin::cuda {
namespace {

template <class Scalar, bool kLog>
struct Forward {
  using T = Scalar;
  using V = Vec<T>;
  static constexpr int sums = kLog ? 2 : 1, items = 32;
  static constexpr bool needs_highest = true, has_other = false, is_held = true;
  bool safe;

  struct Row {
    const Forward& op;
    /// The logarithm of the sum, or one over it.
    V norm;

    NL_DEVICE Row(const Forward& op_, int64_t) : op(op_) {}

    template <bool kHalf, class Total>
    NL_DEVICE V add(Total* totals, V x, V, V highest, int64_t) const {
      V t = x - highest;
      if constexpr (kLog) {
        LogSums::add<kHalf>(totals, t);
        return t;
      } else {
        V e = decay<kHalf>(t);
        totals[0].add(e);
        return e;
      }
    }

    /// A row's sum is at least 1, unless it is all -infinity.
    NL_DEVICE void finish(V, const T* found, bool) {
      if constexpr (kLog) {
        norm = scalar::log1p(max(LogSums::others(found), op.safe ? V(0) : V(-1)));
      } else {
        norm = 1 / max(V::of(found[0]), op.safe ? V(0.5) : V(0));
      }
    }

    NL_DEVICE V result(V kept, V, int64_t) const { return kLog ? kept - norm : kept * norm; }
  };
};

}  // namespace

void softmax(const Queue& queue, const SoftmaxCall& call) {
  call.dy ? softmax_backward(queue, call) : run_softmax<Forward>(queue, call);
}

}  // namespace nonlin::cuda
