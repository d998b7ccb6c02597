// What the tests of the simulated GPU share.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda/libraries/cublas.h"
#include "cuda/libraries/cudnn.h"
#include "ops/list.h"
#include "simulation.h"
#include "tests/cpp/row_calls.h"

namespace nonlin::test {

using Shape = std::vector<int64_t>;
using Values = std::vector<double>;

inline constexpr DType kFloatTypes[] = {DType::float16, DType::bfloat16, DType::float32,
                                        DType::float64};
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline const Backend& gpu() {
  static const auto backend = (cuda::load_cublas(""), cuda::make_backend(1, cudaStreamLegacy));
  return *backend;
}

inline int64_t size_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

inline Values uniform(int64_t count, double low, double high, unsigned seed = 0) {
  std::mt19937_64 random(seed);
  Values values(count);
  for (double& value : values) value = std::uniform_real_distribution(low, high)(random);
  return values;
}

inline Values integers(int64_t count, int low, int high, unsigned seed = 0) {
  Values values = uniform(count, low, high + 1, seed);
  for (double& value : values) value = std::floor(value);
  return values;
}

enum class Placement {
  packed,
  /// Packed, but one element past an aligned address.
  shifted,
  /// The first axis is the innermost.
  transposed,
  /// Backwards along each axis, with gaps, so that no axes merge.
  scattered,
};
inline constexpr Placement kPlacements[] = {Placement::packed, Placement::shifted,
                                            Placement::transposed, Placement::scattered};

/// Its memory ends with its last element, so that AddressSanitizer sees any access past that.
class Array {
 public:
  /// Every byte is 0xff, which is NaN in each float type.
  Array(DType dtype, Shape shape, Placement placement = Placement::packed)
      : dtype_(dtype), shape_(shape), strides_(shape.size()) {
    const int size = item_size(dtype), rank = int(shape.size());
    int64_t start = placement == Placement::shifted ? size : 0, bytes = size;
    for (int i = 0; i < rank; ++i) {
      const int axis = placement == Placement::transposed ? i : rank - 1 - i;
      strides_[axis] = placement == Placement::scattered ? -(bytes + size) : bytes;
      bytes = shape[axis] ? bytes + std::abs(strides_[axis]) * (shape[axis] - 1) : 0;
    }
    memory_.assign(start + bytes, char(0xff));
    data_ = memory_.data() +
            (placement == Placement::scattered && size_of(shape) ? bytes - size : start);
  }
  Array(DType dtype, Shape shape, Placement placement, const Values& values)
      : Array(dtype, shape, placement) {
    Array from(is_float(dtype) ? DType::float64 : dtype, shape);
    for (size_t i = 0; i < values.size(); ++i) {
      const int64_t integer = is_float(dtype) ? 0 : int64_t(values[i]);
      const int size = item_size(from.dtype_);
      memcpy(from.data_ + i * size, is_float(dtype) ? (const void*)&values[i] : &integer, size);
    }
    cpu::backend().copy({from, *this});
  }
  Array(Array&&) = default;

  operator ArrayView() const { return {data_, dtype_, shape_, strides_}; }
  DType dtype() const { return dtype_; }

  /// In C order.
  Values values() const {
    const Array to(DType::float64, shape_);
    cpu::backend().copy({*this, to});
    const double* first = reinterpret_cast<const double*>(to.data_);
    return {first, first + size_of(shape_)};
  }

 private:
  DType dtype_;
  Shape shape_, strides_;
  std::vector<char> memory_;
  char* data_;
};

/// Within `ulps` of the compute type, counted at no less than `least`. 16-bit types may also be one
/// of their own places apart. NaN matches NaN, and 0 ulps asks for equality in every type.
inline testing::AssertionResult agree(const Array& got, const Values& wanted, double ulps = 0,
                                      double least = 0) {
  const DType dtype = got.dtype();
  const bool is_double = dtype == DType::float64;
  const double unit = is_double ? 0x1p-52 : 0x1p-23;
  const double rounding = dtype == DType::float16 ? 0x1p-10 : dtype == DType::bfloat16 ? 0x1p-7 : 0;
  const double tiny = dtype == DType::float16 ? 0x1p-24 : is_double ? 0x1p-1022 : 0x1p-126;
  const Values values = got.values();
  if (values.size() != wanted.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < values.size(); ++i) {
    const double a = values[i], b = wanted[i];
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    const double allowed = ulps * unit * std::max(std::abs(b), least) + rounding * std::abs(b);
    if (ulps > 0 && std::isfinite(b) && std::abs(a - b) <= allowed + tiny) continue;
    return testing::AssertionFailure()
           << "element " << i << " of type " << int(dtype) << " is " << testing::PrintToString(a)
           << ", not " << b << ", by " << a - b;
  }
  return testing::AssertionSuccess();
}

/// Whether run(backend, out) leaves the same in `out` as it does with the CPU's backend.
template <class Run>
testing::AssertionResult like_cpu(const Backend& backend, DType dtype, const Shape& shape,
                                  Placement placement, double ulps, double least, Run run) {
  const Array got(dtype, shape, placement), wanted(dtype, shape);
  run(backend, got);
  run(cpu::backend(), wanted);
  return agree(got, wanted.values(), ulps, least)
         << ", in shape " << testing::PrintToString(shape) << " and layout " << int(placement);
}

inline ElementwiseOp op_named(std::string_view name, double first = 0, double second = 0) {
  return {op_index(name), {{first, second, 0}, 0, 0}};
}

inline void apply(const Backend& backend, const ElementwiseOp& op, Pass pass,
                  std::vector<ArrayView> inputs, const ArrayView& out) {
  backend.elementwise(op, pass, std::span(inputs).first(operand_count(pass)), out);
}

/// Runs each test for each float type, with the threads in either order.
class EveryType : public testing::TestWithParam<std::tuple<DType, simulation::Order>> {
 protected:
  const DType dtype = std::get<0>(GetParam());

 private:
  void SetUp() override { simulation::set_order(std::get<1>(GetParam())); }
};

inline std::string name_of(const testing::TestParamInfo<EveryType::ParamType>& info) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64"};
  const auto [dtype, order] = info.param;
  return kNames[int(dtype)] + std::string(order == simulation::Order::ascending ? "" : "_reversed");
}

#define NL_FOR_EVERY_TYPE(Suite)                                                             \
  class Suite : public EveryType {};                                                         \
  INSTANTIATE_TEST_SUITE_P(, Suite,                                                          \
                           testing::Combine(testing::ValuesIn(kFloatTypes),                  \
                                            testing::Values(simulation::Order::ascending,    \
                                                            simulation::Order::descending)), \
                           name_of)

}  // namespace nonlin::test
