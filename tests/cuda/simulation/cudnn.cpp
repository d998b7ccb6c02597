// A stand-in for cuDNN: its documented rules for the arguments, and its formulas in double.
#include <cudnn.h>

#include <algorithm>
#include <cmath>

#include "cuda/kernels/elements.h"
#include "simulation.h"

struct cudnnContext {
  int device;
  cudaStream_t stream = nullptr;
};

struct cudnnTensorStruct {
  nonlin::DType dtype;
  int64_t outer, channels, inner;

  bool operator==(const cudnnTensorStruct&) const = default;
};

struct cudnnActivationStruct {
  cudnnActivationMode_t mode;
  double coefficient, swish_beta = 1;
};

struct cudnnLRNStruct {
  int size;
  double alpha, beta, k;

  int behind() const { return (size - 1) / 2; }
  int ahead() const { return size - 1 - behind(); }
};

namespace {

using namespace nonlin;
using namespace nonlin::cuda;

/// One position's numbers in all channels.
using Row = std::vector<double>;
using Rows = std::vector<Row>;

struct Operand {
  cudnnTensorDescriptor_t tensor;
  const void* data;
};

cudnnStatus_t status(bool is_valid) {
  return is_valid ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

/// Queues formula(the inputs' rows). The output may be only the input numbered `in_place`.
cudnnStatus_t run(cudnnHandle_t handle, const void* alpha, std::vector<Operand> inputs,
                  const void* beta, cudnnTensorDescriptor_t out_tensor, void* out, int in_place,
                  std::function<Row(const Rows&)> formula) {
  const cudnnTensorStruct tensor = *out_tensor;
  int device;
  cudaGetDevice(&device);
  bool is_valid = device == handle->device && out;
  for (int i = 0; i < int(inputs.size()); ++i) {
    is_valid &= *inputs[i].tensor == tensor && inputs[i].data;
    is_valid &= inputs[i].data != out || i == in_place;
  }
  if (!is_valid) return status(false);

  const double scale = load_as<double>(alpha, compute_type(tensor.dtype));
  const double kept = load_as<double>(beta, compute_type(tensor.dtype));
  simulation::enqueue(handle->stream, [=] {
    const auto [dtype, outer, channels, inner] = tensor;
    for (int64_t position = 0; position < outer * inner; ++position) {
      const auto at = [&](const void* data, int64_t channel) {
        const int64_t index = (position / inner * channels + channel) * inner + position % inner;
        return static_cast<char*>(const_cast<void*>(data)) + index * item_size(dtype);
      };
      Rows rows(inputs.size(), Row(channels));
      for (size_t i = 0; i < rows.size(); ++i) {
        for (int64_t c = 0; c < channels; ++c) {
          rows[i][c] = load_as<double>(at(inputs[i].data, c), dtype);
        }
      }
      const Row result = formula(rows);
      for (int64_t c = 0; c < channels; ++c) {
        const double before = kept == 0 ? 0 : kept * load_as<double>(at(out, c), dtype);
        store_as(at(out, c), dtype, scale * result[c] + before);
      }
    }
  });
  return status(true);
}

Row each(const Row& like, auto value) {
  Row row(like.size());
  for (int c = 0; c < int(row.size()); ++c) row[c] = value(c);
  return row;
}

double total(const Row& like, int first, int last, auto term) {
  double sum = 0;
  for (int c = std::max(first, 0); c <= last && c < int(like.size()); ++c) sum += term(c);
  return sum;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double value(const cudnnActivationStruct& f, double x) {
  switch (f.mode) {
    case CUDNN_ACTIVATION_SIGMOID:
      return sigmoid(x);
    case CUDNN_ACTIVATION_RELU:
      return std::max(x, 0.0);
    case CUDNN_ACTIVATION_TANH:
      return std::tanh(x);
    case CUDNN_ACTIVATION_CLIPPED_RELU:
      return std::min(std::max(x, 0.0), f.coefficient);
    case CUDNN_ACTIVATION_ELU:
      return x > 0 ? x : f.coefficient * std::expm1(x);
    default:
      return x * sigmoid(f.swish_beta * x);
  }
}

double gradient(const cudnnActivationStruct& f, double y, double dy, double x) {
  const double gate = sigmoid(f.swish_beta * x);
  switch (f.mode) {
    case CUDNN_ACTIVATION_SIGMOID:
      return dy * y * (1 - y);
    case CUDNN_ACTIVATION_RELU:
      return x > 0 ? dy : 0;
    case CUDNN_ACTIVATION_TANH:
      return dy * (1 - y * y);
    case CUDNN_ACTIVATION_CLIPPED_RELU:
      // The side of the ceiling is not documented. This is the one that would harm us.
      return x > 0 && x <= f.coefficient ? dy : 0;
    case CUDNN_ACTIVATION_ELU:
      return x > 0 ? dy : dy * (y + f.coefficient);
    default:
      return dy * gate * (1 + f.swish_beta * x * (1 - gate));
  }
}

Row bases(const cudnnLRNStruct& lrn, const Row& x) {
  return each(x, [&](int c) {
    const auto square = [&](int i) { return x[i] * x[i]; };
    return lrn.k + lrn.alpha / lrn.size * total(x, c - lrn.behind(), c + lrn.ahead(), square);
  });
}

/// The library has no such kernel for bfloat16. Its limit on N is not documented, so this is a
/// grid's.
bool has_lrn_for(const cudnnTensorStruct& tensor) {
  return tensor.dtype != DType::bfloat16 && tensor.outer <= 65535;
}

template <class Struct>
cudnnStatus_t create(Struct** made) {
  return *made = new Struct{}, status(true);
}
cudnnStatus_t destroy(auto* made) { return delete made, status(true); }

}  // namespace

const char* cudnnGetErrorString(cudnnStatus_t error) {
  return error == CUDNN_STATUS_BAD_PARAM ? "CUDNN_STATUS_BAD_PARAM" : "CUDNN_STATUS_NOT_SUPPORTED";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  create(handle);
  return status(cudaGetDevice(&(*handle)->device) == cudaSuccess);
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, status(true);
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* made) { return create(made); }
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t made) { return destroy(made); }
cudnnStatus_t cudnnCreateLRNDescriptor(cudnnLRNDescriptor_t* made) { return create(made); }
cudnnStatus_t cudnnDestroyLRNDescriptor(cudnnLRNDescriptor_t made) { return destroy(made); }
cudnnStatus_t cudnnCreateActivationDescriptor(cudnnActivationDescriptor_t* made) {
  return create(made);
}
cudnnStatus_t cudnnDestroyActivationDescriptor(cudnnActivationDescriptor_t made) {
  return destroy(made);
}

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  if (std::min({n, c, h, w}) < 1) return status(false);
  if (double(n) * c * h * w > INT32_MAX) return CUDNN_STATUS_NOT_SUPPORTED;
  const DType dtype = type == CUDNN_DATA_FLOAT    ? DType::float32
                      : type == CUDNN_DATA_DOUBLE ? DType::float64
                      : type == CUDNN_DATA_HALF   ? DType::float16
                                                  : DType::bfloat16;
  return *tensor = {dtype, n, c, h * w}, status(true);
}

cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t activation,
                                           cudnnActivationMode_t mode, cudnnNanPropagation_t,
                                           double coefficient) {
  return *activation = {mode, coefficient}, status(true);
}
cudnnStatus_t cudnnSetActivationDescriptorSwishBeta(cudnnActivationDescriptor_t activation,
                                                    double beta) {
  return activation->swish_beta = beta, status(true);
}

cudnnStatus_t cudnnSetLRNDescriptor(cudnnLRNDescriptor_t lrn, unsigned size, double alpha,
                                    double beta, double k) {
  *lrn = {int(size), alpha, beta, k};
  return status(size >= 1 && size <= CUDNN_LRN_MAX_N && k >= CUDNN_LRN_MIN_K &&
                beta >= CUDNN_LRN_MIN_BETA);
}

cudnnStatus_t cudnnActivationForward(cudnnHandle_t handle, cudnnActivationDescriptor_t activation,
                                     const void* alpha, NL_IN(x), NL_OUT(y)) {
  return run(handle, alpha, {{x_tensor, x}}, beta, y_tensor, y, 0,
             [f = *activation](const Rows& in) {
               return each(in[0], [&](int c) { return value(f, in[0][c]); });
             });
}

cudnnStatus_t cudnnActivationBackward(cudnnHandle_t handle, cudnnActivationDescriptor_t activation,
                                      const void* alpha, NL_IN(y), NL_IN(dy), NL_IN(x),
                                      NL_OUT(dx)) {
  return run(handle, alpha, {{y_tensor, y}, {dy_tensor, dy}, {x_tensor, x}}, beta, dx_tensor, dx, 1,
             [f = *activation](const Rows& in) {
               return each(in[0], [&](int c) { return gradient(f, in[0][c], in[1][c], in[2][c]); });
             });
}

