#include "cuda/kernels/rows/exponentials.h"
#include "cuda/kernels/rows/softmax.h"

namespace nonlin::cuda {
namespace {

template <class Scalar, bool kLog>
struct Backward {
  using T = Scalar;
  using V = Vec<T>;
  /// That of dy or y dy, and the count of the y that a row of -infinity would not have.
  static constexpr int sums = 2;
  static constexpr int items = 16;
  static constexpr bool needs_highest = false, has_other = true, is_held = true;
  bool safe;

  struct Row {
    const Backward& op;
    V sum;
    bool is_dead;

    NL_DEVICE Row(const Backward& op_, int64_t) : op(op_) {}

    template <bool kHalf, class Total>
    NL_DEVICE V add(Total* totals, V y, V dy, V, int64_t) const {
      totals[0].add(kLog ? dy : dy * y);
      totals[1].add(select(y == (kLog ? -V::infinity : 0), V(0), 1));
      return y;
    }

    NL_DEVICE void finish(V, const T* found, bool) {
      sum = V::of(found[0]);
      is_dead = op.safe && found[1] == 0;
    }

    NL_DEVICE V result(V y, V dy, int64_t) const {
      V dx = kLog ? fma(-scalar::exp(y), sum, dy) : y * (dy - sum);
      return is_dead ? V(0) : dx;
    }
  };
};

}  // namespace

void softmax_backward(const Queue& queue, const SoftmaxCall& call) {
  run_softmax<Backward>(queue, call);
}

}  // namespace nonlin::cuda
