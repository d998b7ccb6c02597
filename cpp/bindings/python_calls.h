// Calls of Python objects that build no tuple of their arguments, as pybind11's would.
#pragma once

#include "bindings/gil.h"
#include "bindings/numpy_arrays.h"

namespace nonlin::bindings {

inline py::object vectorcall(py::handle function, PyObject* const* args, size_t count,
                             PyObject* names = nullptr) {
  return checked(
      unless_exiting([&] { return PyObject_Vectorcall(function.ptr(), args, count, names); }));
}

template <class... Objects>
py::object call(py::handle function, const Objects&... objects) {
  PyObject* const args[] = {objects.ptr()..., nullptr};
  return vectorcall(function, args, sizeof...(objects));
}

inline size_t integer_in(py::handle number) {
  const size_t integer = PyLong_AsSize_t(number.ptr());
  if (integer == size_t(-1) && PyErr_Occurred()) throw py::error_already_set();
  return integer;
}

}  // namespace nonlin::bindings
