// The softmax family and the loss, on each kind of tile, against long double.
#include "support.h"

namespace nonlin::test {
namespace {

NL_ON_EVERY_ISA(Rows);

struct Matrix {
  int64_t rows, length;
  bool side_by_side;

  int64_t size() const { return rows * length; }
  int64_t at(int64_t row, int64_t i) const {
    return side_by_side ? i * rows + row : row * length + i;
  }
  template <class T>
  ArrayView of(Guarded<T>& array) const {
    return side_by_side ? array.view({rows, length}, {1, rows}) : array.view({rows, length});
  }
};

constexpr Matrix kMatrices[] = {{1, 1, false},     {7, 3, false}, {5, 17, false}, {3, 333, false},
                                {2, 65601, false}, {9, 5, true},  {131, 6, true}, {8, 1030, true}};

template <class T>
std::vector<long double> probabilities(const Matrix& matrix, const T* x, int64_t row) {
  std::vector<long double> p(matrix.length);
  long double sum = 0;
  for (int64_t i = 0; i < matrix.length; ++i) sum += p[i] = expl(x[matrix.at(row, i)]);
  for (long double& share : p) share /= sum;
  return p;
}

template <class T>
void check_softmax(const Matrix& matrix, bool log) {
  Guarded<T> x(uniform<T>(matrix.size(), -3, 3)), dy(uniform<T>(matrix.size(), -1, 1, 1));
  Guarded<T> y(matrix.size()), dx(matrix.size());
  cpu::backend().rows(softmax_call(log, false, 1, matrix.of(x), {}, matrix.of(y)));
  cpu::backend().rows(softmax_call(log, true, 1, matrix.of(y), matrix.of(dy), matrix.of(dx)));
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const std::vector<long double> p = probabilities(matrix, x.data(), row);
    long double sum = 0;
    for (int64_t i = 0; i < matrix.length; ++i)
      sum += dy.data()[matrix.at(row, i)] * (log ? 1 : p[i]);
    for (int64_t i = 0; i < matrix.length; ++i) {
      const int64_t at = matrix.at(row, i);
      const long double value = log ? logl(p[i]) : p[i];
      ASSERT_TRUE(near(y.data()[at], value, fabsl(value)));
      const long double slope = log ? dy.data()[at] - p[i] * sum : p[i] * (dy.data()[at] - sum);
      ASSERT_TRUE(near(dx.data()[at], slope, log ? 1 : p[i]));
    }
  }
}

TEST_P(Rows, SoftmaxAndItsBackward) {
  for (const Matrix& matrix : kMatrices) {
    SCOPED_TRACE(std::to_string(matrix.rows) + " x " + std::to_string(matrix.length));
    for (bool log : {false, true}) {
      check_softmax<float>(matrix, log);
      check_softmax<double>(matrix, log);
    }
  }
}

template <class T>
void check_loss(const Matrix& matrix, double smoothing) {
  Guarded<T> x(uniform<T>(matrix.size(), -3, 3)), weight(uniform<T>(matrix.length, 0.5, 2, 1));
  Guarded<T> dloss(uniform<T>(matrix.rows, -1, 1, 2)), loss(matrix.rows), dx(matrix.size());
  Guarded<int64_t> labels(uniform<int64_t>(matrix.rows, 0, matrix.length));
  cpu::backend().rows(loss_call(matrix.of(x), labels.view(), weight.view(), -100, smoothing,
                                Reduction::none, loss.view(), dloss.view(), matrix.of(dx)));
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const std::vector<long double> p = probabilities(matrix, x.data(), row);
    const auto share = [&](int64_t i) {
      return weight.data()[i] * ((i == labels.data()[row]) * (1.0L - smoothing) +
                                 smoothing / (long double)matrix.length);
    };
    long double mass = 0, expected = 0;
    for (int64_t i = 0; i < matrix.length; ++i) mass += share(i), expected -= share(i) * logl(p[i]);
    ASSERT_TRUE(near(loss.data()[row], expected, expected));
    for (int64_t i = 0; i < matrix.length; ++i) {
      const long double slope = dloss.data()[row] * (mass * p[i] - share(i));
      ASSERT_TRUE(near(dx.data()[matrix.at(row, i)], slope, p[i] + share(i)));
    }
  }
}

TEST_P(Rows, CrossEntropyAndItsGradient) {
  for (const Matrix& matrix : kMatrices) {
    SCOPED_TRACE(std::to_string(matrix.rows) + " x " + std::to_string(matrix.length));
    for (double smoothing : {0.0, 0.25}) {
      check_loss<float>(matrix, smoothing);
      check_loss<double>(matrix, smoothing);
    }
  }
}

TEST(CrossEntropy, ABadLabelIsRefusedBeforeAnyWrite) {
  const std::vector<float> sevens(6, 7);
  Guarded<float> x(sevens), dloss(1), dx(sevens);
  Guarded<int64_t> labels(std::vector<int64_t>{0, 3});
  const RowCall call = loss_call(x.view({2, 3}), labels.view(), {}, -100, 0, Reduction::sum, {},
                                 dloss.view(), dx.view({2, 3}));
  EXPECT_THROW(cpu::backend().rows(call), std::out_of_range);
  EXPECT_EQ(dx.values(), sevens);
}

}  // namespace
}  // namespace nonlin::test
