// LRN with its sums in scratch memory, for a window that is too wide for the tiles.
#include "cuda/kernels/lrn/lrn.h"
#include "math/sum.h"

namespace nonlin::cuda {
namespace {

// A thread sums one element's window along one axis: the terms, or their squares.
// Neighbouring threads read neighbouring or the same elements, which the caches serve.
template <class T>
__global__ void sum_windows(const Vec<T>* terms, Vec<T>* sums, int64_t size, WindowAxis axis,
                            int64_t inner, bool of_squares) {
  const int64_t index = first_item();
  if (index >= size) return;
  const int64_t at = index / inner % axis.length;
  const int64_t last = std::min(axis.after, axis.length - 1 - at);
  scalar::CompensatedSum<Vec<T>> sum;
  for (int64_t tap = -std::min(axis.before, at); tap <= last; ++tap) {
    Vec<T> term = terms[index + tap * inner];
    sum.add(of_squares ? term * term : term);
  }
  sums[index] = sum.value();
}

template <class T>
struct Quotients {
  using V = Vec<T>;
  LrnProblem problem;
  LrnConstants<T> constants;
  BasePower<T> power;
  int64_t size;
  const V *x, *dy;
  V* out;

  NL_DEVICE void store(int64_t i, V result) const {
    out[i] = result;
    problem.check_finite(result);
  }
};

// One thread for each element, here and in the next two.
template <class T>
__global__ void divide(const __grid_constant__ Quotients<T> q, const Vec<T>* squares) {
  const int64_t i = first_item();
  if (i < q.size) q.store(i, q.x[i] / q.power(q.constants.base(squares[i])));
}

/// Leaves the first term of dx in `out`, and the terms of its sum in place of the squares.
template <class T>
__global__ void find_terms(const __grid_constant__ Quotients<T> q, Vec<T>* squares) {
  const int64_t i = first_item();
  if (i >= q.size) return;
  Vec<T> base = q.constants.base(squares[i]);
  q.out[i] = q.dy[i] / q.power(base);
  squares[i] = q.out[i] * (q.constants.lift / base) * q.x[i];
}

template <class T>
__global__ void add_sums(const __grid_constant__ Quotients<T> q, const Vec<T>* sums) {
  const int64_t i = first_item();
  if (i < q.size) q.store(i, fma(q.x[i] * sums[i], q.constants.factor, q.out[i]));
}

template <class T>
void run(const Queue& queue, const LrnProblem& problem) {
  using V = Vec<T>;
  const WindowAxis first = problem.first, second = problem.second;
  const int64_t size = problem.outer * first.length * second.length * problem.inner;
  const Grid grid = grid_for(size);
  const Scratch<V> sums(queue, size), spare(queue, second.length > 1 ? size : 0);
  const auto sum = [&](const V* terms, V* totals, bool mirrored) {
    bool of_squares = !mirrored;
    if (spare.data()) {
      queue.launch(sum_windows<T>, grid, terms, spare.data(), size,
                   mirrored ? second.mirrored() : second, problem.inner, of_squares);
      terms = spare.data(), of_squares = false;
    }
    queue.launch(sum_windows<T>, grid, terms, totals, size, mirrored ? first.mirrored() : first,
                 second.length * problem.inner, of_squares);
  };

  const Quotients<T> q{problem,
                       problem.constants<T>(),
                       BasePower<T>(problem.beta),
                       size,
                       static_cast<const V*>(problem.x),
                       static_cast<const V*>(problem.dy),
                       static_cast<V*>(problem.out)};
  sum(q.x, sums.data(), false);
  if (!q.dy) return queue.launch(divide<T>, grid, q, sums.data());
  const Scratch<V> totals(queue, size);
  queue.launch(find_terms<T>, grid, q, sums.data());
  sum(sums.data(), totals.data(), true);
  queue.launch(add_sums<T>, grid, q, totals.data());
}

}  // namespace

void lrn_in_passes(const Queue& queue, const LrnProblem& problem) {
  problem.dtype == DType::float64 ? run<double>(queue, problem) : run<float>(queue, problem);
}

}  // namespace nonlin::cuda
