// What holds for every op in the list, and the loop around them.
#include <sys/mman.h>
#include <unistd.h>

#include <cfenv>
#include <numeric>

#include "support.h"

namespace nonlin::test {
namespace {

NL_ON_EVERY_ISA(Elementwise);

/// Calls check(op, pass) for every kernel, with parameters that are valid for them all.
template <class Check>
void for_each_kernel(Check check) {
  for (int index = 0; index < kOpCount; ++index) {
    for (int pass = 0; pass < kPassCount; ++pass) {
      if (!cpu::selected_kernels().elementwise.ops[index].passes[int(DType::float32)][pass])
        continue;
      SCOPED_TRACE(std::string(kOpNames[index]) + ", pass " + std::to_string(pass));
      check(ElementwiseOp{index, {{0.75, 2.5, -1.25}, 0, 0}}, Pass(pass));
    }
  }
}

template <class T>
void expect_any_length_alike(const ElementwiseOp& op, Pass pass) {
  std::vector<T> x = uniform<T>(200, -30, 30);
  for (int i = 0; i < 200; i += 7) x[i] = i % 2 ? NAN : -NAN;
  const std::vector<T> whole = run(op, pass, x);
  for (int length : {0, 1, 15, 63, 64, 65, 129}) {
    const std::vector<T> part = run(op, pass, std::vector<T>(x.end() - length, x.end()));
    EXPECT_TRUE(same_bits(part, {whole.end() - length, whole.end()})) << "length " << length;
  }
}

TEST_P(Elementwise, BitsDoNotDependOnLengthOrPosition) {
  for_each_kernel([](const ElementwiseOp& op, Pass pass) {
    expect_any_length_alike<float>(op, pass);
    expect_any_length_alike<double>(op, pass);
  });
}

TEST_P(Elementwise, DerivativesAgreeWithFiniteDifferences) {
  constexpr double kHalfStep = 0x1p-20;
  const std::vector<double> x = {-2.31, -0.43, 0.27, 0.91, 1.7, 4.2};
  std::vector<double> below = x, above = x;
  for (size_t i = 0; i < x.size(); ++i) below[i] -= kHalfStep, above[i] += kHalfStep;

  for_each_kernel([&](const ElementwiseOp& op, Pass pass) {
    if (pass != Pass::first && pass != Pass::second) return;
    const Pass lower = pass == Pass::first ? Pass::forward : Pass::first;
    const auto slope = run(op, pass, x), low = run(op, lower, below), high = run(op, lower, above);
    for (size_t i = 0; i < x.size(); ++i) {
      const double numeric = (high[i] - low[i]) / (2 * kHalfStep);
      ASSERT_EQ(std::isnan(slope[i]), std::isnan(numeric)) << "at " << x[i];
      ASSERT_FALSE(std::fabs(slope[i] - numeric) > 1e-7 * (1 + std::fabs(numeric)))
          << "at " << x[i];
    }
  });
}

/// Whether the kernel alone, outside the loop that restores the flags, raises that for an
/// underflow.
template <class T>
bool underflows(const char* name, T x) {
  const std::vector<T> inputs(cpu::kStep, x);
  std::vector<T> out(cpu::kStep);
  const auto& passes = cpu::selected_kernels().elementwise.ops[op_index(name)].passes;
  std::feclearexcept(FE_UNDERFLOW);
  passes[int(kTypeOf<T>)][int(Pass::forward)](
      {}, {{inputs.data()}, out.data(), cpu::kStep, false, false});
  return std::fetestexcept(FE_UNDERFLOW);
}

// Each operation that underflows takes Intel's cores some 150 cycles.
TEST_P(Elementwise, TinyInputsMakeNoSubnormalIntermediate) {
  EXPECT_TRUE(underflows("square", 1e-20f));
  for (const char* name : {"sin", "cos", "asin", "acos", "atan", "tanh", "gelu", "gelu_tanh"}) {
    for (float x : {1e-10f, 1e-14f, 1e-20f}) EXPECT_FALSE(underflows(name, x)) << name << " " << x;
    for (double x : {1e-20, 1e-105, 1e-160}) EXPECT_FALSE(underflows(name, x)) << name << " " << x;
  }
}

TEST_P(Elementwise, MaskedInputsGiveZeroWithoutAnUnderflow) {
  for (const char* name : {"exp", "sigmoid"}) {
    EXPECT_FALSE(underflows(name, -1e9f)) << name;
    EXPECT_FALSE(underflows(name, -1e9)) << name;
  }
}

TEST_P(Elementwise, ReadsNothingPastTheEnd) {
  const size_t page = sysconf(_SC_PAGESIZE);
  char* pages = static_cast<char*>(
      mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(mprotect(pages + page, page, PROT_NONE), 0);
  for (DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    for (int64_t count : {1, 63, 65, 300}) {
      const int64_t stride = item_size(dtype);
      const ArrayView zeros{pages + page - count * stride, dtype, {&count, 1}, {&stride, 1}};
      Guarded<double> out(count);
      cpu::backend().elementwise({op_index("exp"), {}}, Pass::forward, {&zeros, 1}, out.view());
      EXPECT_EQ(out.values(), std::vector<double>(count, 1));
    }
  }
  munmap(pages, 2 * page);
}

TEST_P(Elementwise, FollowsStridesAndBroadcasts) {
  for (int64_t columns : {5, 300}) {
    const int64_t rows = 70;
    std::vector<float> numbers(rows * columns);
    std::iota(numbers.begin(), numbers.end(), 0);
    Guarded<float> x(numbers), dy(uniform<float>(columns, -1, 1));
    Guarded<float> out(std::vector<float>(2 * rows * columns, -1));

    // x is transposed and its rows are reversed. `out` has a gap after each element.
    const int64_t shape[] = {rows, columns};
    const int64_t x_strides[] = {-4, 4 * rows}, out_strides[] = {8 * columns, 8};
    const ArrayView inputs[] = {{x.data() + rows - 1, DType::float32, shape, x_strides}, dy.view()};
    cpu::backend().elementwise({op_index("square"), {}}, Pass::first, inputs,
                               {out.data(), DType::float32, shape, out_strides});
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t row = i / columns, column = i % columns;
      ASSERT_EQ(out.data()[2 * i], 2 * float(rows - 1 - row + column * rows) * dy.data()[column]);
      ASSERT_EQ(out.data()[2 * i + 1], -1);
    }
  }
}

TEST(ElementwiseCall, RefusesBeforeWriting) {
  const std::vector<float> sevens(4, 7);
  Guarded<float> three(3), out(sevens);
  Guarded<double> wide(4);
  const auto call = [&](const char* name, Pass pass, std::vector<ArrayView> inputs) {
    cpu::backend().elementwise({op_index(name), {}}, pass, inputs, out.view());
  };
  EXPECT_THROW(call("exp", Pass::forward, {three.view()}), std::invalid_argument);
  EXPECT_THROW(call("exp", Pass::forward, {wide.view()}), std::invalid_argument);
  EXPECT_THROW(call("exp", Pass::first, {out.view()}), std::invalid_argument);
  EXPECT_THROW(call("gelu", Pass::first_from_y, {out.view(), out.view()}), std::invalid_argument);
  EXPECT_THROW(call("nothing", Pass::forward, {out.view()}), std::invalid_argument);
  EXPECT_EQ(out.values(), sevens);
}

}  // namespace
}  // namespace nonlin::test
