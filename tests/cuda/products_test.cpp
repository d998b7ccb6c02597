// The bilinear layer and matmul. Small integers make every sum exact, in any order.
#include "cpu/runtime/blas.h"
#include "support.h"

namespace nonlin::test {
namespace {

NL_FOR_EVERY_TYPE(GpuProducts);

template <class T>
void row_major_gemm(int, int on_a, int on_b, int m, int n, int k, T, const T* a, int lda,
                    const T* b, int ldb, T beta, T* c, int ldc) {
  const auto at = [](const T* matrix, int flag, int64_t stride, int row, int column) {
    constexpr int kTransposed = 112;
    return flag == kTransposed ? matrix[column * stride + row] : matrix[row * stride + column];
  };
  for (int64_t cell = 0; cell < int64_t{m} * n; ++cell) {
    const int row = int(cell / n), column = int(cell % n);
    T& sum = c[row * int64_t{ldc} + column];
    if (beta == 0) sum = 0;
    for (int i = 0; i < k; ++i) sum += at(a, on_a, lda, row, i) * at(b, on_b, ldb, i, column);
  }
}

const bool kHasBlas = (cpu::use_blas(row_major_gemm<float>, row_major_gemm<double>), true);

Array small_integers(DType dtype, const Shape& shape, Placement placement, unsigned seed) {
  return Array(dtype, shape, placement, integers(size_of(shape), -2, 2, seed));
}

struct Case {
  int64_t batch, m, n, k;
  Placement placement = Placement::packed;
  bool accumulates = false;
  std::optional<Pass> derivative = {};
};

/// y, dx1, dx2, dweight and dbias.
std::vector<Array> run_layer(const Backend& backend, DType dtype, const Case& each) {
  const auto [batch, m, n, k, placement, accumulates, derivative] = each;
  const Shape shapes[] = {{batch, k}, {batch, m}, {batch, n}, {k, m, n}, {k}};
  std::vector<Array> in, out;
  for (const Shape& shape : shapes) {
    in.push_back(small_integers(dtype, shape, placement, in.size()));
    out.push_back(small_integers(dtype, shape, placement, 9));
  }
  const auto kernel = [&](Pass pass) {
    return each.derivative ? std::optional(Kernel{op_named("relu6", 3), pass}) : std::nullopt;
  };
  const auto gradient = [&](int i) { return Gradient{out[i], each.accumulates}; };
  const BilinearLayer layer{batch, in[1], in[2], in[3], in[4]};
  backend.bilinear({layer, kernel(Pass::forward), out[0]});
  backend.bilinear_backward({layer, compute_type(dtype), in[0],
                             kernel(derivative.value_or(Pass::first)), out[0], gradient(1),
                             gradient(2), gradient(3), gradient(4)});
  return out;
}

void check(DType dtype, const Case& each) {
  const auto got = run_layer(gpu(), dtype, each), wanted = run_layer(cpu::backend(), dtype, each);
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(agree(got[i], wanted[i].values())) << ", in result " << i << " of " << each.batch;
  }
}

TEST_P(GpuProducts, Bilinear) {
  const Case cases[] = {{1, 1, 1, 1},
                        {4, 3, 5, 7, Placement::scattered, true, Pass::first},
                        {33, 130, 2, 9, Placement::transposed, false, Pass::first_from_y},
                        {20, 9, 17, 3, Placement::packed, true, Pass::forward},
                        {0, 3, 4, 2},
                        {5, 0, 4, 2},
                        {6, 3, 0, 2},
                        {7, 3, 4, 0}};
  for (const Case& each : cases) check(dtype, each);
}

TEST(GpuBilinear, SeveralChunksOfTheBatch) {
  simulation::take_peak_bytes();
  check(DType::float64, {180000, 1, 1, 2, Placement::transposed, true, Pass::first});
  EXPECT_LT(simulation::take_peak_bytes(), 24u << 20);
}

TEST(GpuBilinear, SeveralTilesAndSlabsOfTheWeight) {
  check(DType::bfloat16, {2, 1000, 790, 2, Placement::packed, true, Pass::first});
}

TEST_P(GpuProducts, Matmul) {
  for (const auto& [m, k, n] : {std::array<int64_t, 3>{5, 7, 3}, {1, 9, 1}, {4, 1, 6}, {3, 0, 2}}) {
    for (Placement left : kPlacements) {
      for (Placement right : kPlacements) {
        const Array a = small_integers(dtype, {m, k}, left, 1);
        const Array b = small_integers(left == right ? DType::float16 : dtype, {k, n}, right, 2);
        const auto run = [&](auto& backend, auto& out) { backend.matmul({a, b, out}); };
        EXPECT_TRUE(like_cpu(gpu(), dtype, {m, n}, Placement::packed, 0, 0, run));
      }
    }
  }
}

}  // namespace
}  // namespace nonlin::test
