// LRN with its sums in scratch memory, for what is too wide or too delicate for the tiles.
#include <cmath>

#include "cuda/kernels/lrn/lrn.h"
#include "math/sum.h"

namespace nonlin::cuda {
namespace {

/// A base this near underflow may be a sum of subnormal squares, which have lost digits.
template <class T>
constexpr double kFaintBase = Vec<T>::smallest_normal * 0x1p12;

bool is_extreme(double gain) { return gain > 2 || (gain > 0 && gain < 0x1p-100); }

// A thread sums one element's window along one axis: the terms, or with a prescale their squares.
// Neighbouring threads read neighbouring or the same elements, which the caches serve.
template <class T>
__global__ void sum_windows(const Vec<T>* terms, Vec<T>* sums, int64_t size, WindowAxis axis,
                            int64_t inner, T prescale) {
  const int64_t index = first_item();
  if (index >= size) return;
  const int64_t at = index / inner % axis.length;
  const int64_t last = std::min(axis.after, axis.length - 1 - at);
  scalar::CompensatedSum<Vec<T>> sum;
  for (int64_t tap = -std::min(axis.before, at); tap <= last; ++tap) {
    Vec<T> term = terms[index + tap * inner], scaled = term * Vec<T>::of(prescale);
    sum.add(prescale == 0 ? term : scaled * scaled);
  }
  sums[index] = sum.value();
}

/// The base is k + gain * (the sum of (x * prescale)^2).
template <class T>
struct Quotients {
  using V = Vec<T>;
  V k, gain, prescale;
  BasePower<T> power;
  int64_t size;
  const V *x, *dy;
  V* out;
};

// One thread for each element, here and in the next two.
template <class T>
__global__ void divide(const Quotients<T> q, const Vec<T>* squares, bool only_faint) {
  const int64_t i = first_item();
  if (i >= q.size) return;
  Vec<T> base = fma(squares[i], q.gain, q.k);
  if (!only_faint || any(base < kFaintBase<T>)) q.out[i] = q.x[i] / q.power(base);
}

/// Leaves the first term of dx in `out`, and the terms of its sum in place of the squares.
template <class T>
__global__ void find_terms(const Quotients<T> q, Vec<T>* squares) {
  const int64_t i = first_item();
  if (i >= q.size) return;
  Vec<T> base = fma(squares[i], q.gain, q.k);
  q.out[i] = q.dy[i] / q.power(base);
  squares[i] = q.out[i] * (q.x[i] * q.prescale / base);
}

template <class T>
__global__ void add_sums(const Quotients<T> q, const Vec<T>* sums) {
  const int64_t i = first_item();
  if (i >= q.size) return;
  q.out[i] = fma(q.x[i] * (-2 * Vec<T>::of(q.power.beta) * q.gain * q.prescale), sums[i], q.out[i]);
}

template <class T>
void run(const Queue& queue, const LrnProblem& problem) {
  using V = Vec<T>;
  const WindowAxis first = problem.first, second = problem.second;
  const int64_t size = problem.outer * first.length * second.length * problem.inner;
  const Grid grid = grid_for(size);
  const Scratch<V> sums(queue, size), spare(queue, second.length > 1 ? size : 0);
  const auto sum = [&](const V* terms, V* totals, bool mirrored, V prescale) {
    if (spare.data()) {
      queue.launch(sum_windows<T>, grid, terms, spare.data(), size,
                   mirrored ? second.mirrored() : second, problem.inner, prescale.r[0]);
      terms = spare.data(), prescale = 0;
    }
    queue.launch(sum_windows<T>, grid, terms, totals, size, mirrored ? first.mirrored() : first,
                 second.length * problem.inner, prescale.r[0]);
  };

  // An extreme gain goes into the squares, as a power of two.
  const int shift = is_extreme(problem.gain) ? std::max(std::ilogb(problem.gain) >> 1, -100) : 0;
  Quotients<T> q{problem.k,
                 std::ldexp(problem.gain, -2 * shift),
                 std::ldexp(1.0, shift),
                 BasePower<T>(problem.beta),
                 size,
                 static_cast<const V*>(problem.x),
                 static_cast<const V*>(problem.dy),
                 static_cast<V*>(problem.out)};
  sum(q.x, sums.data(), false, q.prescale);
  if (q.dy) {
    const Scratch<V> totals(queue, size);
    queue.launch(find_terms<T>, grid, q, sums.data());
    sum(sums.data(), totals.data(), true, 0);
    queue.launch(add_sums<T>, grid, q, totals.data());
    return;
  }
  queue.launch(divide<T>, grid, q, sums.data(), false);
  if (problem.k >= kFaintBase<T>) return;
  // Max squares, which could overflow elsewhere, replace just the faint results.
  q.prescale = q.prescale * 0x1p8, q.gain = q.gain * 0x1p-16;
  sum(q.x, sums.data(), false, q.prescale);
  queue.launch(divide<T>, grid, q, sums.data(), true);
}

}  // namespace

bool needs_care(const LrnProblem& problem) {
  const bool is_double = problem.dtype == DType::float64;
  return is_extreme(problem.gain) ||
         problem.k < (is_double ? kFaintBase<double> : kFaintBase<float>);
}

void lrn_in_passes(const Queue& queue, const LrnProblem& problem) {
  problem.dtype == DType::float64 ? run<double>(queue, problem) : run<float>(queue, problem);
}

}  // namespace nonlin::cuda
