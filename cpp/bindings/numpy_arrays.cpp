#include "bindings/numpy_arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_25_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>

#include "bindings/gil.h"
#include "cpu/runtime/memory.h"

namespace nonlin::bindings {
namespace {

/// Below this, malloc reuses memory well enough, and changing NumPy's allocator would cost more.
constexpr npy_intp kMinCachedBytes = 32 << 10;

void* allocate_zeroed(void*, size_t count, size_t item_size) {
  void* data = cpu::allocate(count * item_size);
  return data ? std::memset(data, 0, count * item_size) : nullptr;
}

void* reallocate(void*, void* old, size_t bytes) {
  void* data = cpu::allocate(bytes);
  if (data && old) {
    std::memcpy(data, old, std::min(bytes, cpu::capacity_of(old)));
    cpu::release(old);
  }
  return data;
}

// With a handler, unlike a capsule as its base, a result owns its data as any other array does.
PyDataMem_Handler handler = {
    "nonlin",
    1,
    {nullptr, [](void*, size_t bytes) { return cpu::allocate(bytes); }, allocate_zeroed, reallocate,
     [](void*, void* data, size_t) { cpu::release(data); }},
};
PyObject* handler_capsule;
/// Takes a number of bytes, which the other cache then gives up.
PyObject* make_room;

PyArrayObject* as_array(py::handle object) {
  if (!PyArray_Check(object.ptr())) object = py::getattr(object, "layout", object).ptr();
  if (!PyArray_Check(object.ptr())) throw py::type_error("expected a NumPy array");
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

std::optional<DType> float_type(PyArrayObject* array) {
  switch (PyArray_TYPE(array)) {
    case NPY_FLOAT:
      return DType::float32;
    case NPY_DOUBLE:
      return DType::float64;
    case NPY_HALF:
      return DType::float16;
    default:
      const std::string_view name = PyArray_DESCR(array)->typeobj->tp_name;
      if (name.ends_with("bfloat16") && PyArray_ITEMSIZE(array) == 2) return DType::bfloat16;
      return std::nullopt;
  }
}

ArrayView view_of(PyArrayObject* array, DType dtype) {
  const size_t rank = PyArray_NDIM(array);
  return {PyArray_DATA(array),
          dtype,
          {reinterpret_cast<const int64_t*>(PyArray_DIMS(array)), rank},
          {reinterpret_cast<const int64_t*>(PyArray_STRIDES(array)), rank},
          bool(PyArray_ISBYTESWAPPED(array))};
}

/// A stride of 0 says nothing about the order of the axes.
NPY_ORDER result_order(PyArrayObject* like) {
  for (int axis = 0; axis < PyArray_NDIM(like); ++axis) {
    if (PyArray_STRIDE(like, axis) == 0 && PyArray_DIM(like, axis) > 1) return NPY_CORDER;
  }
  return NPY_KEEPORDER;
}

/// For NumPy to take over.
PyArray_Descr* new_reference(py::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw py::type_error("expected a dtype");
  return reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr());
}

template <class Create>
py::object create_array(double bytes, Create create) {
  if (bytes < kMinCachedBytes && !cpu::replaced_allocator.allocate) return checked(create());
  if (const size_t wanted = cpu::take_shortfall()) {
    checked(
        unless_exiting([&] { return PyObject_CallFunction(make_room, "n", Py_ssize_t(wanted)); }));
  }
  struct RestoreHandler {
    py::object previous;
    ~RestoreHandler() { Py_XDECREF(PyDataMem_SetHandler(previous.ptr())); }
  } const restore{checked(PyDataMem_SetHandler(handler_capsule))};
  return checked(create());
}

}  // namespace

void import_numpy() {
  static_assert(sizeof(npy_intp) == sizeof(int64_t), "nonlin needs a 64-bit platform");
  if (_import_array() < 0) throw py::error_already_set();
  handler_capsule = py::capsule(&handler, "mem_handler").release().ptr();
}

void share_cache(size_t held, py::function give_way) {
  Py_XSETREF(make_room, give_way.release().ptr());
  cpu::set_held_elsewhere(held);
}

ArrayView input_view(py::handle object) {
  PyArrayObject* array = as_array(object);
  if (const std::optional<DType> dtype = float_type(array)) return view_of(array, *dtype);
  if (!PyArray_ISINTEGER(array) && !PyArray_ISBOOL(array))
    throw py::type_error("expected real numbers");
  const DType smallest = PyArray_ISSIGNED(array) ? DType::int8 : DType::uint8;
  return view_of(array, DType(int(smallest) + std::countr_zero(size_t(PyArray_ITEMSIZE(array)))));
}

ArrayView writable_view(py::handle object) {
  if (PyArray_FailUnlessWriteable(as_array(object), "out") < 0) throw py::error_already_set();
  return input_view(object);
}

ArrayView output_view(py::handle object) {
  const ArrayView view = writable_view(object);
  if (!is_float(view.dtype)) throw py::type_error("expected an array of a float type");
  return view;
}

std::optional<ArrayView> plain_view(py::handle object) {
  if (!PyArray_CheckExact(object.ptr())) return std::nullopt;
  PyArrayObject* array = as_array(object);
  const std::optional<DType> dtype = float_type(array);
  if (!dtype || PyArray_NDIM(array) == 0 || PyArray_ISBYTESWAPPED(array)) return std::nullopt;
  return view_of(array, *dtype);
}

bool is_exactly_array(py::handle object) { return PyArray_CheckExact(object.ptr()); }

bool is_packed(py::handle array) { return PyArray_ISCARRAY_RO(as_array(array)); }

bool is_dtype(py::handle object) { return PyArray_DescrCheck(object.ptr()); }

ArrayLayout layout_of(py::handle object) {
  PyArrayObject* array = as_array(object);
  const ArrayView view = view_of(array, {});
  return {view.data, reinterpret_cast<PyObject*>(PyArray_DESCR(array)), view.shape, view.strides};
}

std::optional<DType> store_number(py::handle handle, void* to) {
  PyObject* object = handle.ptr();
  if (Py_IS_TYPE(object, &PyFloatArrType_Type)) {
    std::memcpy(to, &PyArrayScalar_VAL(object, Float), sizeof(float));
    return DType::float32;
  }
  const bool is_double = PyFloat_CheckExact(object) || Py_IS_TYPE(object, &PyDoubleArrType_Type);
  if (!is_double && !PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const double value =
      is_double ? PyFloat_AS_DOUBLE(object) : double(PyLong_AsLongAndOverflow(object, &overflow));
  std::memcpy(to, &value, sizeof value);
  return overflow ? std::nullopt : std::optional(DType::float64);
}

py::object new_scalar(void* value, DType dtype) {
  const py::object descr = checked(reinterpret_cast<PyObject*>(
      PyArray_DescrFromType(dtype == DType::float64 ? NPY_DOUBLE : NPY_FLOAT)));
  return checked(PyArray_Scalar(value, reinterpret_cast<PyArray_Descr*>(descr.ptr()), nullptr));
}

bool can_take_result(py::handle out_object, py::handle input_object) {
  PyArrayObject *out = as_array(out_object), *input = as_array(input_object);
  const int orders = NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS;
  const npy_intp distance = std::abs(PyArray_BYTES(out) - PyArray_BYTES(input));
  return PyArray_ISWRITEABLE(out) && (PyArray_FLAGS(out) & PyArray_FLAGS(input) & orders) &&
         (distance == 0 || distance >= PyArray_NBYTES(out));
}

py::object new_result(py::handle like_object, py::handle dtype) {
  PyArrayObject* like = as_array(like_object);
  return create_array(PyArray_NBYTES(like), [&] {
    return PyArray_NewLikeArray(like, result_order(like),
                                dtype.is_none() ? nullptr : new_reference(dtype), 0);
  });
}

py::object empty(const std::vector<int64_t>& shape, py::handle dtype) {
  double least_bytes = 2;
  for (int64_t length : shape) least_bytes *= length;
  return create_array(least_bytes, [&] {
    return PyArray_Empty(int(shape.size()), reinterpret_cast<const npy_intp*>(shape.data()),
                         new_reference(dtype), 0);
  });
}

py::object array_at(py::object owner, uintptr_t address, const std::vector<int64_t>& shape,
                    const std::vector<int64_t>& strides, py::handle dtype, bool writable) {
  require(shape.size() == strides.size(), "expected a stride for each axis");
  // Given null, which an empty array may have, NumPy would allocate.
  alignas(16) static char nothing;
  py::object array =
      checked(PyArray_NewFromDescr(&PyArray_Type, new_reference(dtype), int(shape.size()),
                                   reinterpret_cast<const npy_intp*>(shape.data()),
                                   reinterpret_cast<const npy_intp*>(strides.data()),
                                   address ? reinterpret_cast<void*>(address) : &nothing,
                                   writable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (PyArray_SetBaseObject(as_array(array), owner.release().ptr()) < 0) {
    throw py::error_already_set();
  }
  return array;
}

}  // namespace nonlin::bindings
