#include "bindings/call_key.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

#include "bindings/operands.h"

namespace nonlin::bindings {
namespace {

/// Never destroyed, since the interpreter is gone by then.
auto& roles = *new std::unordered_map<PyObject*, KeyRole>;

}  // namespace

void set_key_role(py::type type, KeyRole role) { roles.emplace(type.release().ptr(), role); }

bool CallKey::add(py::handle value, py::handle holder) {
  PyObject* object = value.ptr();
  if (object == Py_None || PyBool_Check(object)) return add_word(uintptr_t(object));
  if (PyUnicode_CheckExact(object)) return add_text(value);
  if (PyType_Check(object)) return add_name(value);
  if (!add_word(uintptr_t(Py_TYPE(object)))) return false;
  if (is_exactly_array(value)) return add_array(value, holder ? holder : value);
  if (PyFloat_CheckExact(object))
    return add_word(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(object)));
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    return add_word(PyLong_AsLongAndOverflow(object, &overflow)) && !overflow;
  }
  if (PyTuple_CheckExact(object)) return add_items(value, 0);
  if (!PyDict_CheckExact(object)) return is_dtype(value) ? add_dtype(value) : add_by_role(value);
  PyObject *name, *item;
  for (Py_ssize_t at = 0; PyDict_Next(object, &at, &name, &item);) {
    if (!add(name) || !add(py::reinterpret_borrow<py::object>(item))) return false;
  }
  return add_word(0);
}

bool CallKey::add_word(uint64_t word) {
  if (word_count_ == std::size(words_)) return false;
  words_[word_count_++] = word;
  return true;
}

bool CallKey::add_name(py::handle object) {
  if (named_count_ == std::size(named_)) return false;
  named_[named_count_++] = py::reinterpret_borrow<py::object>(object);
  return add_word(uintptr_t(object.ptr()));
}

/// Equal strings have one address once they are interned, as literals are from the start.
bool CallKey::add_text(py::handle text) {
  if (PyUnicode_CHECK_INTERNED(text.ptr())) return add_name(text);
  PyObject* interned = Py_NewRef(text.ptr());
  PyUnicode_InternInPlace(&interned);
  return add_name(py::reinterpret_steal<py::object>(interned));
}

/// An array that was unpickled or byte-swapped has a dtype object of its own.
bool CallKey::add_dtype(py::handle object) {
  const auto dtype = py::reinterpret_borrow<py::dtype>(object);
  const bool is_swapped =
      dtype.byteorder() == (std::endian::native == std::endian::little ? '>' : '<');
  return add_word(2 * dtype.num() + is_swapped);
}

bool CallKey::add_operand(py::handle operand, uintptr_t address) {
  if (operand_count_ == kMaxOperands) return false;
  addresses_[operand_count_] = address;
  operands_[operand_count_++] = py::reinterpret_borrow<py::object>(operand);
  // The plan for x * x cannot tell its two operands apart.
  const auto is_same = [&](const py::object& other) { return other.is(operand); };
  return add_word(std::ranges::find_if(operands_, is_same) - operands_);
}

bool CallKey::add_array(py::handle array, py::handle holder) {
  const auto [data, dtype, shape, strides] = layout_of(array);
  bool fits = add_dtype(dtype) && add_word(shape.size());
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    fits = add_word(shape[axis]) && add_word(strides[axis]);
  }
  return fits && add_operand(holder, uintptr_t(data));
}

bool CallKey::add_items(py::handle tuple, size_t first) {
  const size_t count = PyTuple_GET_SIZE(tuple.ptr());
  bool fits = add_word(count);
  for (size_t i = first; fits && i < count; ++i) fits = add(PyTuple_GET_ITEM(tuple.ptr(), i));
  return fits;
}

bool CallKey::add_by_role(py::handle value) {
  const auto found = roles.find(py::type::handle_of(value).ptr());
  if (found == roles.end()) return false;
  const auto& [attributes, describe, describe_library] = found->second;
  if (attributes) {
    return std::ranges::all_of(
        *attributes, [&](const py::str& name) { return add(py::getattr(value, name), value); });
  }
  if (!describe) return PyTuple_Check(value.ptr()) ? add_items(value, 0) : add_name(value);
  if (!std::exchange(knows_library_, true)) {
    const py::object settings =
        checked(unless_exiting([&] { return PyObject_CallNoArgs(describe_library.ptr()); }));
    if (!PyTuple_CheckExact(settings.ptr()) || !add_items(settings, 0)) return false;
  }
  const py::object layout =
      checked(unless_exiting([&] { return PyObject_CallOneArg(describe.ptr(), value.ptr()); }));
  if (!PyTuple_CheckExact(layout.ptr())) return false;
  return add_items(layout, 1) &&
         add_operand(value, py::handle(PyTuple_GET_ITEM(layout.ptr(), 0)).cast<uintptr_t>());
}

}  // namespace nonlin::bindings