cudnnStatus_t cudnnSoftmaxForward(cudnnHandle_t handle, cudnnSoftmaxAlgorithm_t algorithm,
                                  cudnnSoftmaxMode_t, const void* alpha, NL_IN(x), NL_OUT(y)) {
  return run(handle, alpha, {{x_tensor, x}}, beta, y_tensor, y, -1, [=](const Rows& in) {
    const Row& row = in[0];
    const double top = std::ranges::max(row);
    const double sum = total(row, 0, INT32_MAX, [&](int c) { return std::exp(row[c] - top); });
    return each(row, [&](int c) {
      const double t = row[c] - top;
      return algorithm == CUDNN_SOFTMAX_LOG ? t - std::log(sum) : std::exp(t) / sum;
    });
  });
}

cudnnStatus_t cudnnSoftmaxBackward(cudnnHandle_t handle, cudnnSoftmaxAlgorithm_t algorithm,
                                   cudnnSoftmaxMode_t, const void* alpha, NL_IN(y), NL_IN(dy),
                                   NL_OUT(dx)) {
  const bool log = algorithm == CUDNN_SOFTMAX_LOG;
  return run(
      handle, alpha, {{y_tensor, y}, {dy_tensor, dy}}, beta, dx_tensor, dx, -1,
      [=](const Rows& in) {
        const Row &p = in[0], &g = in[1];
        const double sum = total(p, 0, INT32_MAX, [&](int c) { return log ? g[c] : g[c] * p[c]; });
        return each(p,
                    [&](int c) { return log ? g[c] - std::exp(p[c]) * sum : p[c] * (g[c] - sum); });
      });
}

cudnnStatus_t cudnnLRNCrossChannelForward(cudnnHandle_t handle, cudnnLRNDescriptor_t descriptor,
                                          cudnnLRNMode_t, const void* alpha, NL_IN(x), NL_OUT(y)) {
  if (!has_lrn_for(*x_tensor)) return CUDNN_STATUS_NOT_SUPPORTED;
  return run(handle, alpha, {{x_tensor, x}}, beta, y_tensor, y, -1,
             [lrn = *descriptor](const Rows& in) {
               const Row base = bases(lrn, in[0]);
               return each(base, [&](int c) { return in[0][c] / std::pow(base[c], lrn.beta); });
             });
}

cudnnStatus_t cudnnLRNCrossChannelBackward(cudnnHandle_t handle, cudnnLRNDescriptor_t descriptor,
                                           cudnnLRNMode_t, const void* alpha, NL_IN(y), NL_IN(dy),
                                           NL_IN(x), NL_OUT(dx)) {
  if (!has_lrn_for(*x_tensor)) return CUDNN_STATUS_NOT_SUPPORTED;
  return run(handle, alpha, {{y_tensor, y}, {dy_tensor, dy}, {x_tensor, x}}, beta, dx_tensor, dx,
             -1, [lrn = *descriptor](const Rows& in) {
               const Row base = bases(lrn, in[2]);
               const auto term = [&](int i) { return in[0][i] * in[1][i] / base[i]; };
               return each(base, [&](int c) {
                 const double shared = total(base, c - lrn.ahead(), c + lrn.behind(), term);
                 return in[1][c] / std::pow(base[c], lrn.beta) -
                        2 * lrn.alpha / lrn.size * lrn.beta * in[2][c] * shared;
               });
             });
}
