// Softmax, cross-entropy and sums, in every tier.
#include "support.h"

namespace nonlin::test {
namespace {

NL_FOR_EVERY_TYPE(GpuRows);

struct Case {
  Shape shape;
  Placement placement;
  int row_rank = 1;
};

const Case kCases[] = {
    // Part of a warp, a warp and a block hold the row, in packs and then element by element.
    {{70, 8}, Placement::packed},
    {{19, 128}, Placement::packed},
    {{5, 1024}, Placement::packed},
    {{2, 3080}, Placement::packed},
    {{1, 32768}, Placement::packed},
    {{131, 1}, Placement::packed},
    {{45, 19}, Placement::packed},
    {{2, 3, 77}, Placement::scattered},
    {{2, 2051}, Placement::scattered},
    // A team reads it again: at every offset from a pack, when it is long, and in several pieces.
    {{9, 131}, Placement::packed},
    {{3, 1024}, Placement::shifted},
    {{2, 2051}, Placement::packed},
    {{1, 32776}, Placement::packed},
    {{2, 33001}, Placement::packed},
    {{1, 524301}, Placement::shifted},
    // The same with the rows side by side, and with too few of them for that.
    {{37, 3}, Placement::transposed},
    {{33, 250}, Placement::transposed},
    {{9, 1030}, Placement::transposed},
    {{8, 8200}, Placement::transposed},
    {{3, 500}, Placement::transposed},
    // Empty arrays, rows of several axes, and more axes than a kernel takes.
    {{0, 5}, Placement::packed},
    {{4, 0}, Placement::packed},
    {{3, 5, 41}, Placement::scattered, 2},
    {{2, 2, 2, 2, 2, 2, 2, 3}, Placement::scattered},
};

Shape rows_of(const Case& each) { return {each.shape.begin(), each.shape.end() - each.row_rank}; }

TEST_P(GpuRows, SoftmaxForwardAndBackward) {
  for (const auto& [shape, placement, row_rank] : kCases) {
    const Array x(dtype, shape, placement, uniform(size_of(shape), -4, 4));
    const Array dy(dtype, shape, placement, uniform(size_of(shape), -1, 1, 1)),
        y(dtype, shape, placement);
    for (bool log : {false, true}) {
      const auto forward = [&](const Backend& backend, const Array& out) {
        backend.rows(softmax_call(log, false, row_rank, x, {}, out));
      };
      const auto backward = [&](const Backend& backend, const Array& out) {
        backend.rows(softmax_call(log, false, row_rank, y, dy, out));
      };
      forward(cpu::backend(), y);
      EXPECT_TRUE(like_cpu(gpu(), dtype, shape, placement, 8, 0, forward)) << log;
      // The terms that cancel are as large as dy, or as a probability.
      const double terms = log ? 2 : 2.0 / shape.back();
      EXPECT_TRUE(like_cpu(gpu(), dtype, shape, placement, 8, terms, backward)) << log;
    }
  }
}

TEST_P(GpuRows, SoftmaxOfSpecialRowsInPlace) {
  for (int64_t length : {2, 200, 1100}) {
    Values values(7 * length, -kInfinity);
    const double ends[][2] = {{kNan, 1}, {kInfinity, 1}, {0, -kInfinity},
                              {20, 0},   {3, 3},         {0, -95}};
    for (int row = 0; row < 6; ++row) {
      values[row * length] = ends[row][0], values[(row + 1) * length - 1] = ends[row][1];
    }
    const Shape shape = {7, length};
    const Array x(dtype, shape, Placement::packed, values),
        dy(dtype, shape, Placement::packed, uniform(7 * length, 1, 2));
    for (int flags = 0; flags < 8; ++flags) {
      const bool log = flags & 1, safe = flags & 2, is_backward = flags & 4;
      const auto run = [&](const Backend& backend, const Array& out) {
        backend.copy({x, out});
        (is_backward ? cpu::backend() : backend).rows(softmax_call(log, safe, 1, out, {}, out));
        if (is_backward) backend.rows(softmax_call(log, safe, 1, out, dy, out));
      };
      EXPECT_TRUE(like_cpu(gpu(), dtype, shape, Placement::packed, 8, is_backward, run)) << flags;
    }
  }
}

TEST_P(GpuRows, SoftmaxOfMixedTypesAndABroadcastGradient) {
  const Shape shape = {5, 300}, still = {0, 0};
  const Array y(DType::float16, shape, Placement::packed, uniform(1500, 0, 0.01));
  const Array one(DType::bfloat16, {}, Placement::packed, {1.5});
  const ArrayView dy{ArrayView(one).data, DType::bfloat16, shape, still};
  EXPECT_TRUE(like_cpu(
      gpu(), dtype, shape, Placement::transposed, 16, 0.01,
      [&](auto& backend, auto& out) { backend.rows(softmax_call(false, false, 1, y, dy, out)); }));
}

TEST_P(GpuRows, ARowsBitsDoNotDependOnTheOthers) {
  for (int64_t length : {24, 333, 2048, 9001}) {
    const Values values = uniform(8 * length, -4, 4);
    const Array all(dtype, {8, length}, Placement::packed, values);
    gpu().rows(softmax_call(false, false, 1, all, {}, all));
    const Values together = all.values();
    // In an odd length, each row starts at another offset from a pack.
    for (int64_t first = 0; first < 8 * length; first += length) {
      const auto row_of = [&](const Values& array) {
        return Values(&array[first], &array[first] + length);
      };
      const Array alone(dtype, {length}, Placement::packed, row_of(values));
      gpu().rows(softmax_call(false, false, 1, alone, {}, alone));
      EXPECT_TRUE(agree(alone, row_of(together)));
    }
  }
}

TEST_P(GpuRows, ThePiecesOfARowHaveMaximaOfTheirOwn) {
  const Shape shape = {3, 70000}, rows = {3};
  Values values = uniform(size_of(shape), -4, 4);
  std::fill_n(values.begin(), 69000, -kInfinity);
  values[70001] = 60, values[140001] = values[209000] = kInfinity;
  const Array x(dtype, shape, Placement::packed, values);
  EXPECT_TRUE(like_cpu(gpu(), dtype, rows, Placement::packed, 8, 0, [&](auto& backend, auto& out) {
    backend.rows(
        {.op = row_op_index("logsumexp"), .params = {}, .row_rank = 1, .x = x, .values = out});
  }));
}

/// `row` for each row of the shape.
class Broadcast {
 public:
  Broadcast(const Array& row, const Shape& shape)
      : view_(row), shape_(shape), strides_(shape.size()) {
    strides_.back() = view_.strides[0];
  }
  operator OptionalView() const { return ArrayView{view_.data, view_.dtype, shape_, strides_}; }

