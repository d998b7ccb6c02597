// The arrays of one call, held so that the call can run without the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>

#include "bindings/gil.h"
#include "bindings/numpy_arrays.h"
#include "core/backend.h"
#include "cpu/runtime/interrupt.h"

namespace nonlin::bindings {

inline Params params_of(const std::vector<double>& values) {
  require(values.size() <= kMaxParams, "too many parameters");
  Params params{};
  std::ranges::copy(values, params.values);
  return params;
}

/// For a function of the C API, which must not throw.
template <class Body>
PyObject* for_python(Body body) {
  try {
    return body().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

/// Below this many elements, handing the GIL over costs more than the call.
inline constexpr int64_t kMinToReleaseGil = 8192;
/// How many of this thread's calls have been long enough for that.
inline thread_local uint64_t gil_releases = 0;

/// A signal whose handler raises, as Ctrl-C's does, ends the call with that error.
template <class Call>
void run_without_gil(Call call) {
  ++gil_releases;
  try {
    ReleasedGil gil;
    const cpu::Interruptible scope([&] { return gil.has_signal_raised(); });
    call();
  } catch (const cpu::Interrupted&) {
    throw py::error_already_set();
  }
}

/// Keeps the shapes and strides, which another thread may replace once the GIL is released.
template <size_t kCapacity = 10>
class Operands {
 public:
  const ArrayView& add(const ArrayView& view) {
    const size_t rank = view.shape.size();
    require(count_ < kCapacity && rank <= kMaxRank, "too many arrays or axes");
    int64_t* shape = layouts_[count_];
    int64_t* strides = std::ranges::copy(view.shape, shape).out;
    std::ranges::copy(view.strides, strides);
    largest_ = std::max(largest_, view.size());
    views_[count_] = {view.data, view.dtype, {shape, rank}, {strides, rank}, view.byte_swapped};
    return views_[count_++];
  }
  const ArrayView& input(py::handle array) { return add(input_view(array)); }
  const ArrayView& output(py::handle array) { return add(output_view(array)); }
  OptionalView optional_input(py::handle array) {
    return array.is_none() ? OptionalView() : input(array);
  }
  OptionalView optional_output(py::handle array) {
    return array.is_none() ? OptionalView() : output(array);
  }

  /// Releases the GIL if the arrays are large, or else if the work is.
  template <class Call>
  void run(Call call, double work = 0) const {
    const bool is_long = largest_ >= kMinToReleaseGil || work >= 16 * kMinToReleaseGil;
    is_long ? run_without_gil(call) : call();
  }

  /// For operands that are the kernel's inputs and then its output.
  void run_elementwise(const Backend& backend, const Kernel& kernel) const {
    const std::span<const ArrayView> views(views_, count_);
    run([&] {
      backend.elementwise(kernel.op, kernel.pass, views.first(count_ - 1), views.back());
    });
  }

 private:
  size_t count_ = 0;
  int64_t largest_ = 0;
  ArrayView views_[kCapacity];
  int64_t layouts_[kCapacity][2 * kMaxRank];
};

}  // namespace nonlin::bindings
