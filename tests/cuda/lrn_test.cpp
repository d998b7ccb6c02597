#include "support.h"

namespace nonlin::test {
namespace {

NL_FOR_EVERY_TYPE(GpuLrn);

struct Case {
  Shape shape;
  int axis, rank;
  int64_t before, after;
  double k = 1, gain = 0.25, beta = 0.75;
  Placement placement = Placement::packed;
};

void check(DType dtype, const Case& each, const Values& values) {
  const Array x(dtype, each.shape, each.placement, values);
  const Array dy(dtype, each.shape, Placement::packed, uniform(values.size(), -1, 1, 1));
  for (const OptionalView& gradient : {OptionalView(), OptionalView(dy)}) {
    const auto run = [&](const Backend& backend, const Array& out) {
      backend.lrn({each.axis, each.rank, each.before, each.after, each.k, each.gain, each.beta, x,
                   gradient, out});
    };
    EXPECT_TRUE(like_cpu(gpu(), dtype, each.shape, each.placement, 16, gradient ? 1 : 0, run))
        << (gradient ? " backward, " : " forward, ") << each.before;
  }
}

TEST_P(GpuLrn, EveryShapeOfTileAndTheWindowsThatFitNone) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  const Case cases[] = {
      // In registers, with the channels apart and adjacent.
      {{2, 37, 131}, 1, 1, 2, 2},
      {{3, 16, 17}, 1, 1, 1, 1},
      {{1, 5, 40}, 1, 1, 3, 3, 1, 0.25, -1},
      {{1, 33, 40}, 1, 1, 3, 3},
      {{70, 8}, 1, 1, 2, 2},
      {{9, 40}, 1, 1, 3, 3},
      // Across the lines.
      {{2, 70, 131}, 1, 1, 2, 1},
      {{1, 3, 2500}, 1, 1, 1, 2, 2, 1, 0.5},
      {{2, 40, 33}, 1, 1, 15, 0, 1, 0.125, 1},
      {{2, 9, 35}, 1, 1, 0, 0, 1, 1, -0.375, Placement::scattered},
      // Along them.
      {{150, 37}, 1, 1, 2, 2},
      {{9001}, 0, 1, 0, 3},
      {{3, 400, 13}, 1, 1, 4, 1, 1, 0.25, 0.75, Placement::transposed},
      // Square windows, with the channels first and last.
      {{1, 2, 75, 139}, 2, 2, 1, 1},
      {{2, 11, 50, 7}, 1, 2, 1, 2},
      {{2, 1, 1, 40}, 2, 2, 2, 2},
      {{2, 1, 40, 1}, 2, 2, 2, 2},
      {{1, 5, 6, 700}, 1, 2, 2, 2},
      // Wide windows, delicate parameters, and nothing at all.
      {{2, 6, 40}, 1, 1, kHuge, kHuge},
      {{2, 90, 3}, 1, 1, 40, 7},
      {{1, 40, 45}, 1, 2, kHuge, 3, 1, 0x1p-6},
      {{2, 9, 5}, 1, 1, 1, 2, 0, 1},
      {{2, 9, 5}, 1, 2, 1, 2, 1, 100},
      {{2, 0, 5}, 1, 1, 2, 2},
  };
  for (const Case& each : cases) check(dtype, each, uniform(size_of(each.shape), -2, 2));
}

TEST_P(GpuLrn, AWildElementTouchesOnlyItsWindows) {
  for (double wild : {6e4, kInfinity, kNan}) {
    Values values(200, 1);
    values[50] = wild;
    check(dtype, {{200}, 0, 1, 1, 1}, values);
    check(dtype, {{200}, 0, 1, 20, 20}, values);
    check(dtype, {{10, 20}, 0, 1, 2, 2}, values);
    check(dtype, {{10, 20}, 0, 2, 1, 1}, values);
  }
}

TEST(GpuLrnDigits, ASubnormalInputKeepsThem) {
  const Array x(DType::float32, {4}, Placement::packed, Values(4, 0x1p-148)),
      y(DType::float32, {4});
  gpu().lrn({0, 1, 2, 2, 0x1p-35, 0x1p-10, 0.75, x, {}, y});
  EXPECT_NEAR(y.values()[0] / std::exp2(-148 + 35 * 0.75), 1, 0x1p-20);
}

TEST(GpuLrnDigits, SubnormalSquaresKeepThem) {
  const Values values = uniform(64, 0x1p-66, 0x1p-65);
  const Array x(DType::float32, {64}, Placement::packed, values), y(DType::float32, {64});
  const Array exact(DType::float64, {64});
  for (double gain : {2.0, 0x1p40}) {
    gpu().lrn({0, 1, 8, 7, 0, gain, 1, x, {}, y});
    cpu::backend().lrn({0, 1, 8, 7, 0, gain, 1, x, {}, exact});
    EXPECT_TRUE(agree(y, exact.values(), 3));
  }
}

}  // namespace
}  // namespace nonlin::test