 private:
  ArrayView view_;
  Shape shape_, strides_;
};

TEST_P(GpuRows, MaskedSoftmax) {
  for (const auto& [shape, placement, row_rank] : kCases) {
    if (size_of(shape) > 70000) continue;
    const Array x(dtype, shape, placement, uniform(size_of(shape), -4, 4));
    const Array kept(DType::uint8, shape, placement, integers(size_of(shape), 0, 3));
    EXPECT_TRUE(like_cpu(gpu(), dtype, shape, placement, 16, 0, [&](auto& backend, auto& out) {
      backend.rows({.op = row_op_index("scaled_softmax"),
                    .params = {{0, 0.375}, 0, 0},
                    .row_rank = row_rank,
                    .x = x,
                    .out = out,
                    .aux = {kept}});
    }));
  }
}

TEST_P(GpuRows, LayerNormWithTheSumsOfItsGradients) {
  for (const Case& each : kCases) {
    const auto& [shape, placement, row_rank] = each;
    const int64_t length = shape.back(), count = size_of(rows_of(each));
    if (row_rank != 1 || length < 4 || size_of(shape) > 70000) continue;
    // So large a mean makes the kernel take its sums again.
    const Array x(dtype, shape, placement, uniform(size_of(shape), 6, 14));
    const Array dy(dtype, shape, placement, uniform(size_of(shape), -1, 1, 1));
    const Array weight(count % 2 ? dtype : compute_type(dtype), {length}, Placement::packed,
                       uniform(length, 0.5, 1));
    const Broadcast weights(weight, shape);
    const Params params{{0x1p-20, double(length), 1}, 0, 0};
    EXPECT_TRUE(like_cpu(gpu(), dtype, shape, placement, 16, 1, [&](auto& backend, auto& out) {
      backend.rows({.op = row_op_index("norm"),
                    .params = params,
                    .row_rank = 1,
                    .x = x,
                    .out = out,
                    .aux = {weights, weights}});
    }));
    const Array got[] = {{dtype, shape, placement}, {dtype, {length}}, {dtype, {length}}};
    const Array wanted[] = {{dtype, shape}, {dtype, {length}}, {dtype, {length}}};
    for (const Array* outs : {got, wanted}) {
      (outs == got ? gpu() : cpu::backend())
          .rows({.op = row_op_index("norm_backward"),
                 .params = params,
                 .row_rank = 1,
                 .x = x,
                 .other = dy,
                 .out = outs[0],
                 .aux = {weights},
                 .batch_sums = {outs[1], outs[2]}});
    }
    for (int i = 0; i < 3; ++i) {
      EXPECT_TRUE(agree(got[i], wanted[i].values(), 16, i ? std::sqrt(count) : 1))
          << i << " of " << length;
    }
  }
}

TEST_P(GpuRows, Sums) {
  for (const Case& each : kCases) {
    const Array x(dtype, each.shape, each.placement, uniform(size_of(each.shape), 0, 0.4));
    EXPECT_TRUE(like_cpu(
        gpu(), dtype, rows_of(each), Placement::packed, 4, 0,
        [&](auto& backend, auto& out) { backend.rows(sum_call(each.row_rank, 3, x, out)); }));
  }
}

struct LossOptions {
  bool has_labels, has_weights;
  double smoothing;
  Reduction reduction;
};

void check_loss(DType dtype, const Case& each, LossOptions options, const Values& logit_values) {
  const Shape rows = rows_of(each), losses = options.reduction == Reduction::none ? rows : Shape{};
  const int classes = int(each.shape.back());
  const Array logits(dtype, each.shape, each.placement, logit_values);
  const Array weight(DType::float64, {classes}, Placement::scattered, uniform(classes, 0.5, 1));
  const Array dloss(DType::float32, losses, Placement::packed, uniform(size_of(losses), 0.5, 1));
  const Array target =
      options.has_labels
          ? Array(DType::int32, rows, each.placement, integers(size_of(rows), -1, classes - 1, 5))
          : Array(size_of(rows) % 2 ? dtype : DType::float32, each.shape, each.placement,
                  uniform(size_of(each.shape), 0, 2.0 / std::max(classes, 1), 2));
  const auto run = [&](const Backend& backend, const Array& loss, const Array& dlogits) {
    backend.rows(loss_call(logits, target, options.has_weights ? weight : OptionalView(), -1,
                           options.smoothing, options.reduction, loss, dloss, dlogits));
  };
  const Array loss(dtype, losses), dlogits(dtype, each.shape, each.placement);
  const Array wanted_loss(dtype, losses), wanted_dlogits(dtype, each.shape);
  run(gpu(), loss, dlogits);
  run(cpu::backend(), wanted_loss, wanted_dlogits);
  const bool is_plain = options.has_labels && options.smoothing == 0;
  SCOPED_TRACE(testing::PrintToString(each.shape) + (options.has_labels ? " labels" : ""));
  EXPECT_TRUE(agree(loss, wanted_loss.values(), 8));
  EXPECT_TRUE(agree(dlogits, wanted_dlogits.values(), 12, is_plain ? 0 : 2.0 / classes));
}

TEST_P(GpuRows, CrossEntropy) {
  int turn = 0;
  for (const Case& each : kCases) {
    if (each.row_rank != 1) continue;
    const Values logits = uniform(size_of(each.shape), -4, 4);
    const auto reduction = [&] { return Reduction(++turn % 3); };
    check_loss(dtype, each, {true, turn % 2 == 0, 0, reduction()}, logits);
    check_loss(dtype, each, {turn % 4 == 1, turn % 5 < 3, 0.25, reduction()}, logits);
  }
}

TEST_P(GpuRows, CrossEntropyOfSpecialRows) {
  const Values logits = {20, 0,         -kInfinity, 0,          1e4, 1e4, kNan, 0,
                         0,  kInfinity, -kInfinity, -kInfinity, 0,   20,  20,   0};
  for (bool has_labels : {true, false}) {
    for (double smoothing : {0.0, 1.0}) {
      check_loss(dtype, {{8, 2}, Placement::packed}, {has_labels, true, smoothing, Reduction::none},
                 logits);
    }
  }
}

TEST_P(GpuRows, ABadLabelMakesItsRowNanAndIsNoIndex) {
  const Array logits(dtype, {4, 2}, Placement::packed, Values(8, 0)),
      one(dtype, {}, Placement::packed, {1});
  const Array weight(dtype, {2}, Placement::packed, {1, 1}), loss(dtype, {}),
      dlogits(dtype, {4, 2});
  // The third would be the ignored -100 if it were signed.
  const Array labels(DType::uint64, {4}, Placement::packed, {2, 1e15, -100, 1});
  gpu().rows(loss_call(logits, labels, weight, -100, 0, Reduction::mean, loss, one, dlogits));
  EXPECT_TRUE(agree(loss, {kNan}));
  EXPECT_TRUE(agree(dlogits, {kNan, kNan, kNan, kNan, kNan, kNan, 0.5, -0.5}));
}

TEST(GpuCrossEntropy, TheLossAloneAllocatesLittle) {
  const Shape shape = {4, 5, 1000};
  const Array logits(DType::float16, shape, Placement::scattered, Values(20000, 1));
  const Array one_hot(DType::uint8, shape, Placement::packed, Values(20000, 0)),
      loss(DType::float16, {});
  simulation::take_peak_bytes();
  gpu().rows(loss_call(logits, one_hot, {}, -100, 0, Reduction::mean, loss, {}, {}));
  EXPECT_LT(simulation::take_peak_bytes(), 200u);
  EXPECT_TRUE(agree(loss, {0}));
}

}  // namespace
}  // namespace nonlin::test
