// What the C++ tests share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <list>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cpu/backend.h"
#include "cpu/runtime/isa.h"
#include "row_calls.h"

namespace nonlin::test {

/// A vector between guard values, which it checks when it is destroyed.
template <class T>
class Guarded {
 public:
  explicit Guarded(int64_t count, DType dtype = kTypeOf<T>)
      : count_(count), dtype_(dtype), storage_(count + 2 * kGuards, kGuard) {}
  explicit Guarded(const std::vector<T>& values, DType dtype = kTypeOf<T>)
      : Guarded(values.size(), dtype) {
    std::ranges::copy(values, data());
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() {
    EXPECT_EQ(std::count(data() - kGuards, data(), kGuard), kGuards) << "written before the start";
    EXPECT_EQ(std::count(data() + count_, data() + count_ + kGuards, kGuard), kGuards)
        << "written past the end";
  }

  T* data() { return storage_.data() + kGuards; }
  std::vector<T> values() { return {data(), data() + count_}; }
  ArrayView view() { return {data(), dtype_, {&count_, 1}, {&stride_, 1}}; }
  /// The steps are in elements. Without them the order is C's.
  ArrayView view(std::vector<int64_t> shape, std::vector<int64_t> steps = {}) {
    if (steps.empty()) {
      steps.resize(shape.size());
      std::exclusive_scan(shape.rbegin(), shape.rend(), steps.rbegin(), int64_t{1},
                          std::multiplies());
    }
    for (int64_t& step : steps) step *= sizeof(T);
    return {data(), dtype_, layouts_.emplace_back(shape), layouts_.emplace_back(steps)};
  }

 private:
  static constexpr int kGuards = 131;
  static constexpr T kGuard = 12345;

  const int64_t count_, stride_ = sizeof(T);
  const DType dtype_;
  std::vector<T> storage_;
  std::list<std::vector<int64_t>> layouts_;
};

template <class T>
std::vector<T> uniform(int64_t count, double low, double high, unsigned seed = 0) {
  std::mt19937_64 random(seed);
  std::vector<T> values(count);
  for (T& value : values) value = T(std::uniform_real_distribution(low, high)(random));
  return values;
}

/// One pass, with gradients of 1.
template <class T>
std::vector<T> run(const ElementwiseOp& op, Pass pass, const std::vector<T>& saved) {
  Guarded<T> x(saved), ones(std::vector<T>(saved.size(), 1)), out(saved.size());
  const ArrayView inputs[] = {x.view(), ones.view(), ones.view()};
  cpu::backend().elementwise(op, pass, std::span(inputs, operand_count(pass)), out.view());
  return out.values();
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() &&
         (a.empty() || !std::memcmp(a.data(), b.data(), a.size() * sizeof(T)));
}

/// The error in units in the last place of `exact`, which must be a normal number.
template <class T>
double ulp_error(T got, long double exact) {
  const int place = std::ilogb(exact) - (std::numeric_limits<T>::digits - 1);
  return double(std::ldexp(std::fabs(got - exact), -place));
}

/// Within 32 roundings of a number of this size.
template <class T>
testing::AssertionResult near(T got, long double exact, long double size) {
  if (std::fabs(got - exact) <= 16 * std::numeric_limits<T>::epsilon() * size) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << got << " is not " << exact << " in " << sizeof(T) << " bytes";
}

/// Runs each test on every instruction set that this CPU has.
class EveryIsa : public testing::TestWithParam<std::string_view> {
  void SetUp() override { cpu::select_isa(GetParam()); }
};

#define NL_ON_EVERY_ISA(Suite)                                             \
  class Suite : public EveryIsa {};                                        \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(cpu::usable_isas()), \
                           [](const auto& isa) { return std::string(isa.param); })

}  // namespace nonlin::test
