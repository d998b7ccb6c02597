#include "plain_blas.h"
#include "support.h"

namespace nonlin::test {
namespace {

NL_ON_EVERY_ISA(Arithmetic);

TEST_P(Arithmetic, SumsAlongEitherAxis) {
  for (auto [rows, length] : {std::pair{1, 1}, {5, 7}, {67, 130}, {9, 2050}, {2, 70001}}) {
    const std::vector<float> values = uniform<float>(rows * length, 0, 1);
    for (auto [row_step, step] : {std::pair{length, 1}, {1, rows}}) {
      Guarded<float> x(values), out(rows);
      cpu::backend().rows(sum_call(1, 2, x.view({rows, length}, {row_step, step}), out.view()));
      for (int row = 0; row < rows; ++row) {
        long double exact = 0;
        for (int i = 0; i < length; ++i) exact += values[row * row_step + i * step];
        ASSERT_LE(ulp_error(out.data()[row], exact / 2), 4) << rows << " x " << length;
      }
    }
  }
}

TEST_P(Arithmetic, CopiesBroadcastAndConvert) {
  for (int64_t count : {1, 1023, 1025, 70001}) {
    std::vector<int64_t> integers(count);
    std::iota(integers.begin(), integers.end(), -5);
    Guarded<int64_t> from(integers), same(count);
    Guarded<float> wide(2 * count);
    cpu::backend().copy({from.view(), same.view()});
    cpu::backend().copy({from.view(), wide.view({2, count}, {1, 2})});
    EXPECT_EQ(same.values(), integers);
    for (int64_t i = 0; i < 2 * count; ++i) ASSERT_EQ(wide.data()[i], i / 2 - 5);
    EXPECT_THROW(cpu::backend().copy({wide.view({count}), same.view()}), std::invalid_argument);
  }
}

TEST(Matmul, TheBlasGetsNoStrideThatItWouldNarrow) {
  use_plain_blas();
  float one = 1, out = 5;
  const cpu::Factor<float> far{&one, false, int64_t{1} << 32};
  EXPECT_THROW(cpu::multiply_by_blas<float>(1, 1, 1, far, {&one}, &out, false),
               std::invalid_argument);
  EXPECT_EQ(out, 5);
}

TEST(Matmul, TilesOfMatricesInAnyLayout) {
  use_plain_blas();
  constexpr int kM = 301, kK = 53, kN = 275;
  const std::vector<double> a = uniform<double>(2 * kM * kK, 0, 1);
  const std::vector<double> b = uniform<double>(kK * kN, 0, 1, 1);
  for (auto [down, across] : {std::pair{kK, 1}, {1, kM}, {2 * kK, 2}}) {
    Guarded<double> left(a), right(b), out(kM * kN);
    cpu::backend().matmul(
        {left.view({kM, kK}, {down, across}), right.view({kK, kN}, {1, kK}), out.view({kM, kN})});
    for (int i = 0; i < kM * kN; ++i) {
      long double exact = 0;
      for (int k = 0; k < kK; ++k) exact += a[i / kN * down + k * across] * b[i % kN * kK + k];
      ASSERT_TRUE(near(out.data()[i], exact, exact)) << i;
    }
  }
}

}  // namespace
}  // namespace nonlin::test
