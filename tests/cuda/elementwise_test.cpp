#include "cuda/kernels/quick_divisor.h"
#include "support.h"

namespace nonlin::test {
namespace {

NL_FOR_EVERY_TYPE(GpuElementwise);

Values awkward_values(int64_t count) {
  Values values = uniform(count, -6, 6);
  const double special[] = {0,  -0.0, 1,     -1,  0.5,       3,          -3,
                            40, -90,  1e-30, 1e9, kInfinity, -kInfinity, kNan};
  std::ranges::copy(special, values.begin());
  return values;
}

TEST_P(GpuElementwise, EveryPassAgreesWithTheCpuAndBothKernelsGiveTheSameBits) {
  const Shape shape = {520};
  const Array x(dtype, shape, Placement::packed, awkward_values(520));
  const Array dy(dtype, shape, Placement::packed, uniform(520, -2, 2, 1));
  int passes = 0;
  for (int index = 0; index < kOpCount; ++index) {
    const ElementwiseOp op{index, {{0.75, 1.5, 0.25}, 0, 0}};
    for (int number = 0; number < kPassCount; ++number) {
      SCOPED_TRACE(kOpNames[index] + std::to_string(number));
      const Array wanted(dtype, shape), dense(dtype, shape),
          general(dtype, shape, Placement::scattered);
      const auto run = [&](const Backend& backend, const Array& out) {
        apply(backend, op, Pass(number), {x, dy, dy}, out);
      };
      try {
        run(cpu::backend(), wanted);
      } catch (const std::invalid_argument&) {
        EXPECT_THROW(run(gpu(), dense), std::invalid_argument);
        continue;
      }
      ++passes;
      run(gpu(), dense);
      run(gpu(), general);
      EXPECT_TRUE(agree(dense, wanted.values(), 16, Pass(number) == Pass::forward ? 0 : 0.5));
      EXPECT_TRUE(agree(general, dense.values()));
    }
  }
  EXPECT_GT(passes, 2 * kOpCount);
}

TEST_P(GpuElementwise, RaggedSizesInEveryLayoutAndInPlace) {
  const ElementwiseOp op = op_named("leaky_relu", 0.5);
  for (const Shape& shape : {Shape{}, {0, 3}, {1}, {8}, {1031}, {4104}, {16391}, {5, 7, 9}}) {
    for (Placement placement : kPlacements) {
      const Values values = uniform(size_of(shape), -4, 4);
      const Array x(dtype, shape, placement, values), dy(dtype, shape, Placement::packed, values);
      const auto run = [&](const Backend& backend, const Array& out) {
        apply(backend, op, Pass::first, {x, dy}, out);
        apply(backend, op, Pass::forward, {out}, out);
      };
      EXPECT_TRUE(like_cpu(gpu(), dtype, shape, placement, 0, 0, run));
    }
  }
}

TEST_P(GpuElementwise, BroadcastAndNarrowerOperands) {
  const Shape shape = {6, 5, 16};
  const Array x(dtype, shape, Placement::packed, uniform(480, -4, 4));
  for (const Shape& part : {Shape{}, {16}, {5, 1}, {6, 1, 16}, shape}) {
    for (int number = 0; number <= int(DType::uint64); ++number) {
      if (compute_type(DType(number)) > compute_type(dtype)) continue;
      const Array other(DType(number), part, Placement::packed, integers(size_of(part), -100, 100));
      const auto run = [&](const Backend& backend, const Array& out) {
        apply(backend, op_named("subtract"), Pass::binary, {other, x}, out);
        apply(backend, op_named("multiply"), Pass::binary, {out, other}, out);
      };
      EXPECT_TRUE(like_cpu(gpu(), dtype, shape, Placement::packed, 0, 0, run));
    }
  }
}

TEST_P(GpuElementwise, TheHalvesOfAMatrix) {
  const Shape shape = {75, 24};
  const Array both(dtype, {75, 48}, Placement::packed, uniform(3600, -4, 4));
  ArrayView left = both;
  left.shape = shape;
  ArrayView right = left;
  right.data = static_cast<char*>(left.data) + 24 * item_size(dtype);
  EXPECT_TRUE(like_cpu(gpu(), dtype, shape, Placement::packed, 0, 0, [&](auto& backend, auto& out) {
    apply(backend, op_named("subtract"), Pass::binary, {left, right}, out);
  }));
}

TEST(QuickDivisor, IsExactUpToItsLimit) {
  constexpr uint32_t kLargest = cuda::QuickDivisor::kLargest;
  for (uint32_t divisor : {1u, 2u, 3u, 7u, 641u, 65535u, (1u << 30) + 1, kLargest}) {
    const uint32_t last_multiple = kLargest / divisor * divisor;
    for (uint32_t dividend :
         {0u, divisor - 1, divisor, last_multiple - 1, last_multiple, kLargest}) {
      EXPECT_EQ(cuda::QuickDivisor(divisor).quotient(dividend), dividend / divisor);
    }
  }
}

TEST_P(GpuElementwise, MoreAxesThanAKernelTakes) {
  Shape shape(kMaxRank, 1);
  for (int axis = 0; axis < kMaxRank; axis += 7) shape[axis] = 2;
  const Array x(dtype, shape, Placement::transposed, uniform(size_of(shape), -4, 4));
  EXPECT_TRUE(like_cpu(
      gpu(), dtype, shape, Placement::scattered, 0, 0,
      [&](auto& backend, auto& out) { apply(backend, op_named("abs"), Pass::forward, {x}, out); }));
}

TEST_P(GpuElementwise, AClampIsFlatAtItsOwnResults) {
  for (const char* name : {"relu6", "soft_relu"}) {
    const ElementwiseOp op = op_named(name, double(2.3f));
    const Array x(dtype, {3}, Placement::packed, {-9, 1, 9}),
        one(dtype, {}, Placement::packed, {1});
    const Array y(dtype, {3}), dx(DType::float64, {3});
    apply(gpu(), op, Pass::forward, {x}, y);
    apply(gpu(), op, Pass::first_from_y, {y, one}, dx);
    EXPECT_EQ(dx.values()[0], 0);
    EXPECT_GT(dx.values()[1], 0.5);
    EXPECT_EQ(dx.values()[2], 0);
  }
}

TEST_P(GpuElementwise, AConstantReadsNothing) {
  for (int64_t size : {7, 64}) {
    const Array out(dtype, {size});
    ArrayView nowhere = out;
    nowhere.data = reinterpret_cast<void*>(16);
    apply(gpu(), op_named("constant", 2), Pass::forward, {nowhere}, out);
    EXPECT_TRUE(agree(out, Values(size, 2)));
  }
}

TEST_P(GpuElementwise, AChainHasTheBitsOfItsLinksInOneLaunch) {
  const Shape shape = {37, 29};
  const Array x(dtype, shape, Placement::transposed, awkward_values(size_of(shape)));
  const Array bias(DType::float16, {29}, Placement::packed, uniform(29, -1, 1));
  const Array fused(dtype, shape), midway(dtype, shape, Placement::scattered), apart(dtype, shape);
  const Link links[] = {{{op_named("add"), Pass::binary}, {x, bias}},
                        {{op_named("gelu"), Pass::forward}, {}, midway},
                        {{op_named("soft_relu", 2), Pass::forward}, {}},
                        {{op_named("soft_relu", 2), Pass::first_from_y}, {std::nullopt, x}},
                        {{op_named("tanh"), Pass::second}, {x, std::nullopt, std::nullopt}},
                        {{op_named("divide"), Pass::binary}, {bias, std::nullopt}, fused}};
  simulation::take_log();
  gpu().elementwise(links);
  EXPECT_EQ(simulation::take_log().size(), 1u);
  for (const auto& [kernel, operands, out, second_out] : links) {
    std::vector<ArrayView> inputs;
    for (const OptionalView& operand : operands) inputs.push_back(operand.value_or(apart));
    apply(gpu(), kernel.op, kernel.pass, inputs, apart);
    if (out) {
      EXPECT_TRUE(agree(&out == &links[1].out ? midway : fused, apart.values()));
    }
  }
}

TEST_P(GpuElementwise, CopiesFromEveryTypeAndLayout) {
  const Shape shape = {3, 17, 11};
  for (int number = 0; number <= int(DType::uint64); ++number) {
    for (Placement placement : kPlacements) {
      const Array from(DType(number), {17, 11}, placement, uniform(187, -3000, 3000));
      const auto run = [&](const Backend& backend, const Array& to) { backend.copy({from, to}); };
      EXPECT_TRUE(like_cpu(gpu(), dtype, shape, Placement::transposed, 0, 0, run));
      EXPECT_TRUE(like_cpu(gpu(), DType(number), {17, 11}, Placement::packed, 0, 0, run));
    }
  }
}

TEST(GpuCopy, RoundsOnce) {
  // Each is just past a tie, by less than float32 or float64 can hold.
  const Array to(DType::bfloat16, {});
  gpu().copy({Array(DType::float64, {}, Placement::packed, {1 + 0x1p-8 + 0x1p-40}), to});
  EXPECT_TRUE(agree(to, {1 + 0x1p-7}));
  for (int64_t sign : {1, -1}) {
    int64_t integer = sign * ((int64_t{257} << 52) + 1);
    gpu().copy({{&integer, DType::int64, {}, {}}, to});
    EXPECT_TRUE(agree(to, {sign * 258 * 0x1p52}));
  }
}

TEST(GpuRefusals, MisalignedAndMismatchedArraysLeaveTheOutputAlone) {
  const Array x(DType::float32, {9}), out(DType::float32, {8}, Placement::packed, Values(8, 5));
  ArrayView odd = out;
  odd.data = static_cast<char*>(ArrayView(x).data) + 1;
  const auto run = [&](ArrayView input) {
    apply(gpu(), op_named("exp"), Pass::forward, {input}, out);
  };
  EXPECT_THROW(run(odd), BackendError);
  EXPECT_THROW(run(x), std::invalid_argument);
  EXPECT_THROW(run(Array(DType::float64, {8})), std::invalid_argument);
  EXPECT_TRUE(agree(out, Values(8, 5)));
}

}  // namespace
}  // namespace nonlin::test
