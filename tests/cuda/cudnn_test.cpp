// The cudnn backend, on the stand-in for cuDNN.
#include <dlfcn.h>

#include "support.h"

namespace nonlin::test {
namespace {

NL_FOR_EVERY_TYPE(Cudnn);

const Backend& cudnn() {
  static const auto backend = (cuda::load_cudnn(""), cuda::make_cudnn_backend(1, cudaStreamLegacy));
  return *backend;
}

TEST_P(Cudnn, Activations) {
  const Shape shape = {3, 5, 7};
  Values values = uniform(105, -3, 3);
  values[0] = 0, values[1] = 1.5;
  for (Placement placement : kPlacements) {
    const Array x(dtype, shape, placement, values), y(dtype, shape, placement),
        dy(dtype, {7}, placement, uniform(7, 1, 2));
    for (std::string name : {"sigmoid", "tanh", "relu", "relu6", "elu", "swish", "silu"}) {
      const ElementwiseOp op = op_named(name, 1.5);
      apply(cpu::backend(), op, Pass::forward, {x}, y);
      for (Pass pass : {Pass::forward, Pass::first, Pass::first_from_y}) {
        if (is_from_y(pass) && (name == "elu" || name == "swish" || name == "silu")) continue;
        const auto run = [&](const Backend& backend, const Array& out) {
          cpu::backend().copy({is_from_y(pass) ? y : x, out});
          apply(backend, op, pass, {out, dy}, out);
        };
        // The backward from x goes through a y that is rounded to the array's type.
        const double least = pass == Pass::first && is_half(dtype) ? 0x1p14 : 1;
        EXPECT_TRUE(like_cpu(cudnn(), dtype, shape, placement, 16, least, run))
            << name << int(pass);
      }
    }
  }
}

TEST_P(Cudnn, SoftmaxAndLrn) {
  const double lowest_k = dtype == DType::float64 ? 1e-5 : 1e-5f;
  const Shape shape = {3, 6, 4};
  for (Placement placement : kPlacements) {
    const Array x(dtype, shape, placement, uniform(72, -2, 0)),
        dy(dtype, shape, placement, uniform(72, 0, 1, 1));
    for (const OptionalView& gradient : {OptionalView(), OptionalView(dy)}) {
      for (int rank : {1, 2}) {
        EXPECT_TRUE(
            like_cpu(cudnn(), dtype, shape, placement, 16, 8, [&](auto& backend, auto& out) {
              backend.rows(softmax_call(rank == 1, false, rank, x, gradient, out));
            }));
        const double least = gradient && is_half(dtype) ? 0x1p14 : 1;
        EXPECT_TRUE(
            like_cpu(cudnn(), dtype, shape, placement, 16, least, [&](auto& backend, auto& out) {
              backend.lrn({rank, 1, 1, gradient ? 1 : rank, rank == 1 ? lowest_k : 2, 0.5, 0.75, x,
                           gradient, out});
            }));
      }
    }
  }
}

TEST(CudnnLayouts, LrnTakesMoreImagesThanOneCallDoes) {
  const Shape shape = {256, 257, 2};
  const Array x(DType::float32, shape, Placement::packed, uniform(256 * 257 * 2, -2, 0));
  for (const OptionalView& dy : {OptionalView(), OptionalView(x)}) {
    EXPECT_TRUE(like_cpu(
        cudnn(), DType::float32, shape, Placement::packed, 16, 1,
        [&](auto& backend, auto& out) { backend.lrn({2, 1, 1, 1, 2, 0.5, 0.75, x, dy, out}); }));
  }
}

TEST(CudnnLayouts, DenseArraysInAnyOrderAreNotCopied) {
  const Shape shape = {3, 6, 4};
  const Array x(DType::float32, shape, Placement::transposed, Values(72, 1));
  const Array y(DType::float32, shape, Placement::transposed);
  simulation::take_log();
  cudnn().rows(softmax_call(false, false, 1, x, {}, y));
  apply(cudnn(), op_named("tanh"), Pass::forward, {x}, y);
  EXPECT_EQ(simulation::take_log().size(), 2u);
}

TEST(CudnnRefusals, SayWhyBeforeAnythingIsQueued) {
  const Array x(DType::float32, {2, 20, 3});
  const auto refuses = [](const std::string& reason, auto call) {
    simulation::take_log();
    try {
      call();
      ADD_FAILURE() << "nothing refused " << reason;
    } catch (const BackendError& error) {
      const std::string message = error.what();
      EXPECT_NE(message.find(reason), message.npos) << message;
      EXPECT_TRUE(message.ends_with("use the \"cuda\" backend")) << message;
    }
    EXPECT_TRUE(simulation::take_log().empty());
  };
  const auto lrn = [&](int rank, int64_t before, int64_t after, double k, double beta) {
    return [=, &x] { cudnn().lrn({1, rank, before, after, k, 1, beta, x, {}, x}); };
  };
  const Shape huge = {int64_t{1} << 31}, still = {0};
  const ArrayView endless{ArrayView(x).data, DType::float32, huge, still};
  refuses("gelu", [&] { apply(cudnn(), op_named("gelu"), Pass::forward, {x}, x); });
  refuses("second", [&] { apply(cudnn(), op_named("tanh"), Pass::second, {x, x, x}, x); });
  refuses("2^31", [&] { apply(cudnn(), op_named("tanh"), Pass::forward, {endless}, endless); });
  refuses("safe", [&] { cudnn().rows(softmax_call(false, true, 1, x, {}, x)); });
  refuses("across", lrn(2, 1, 1, 1, 1));
  refuses("size", lrn(1, 8, 8, 1, 1));
  refuses("pad_before", lrn(1, 2, 1, 1, 1));
  refuses("k to be", lrn(1, 1, 1, 9e-6, 1));
  refuses("beta", lrn(1, 1, 1, 1, 0.009));
  refuses("cross-entropy", [&] { cudnn().rows(loss_call(x, x, {}, 0, 0, {}, {}, {}, {})); });
}

/// Descriptors need no GPU, so their limits can be checked against cuDNN itself.
TEST(CudnnLimits, AreThoseOfTheRealLibrary) {
  void* library = *NL_REAL_CUDNN ? dlopen(NL_REAL_CUDNN, RTLD_NOW | RTLD_LOCAL) : nullptr;
  if (!library) GTEST_SKIP() << "nvidia-cudnn-cu13 is not installed";
#define NL_REAL(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))
  cudnnTensorDescriptor_t real_tensor, tensor;
  ASSERT_EQ(NL_REAL(cudnnCreateTensorDescriptor)(&real_tensor),
            cudnnCreateTensorDescriptor(&tensor));
  for (auto type : {CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE}) {
    for (auto [n, h] : {std::pair(0, 1), {INT32_MAX, 1}, {1, INT32_MAX}, {1 << 16, 1 << 15}}) {
      EXPECT_EQ(
          NL_REAL(cudnnSetTensor4dDescriptor)(real_tensor, CUDNN_TENSOR_NCHW, type, n, 1, h, 1),
          cudnnSetTensor4dDescriptor(tensor, CUDNN_TENSOR_NCHW, type, n, 1, h, 1));
    }
  }
  cudnnLRNDescriptor_t real_lrn, lrn;
  ASSERT_EQ(NL_REAL(cudnnCreateLRNDescriptor)(&real_lrn), cudnnCreateLRNDescriptor(&lrn));
  for (unsigned size : {0, 1, 16, 17}) {
    for (double beta : {0.01, double(0.01f), 100.0}) {
      for (double k : {1e-5, double(1e-5f), 1e30}) {
        EXPECT_EQ(NL_REAL(cudnnSetLRNDescriptor)(real_lrn, size, 0, beta, k),
                  cudnnSetLRNDescriptor(lrn, size, 0, beta, k));
      }
    }
  }
  EXPECT_EQ(NL_REAL(cudnnDestroyTensorDescriptor)(real_tensor),
            cudnnDestroyTensorDescriptor(tensor));
  EXPECT_EQ(NL_REAL(cudnnDestroyLRNDescriptor)(real_lrn), cudnnDestroyLRNDescriptor(lrn));
}

}  // namespace
}  // namespace nonlin::test
