// Attention in both directions, against plain loops in double.
#include "support.h"

namespace nonlin::test {
namespace {

NL_ON_EVERY_ISA(Attention);

/// Heads of matrices, with no spare element in which a stray read could hide from the sanitizer.
template <class T>
struct Heads {
  Heads(int64_t heads, int64_t rows, int64_t columns, double low = 0, double high = 0, int seed = 0)
      : shape{heads, rows, columns},
        strides{rows * columns * kSize, columns * kSize, kSize},
        values(uniform<T>(heads * rows * columns, low, high, seed)) {}

  T& operator()(int64_t head, int64_t row, int64_t column) {
    return values[(head % shape[0] * shape[1] + row) * shape[2] + column];
  }
  ArrayView view(DType dtype) { return {values.data(), dtype, shape, strides}; }

  static constexpr int64_t kSize = sizeof(T);
  int64_t shape[3], strides[3];
  std::vector<T> values;
};

enum Option { kCausal = 1, kWhere = 2, kBias = 4, kCap = 8, kKeep = 16, kBits = 32 };

/// Two heads of queries share one of keys.
template <class T>
void check(int64_t queries, int64_t keys, int64_t features, int64_t width, int options) {
  constexpr DType kType = kTypeOf<T>;
  const double scale = 0.3, cap = options & kCap ? 2 : 0, gain = options & kKeep ? 1.25 : 1;
  const int64_t diagonal = options & kCausal ? keys - queries : keys;
  Heads<T> q(2, queries, features, -1, 1, 1), k(1, keys, features, -1, 1, 2),
      v(1, keys, width, -1, 1, 3), dy(2, queries, width, -1, 1, 4),
      bias(1, queries, keys, -1, 1, 5);
  Heads<uint8_t> where(2, queries, keys, 0.7, 2, 6), keep(2, queries, keys, 0.7, 2, 7),
      bits(2, queries, (keys + 7) / 8);
  for (int64_t i = 0; i < queries; ++i) {
    bias(0, i, i % keys) = -std::numeric_limits<T>::infinity();
    // Padding on the left, which may hold anything.
    for (int64_t j = 0; j < keys * 2 / 3; ++j) where(0, i, j) = where(1, i, j) = 0;
  }
  if (options & kWhere) {
    for (Heads<T>* each : {&k, &v})
      std::fill_n(each->values.begin(), keys * 2 / 3 * each->shape[2], NAN);
  }
  cpu::backend().pack_bits({keep.view(DType::uint8), bits.view(DType::uint8)});

  const auto given = [&](Option option, ArrayView view) {
    return options & option ? OptionalView(view) : OptionalView();
  };
  const bool is_packed = options & kBits;
  const AttentionLayer layer{
      kType,
      q.view(kType),
      k.view(kType),
      v.view(kType),
      given(kWhere, where.view(DType::uint8)),
      given(kBias, bias.view(kType)),
      given(kKeep, is_packed ? bits.view(DType::uint8) : keep.view(DType::uint8)),
      is_packed,
      diagonal,
      scale,
      cap,
      gain};
  Heads<T> y = dy, dq = q, dk = k, dv = v, dbias(1, queries, keys);
  cpu::backend().attention({layer, y.view(kType)});
  cpu::backend().attention_backward({layer, dy.view(kType), dq.view(kType), dk.view(kType),
                                     dv.view(kType), given(kBias, dbias.view(kType))});

  Heads<double> right_y(2, queries, width), right_dq(2, queries, features),
      right_dk(1, keys, features), right_dv(1, keys, width), right_dbias(1, queries, keys);
  for (int64_t h = 0; h < 2; ++h) {
    for (int64_t i = 0; i < queries; ++i) {
      struct Term {
        int64_t j;
        double weight, slope, kept, dweight;
      };
      std::vector<Term> terms;
      double total = 0, weighted = 0;
      for (int64_t j = 0; j < keys && j <= i + diagonal; ++j) {
        if (options & kWhere && !where(h, i, j)) continue;
        const double kept = options & kKeep ? gain * keep(h, i, j) : 1;
        double z = 0, slope = scale, dweight = 0;
        for (int64_t e = 0; e < features; ++e) z += scale * q(h, i, e) * k(0, j, e);
        for (int64_t e = 0; e < width; ++e) dweight += kept * dy(h, i, e) * v(0, j, e);
        if (cap != 0) z = cap * std::tanh(z / cap), slope *= 1 - z * z / (cap * cap);
        const double weight = std::exp(options & kBias ? z + bias(0, i, j) : z);
        if (weight > 0) terms.push_back({j, weight, slope, kept, dweight});
        total += weight, weighted += weight * dweight;
      }
      for (const auto& [j, weight, slope, kept, dweight] : terms) {
        const double p = weight / total, dz = p * (dweight - weighted / total);
        if (options & kBias) right_dbias(0, i, j) += dz;
        for (int64_t e = 0; e < width; ++e) {
          right_y(h, i, e) += p * kept * v(0, j, e);
          right_dv(0, j, e) += p * kept * dy(h, i, e);
        }
        for (int64_t e = 0; e < features; ++e) {
          right_dq(h, i, e) += dz * slope * k(0, j, e);
          right_dk(0, j, e) += dz * slope * q(h, i, e);
        }
      }
    }
  }
  const auto expect_near = [](const Heads<T>& got, const Heads<double>& right, const char* name) {
    const double size = std::max(std::ranges::max(right.values), 1.0);
    for (size_t i = 0; i < got.values.size(); ++i)
      ASSERT_TRUE(near(got.values[i], right.values[i], size)) << name << " at " << i;
  };
  expect_near(y, right_y, "y");
  expect_near(dq, right_dq, "dq");
  expect_near(dk, right_dk, "dk");
  expect_near(dv, right_dv, "dv");
  expect_near(dbias, right_dbias, "dbias");
}

TEST_P(Attention, ForwardAndBackward) {
  constexpr int64_t kSizes[][4] = {{1, 1, 1, 1},    {1, 1061, 7, 9}, {4, 37, 17, 3},
                                   {5, 531, 3, 18}, {71, 13, 5, 2},  {23, 67, 33, 35}};
  for (const auto& [queries, keys, features, width] : kSizes) {
    for (int options : {0, int(kCausal), kWhere | kKeep, kBias | kCap, 2 * kBits - 1}) {
      SCOPED_TRACE(testing::Message() << queries << " by " << keys << " with options " << options);
      check<float>(queries, keys, features, width, options);
      check<double>(queries, keys, features, width, options);
    }
  }
}

}  // namespace
}  // namespace nonlin::test
