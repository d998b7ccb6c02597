// The bilinear layer's tiles and kernels.
#include "plain_blas.h"
#include "support.h"

namespace nonlin::test {
namespace {

NL_ON_EVERY_ISA(Bilinear);

/// Small integers, so that every sum is exact in any order.
template <class T>
std::vector<T> integers(int64_t count, unsigned seed) {
  const std::vector<int> values = uniform<int>(count, -4, 4, seed);
  return {values.begin(), values.end()};
}

template <class T>
void check(int64_t batch, int64_t m, int64_t n, int64_t k, bool accumulates) {
  Guarded<T> x1(integers<T>(batch * m, 1)), x2(integers<T>(batch * n, 2)),
      dy(integers<T>(batch * k, 3));
  Guarded<T> weight(integers<T>(k * m * n, 4)), bias(integers<T>(k, 5)), y(batch * k);
  Guarded<T> dx1(x1.values()), dx2(x2.values()), dweight(weight.values()), dbias(bias.values());
  const BilinearLayer layer{batch, x1.view(), x2.view(), weight.view({k, m, n}), bias.view()};
  const auto into = [&](Guarded<T>& array) { return Gradient{array.view(), accumulates}; };
  cpu::backend().bilinear({layer, {}, y.view()});
  cpu::backend().bilinear_backward({layer,
                                    kTypeOf<T>,
                                    dy.view(),
                                    {},
                                    {},
                                    into(dx1),
                                    into(dx2),
                                    Gradient{dweight.view({k, m, n}), accumulates},
                                    into(dbias)});

  const auto start = [&](Guarded<T>& array) {
    return accumulates ? array.values() : std::vector<T>(array.values().size());
  };
  std::vector<T> wanted_y, wanted_dx1 = start(x1), wanted_dx2 = start(x2),
                           wanted_dweight = start(weight), wanted_dbias = start(bias);
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t output = 0; output < k; ++output) {
      const T g = dy.data()[b * k + output];
      wanted_y.push_back(bias.data()[output]);
      wanted_dbias[output] += g;
      for (int64_t at = 0; at < m * n; ++at) {
        const int64_t i = b * m + at / n, j = b * n + at % n, w = output * m * n + at;
        wanted_y.back() += x1.data()[i] * weight.data()[w] * x2.data()[j];
        wanted_dx1[i] += g * weight.data()[w] * x2.data()[j];
        wanted_dx2[j] += g * weight.data()[w] * x1.data()[i];
        wanted_dweight[w] += g * x1.data()[i] * x2.data()[j];
      }
    }
  }
  EXPECT_EQ(y.values(), wanted_y);
  EXPECT_EQ(dx1.values(), wanted_dx1);
  EXPECT_EQ(dx2.values(), wanted_dx2);
  EXPECT_EQ(dweight.values(), wanted_dweight);
  EXPECT_EQ(dbias.values(), wanted_dbias);
}

TEST_P(Bilinear, ForwardAndBackward) {
  use_plain_blas();
  constexpr int64_t kSizes[][4] = {{1, 1, 1, 1},  {4, 3, 5, 7},   {300, 67, 2, 9},  {2, 530, 3, 18},
                                   {33, 1, 1, 1}, {85, 7, 35, 4}, {120, 19, 16, 30}};
  for (const auto& [batch, m, n, k] : kSizes) {
    SCOPED_TRACE(batch);
    for (bool accumulates : {false, true}) {
      check<float>(batch, m, n, k, accumulates);
      check<double>(batch, m, n, k, accumulates);
    }
  }
}

}  // namespace
}  // namespace nonlin::test
