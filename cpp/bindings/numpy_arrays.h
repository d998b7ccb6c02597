// NumPy arrays as views, and results whose memory comes from our cache.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <vector>

#include "core/array_view.h"

namespace nonlin::bindings {

namespace py = pybind11;

/// Takes over a new reference from the C API, or throws the error that left it null.
inline py::object checked(PyObject* created) {
  if (!created) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(created);
}

/// Call once, before anything else here.
void import_numpy();
/// Another cache holds so many bytes of the limit, and give_way(bytes) asks it for some of them.
void share_cache(size_t held, py::function give_way);

/// Throws TypeError unless this is an array of floats, integers or booleans. One that the host
/// cannot read is an object whose `layout` is such an array.
ArrayView input_view(py::handle array);
/// Throws ValueError if it is read-only.
ArrayView writable_view(py::handle array);
/// Writable, and only floats.
ArrayView output_view(py::handle array);

/// The view of an array that needs no conversion and no check: an ndarray itself, not 0-d, of a
/// float type in native byte order.
std::optional<ArrayView> plain_view(py::handle object);

bool is_exactly_array(py::handle object);
bool is_dtype(py::handle object);
/// In C order, and aligned.
bool is_packed(py::handle array);

struct ArrayLayout {
  void* data;
  py::handle dtype;
  std::span<const int64_t> shape, strides;
};
/// For an ndarray of any type.
ArrayLayout layout_of(py::handle array);

/// Stores a Python number, or a NumPy scalar of float32 or float64, and gives the type that it has
/// there. Nothing for any other object.
std::optional<DType> store_number(py::handle object, void* to);
/// A NumPy scalar of float32 or float64.
py::object new_scalar(void* value, DType dtype);

/// For two arrays of one type and shape: whether it is plain to see that `out` is writable, and
/// either is the input or lies apart from it.
bool can_take_result(py::handle out, py::handle input);

/// Uninitialized, with the shape and the axis order of `like`, and its type if `dtype` is None.
py::object new_result(py::handle like, py::handle dtype);
/// Uninitialized, in C order.
py::object empty(const std::vector<int64_t>& shape, py::handle dtype);
/// A view of memory that `owner` keeps alive. Nothing is read.
py::object array_at(py::object owner, uintptr_t address, const std::vector<int64_t>& shape,
                    const std::vector<int64_t>& strides, py::handle dtype, bool writable);

}  // namespace nonlin::bindings
