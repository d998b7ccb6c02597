#include "cuda/libraries/cublas.h"
#include "cuda/operations.h"
#include "cuda/staged.h"

namespace nonlin::cuda {
namespace {

/// The matrix as cuBLAS can take it where it lies, if it can.
template <class T>
std::optional<Factor<T>> as_factor(const ArrayView& matrix) {
  if (matrix.dtype != kTypeOf<T>) return {};
  const T* data = static_cast<const T*>(matrix.data);
  if (is_packed(matrix)) return Factor<T>{data, matrix.shape[1]};
  for (int inner : {1, 0}) {
    const int64_t stride = matrix.strides[1 - inner] / int64_t(sizeof(T));
    if (matrix.strides[inner] == sizeof(T) && stride >= matrix.shape[inner] &&
        stride <= INT32_MAX) {
      return Factor<T>{data, stride, inner == 0};
    }
  }
  return {};
}

template <class T>
void multiply(const Queue& queue, const MatmulCall& call) {
  require(!call.accumulates || is_plain(call.out, kTypeOf<T>), "a sum of products must be packed");
  const Cublas cublas(queue);
  const Input a(queue, call.a, kTypeOf<T>, as_factor<T>(call.a).has_value());
  const Input b(queue, call.b, kTypeOf<T>, as_factor<T>(call.b).has_value());
  const Output out(queue, call.out, kTypeOf<T>);
  cublas.multiply(call.a.shape[0], call.b.shape[1], call.a.shape[1], as_factor<T>(a.view()).value(),
                  as_factor<T>(b.view()).value(), out.data<T>(), call.accumulates);
  out.commit();
}

}  // namespace

void matmul(const Queue& queue, const MatmulCall& call) {
  const auto a = call.a.shape, b = call.b.shape, out = call.out.shape;
  require(a.size() == 2 && b.size() == 2 && out.size() == 2 && is_float(call.out.dtype),
          "expected matrices, and a float result");
  require(out[0] == a[0] && a[1] == b[0] && out[1] == b[1], "the matrices do not fit each other");
  require(std::max({a[0], a[1], b[1]}) <= INT32_MAX, "a matrix is too long");
  call.out.dtype == DType::float64 ? multiply<double>(queue, call) : multiply<float>(queue, call);
}

}  // namespace nonlin::cuda
