#include "bindings/call_key.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

#include "bindings/python_calls.h"

namespace nonlin::bindings {
namespace {

/// Never destroyed, since the interpreter is gone by then.
auto& roles = *new std::unordered_map<PyObject*, KeyRole>;

/// 64 TiB, more than any storage has had.
constexpr uintptr_t kBeyondAnyOffset = uintptr_t{1} << 46;

template <size_t kLength>
struct Name {
  char text[kLength];
  constexpr Name(const char (&given)[kLength]) { std::ranges::copy(given, text); }
};

template <Name kName>
PyObject* interned() {
  static PyObject* const name = PyUnicode_InternFromString(kName.text);
  return name;
}

template <Name kName>
py::object attribute(py::handle object) {
  return checked(unless_exiting([&] { return PyObject_GetAttr(object.ptr(), interned<kName>()); }));
}

template <Name kName>
py::object call_method(py::handle object) {
  return checked(
      unless_exiting([&] { return PyObject_CallMethodNoArgs(object.ptr(), interned<kName>()); }));
}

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
  if (PyTuple_CheckExact(object)) return add_items(value);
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
  named_[named_count_++] = object.inc_ref().ptr();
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
  operands_[operand_count_++] = operand.inc_ref().ptr();
  // The plan for x * x cannot tell its two operands apart.
  return add_word(std::ranges::find(operands(), operand.ptr()) - operands().begin());
}

bool CallKey::add_array(py::handle array, py::handle holder) {
  const auto [data, dtype, shape, strides] = layout_of(array);
  bool fits = add_dtype(dtype) && add_word(shape.size());
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    fits = add_word(shape[axis]) && add_word(strides[axis]);
  }
  return fits && add_operand(holder, uintptr_t(data));
}

bool CallKey::add_items(py::handle tuple) {
  const size_t count = PyTuple_GET_SIZE(tuple.ptr());
  bool fits = add_word(count);
  for (size_t i = 0; fits && i < count; ++i) fits = add(PyTuple_GET_ITEM(tuple.ptr(), i));
  return fits;
}

bool CallKey::add_lengths(py::handle tuple) {
  bool fits = PyTuple_Check(tuple.ptr()) && add_word(PyTuple_GET_SIZE(tuple.ptr()));
  for (Py_ssize_t i = 0; fits && i < PyTuple_GET_SIZE(tuple.ptr()); ++i) {
    PyObject* length = PyTuple_GET_ITEM(tuple.ptr(), i);
    fits = PyLong_CheckExact(length) && add_word(PyLong_AsUnsignedLongMask(length));
  }
  return fits;
}

bool CallKey::add_description(py::handle description) {
  return PyTuple_CheckExact(description.ptr()) && add_items(description);
}

bool CallKey::add_modes(const TensorQuestions& questions) {
  const auto is_usual = [](const auto& question) {
    return call(question.first).is(question.second);
  };
  are_modes_usual_ = std::ranges::all_of(questions.usual, is_usual);
  return are_modes_usual_ ? add_word(0) : add_description(call(questions.describe_modes));
}

/// Gives the tensor's address, or 0 if it has no layout or the key no room.
uintptr_t CallKey::add_layout(py::handle tensor) {
  try {
    const uintptr_t address = integer_in(call_method<"data_ptr">(tensor));
    const bool fits = add_name(attribute<"dtype">(tensor)) &&
                      add_lengths(attribute<"shape">(tensor)) &&
                      add_lengths(call_method<"stride">(tensor));
    return fits ? address : 0;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return 0;  // It is sparse or nested.
  }
}

uintptr_t CallKey::add_layout(py::handle tensor, const DlExchange& exchange) {
  DlTensor layout;
  if (exchange.describe(tensor.ptr(), &layout) != 0) return PyErr_Clear(), 0;
  // To DLPack, PyTorch's integers of under 8 bits are bytes.
  bool fits = add_word(layout.type_code << 8 | layout.bits) &&
              (layout.bits > 8 || add_name(attribute<"dtype">(tensor))) && add_word(layout.rank);
  for (int axis = 0; fits && axis < layout.rank; ++axis) {
    fits = add_word(layout.shape[axis]) && add_word(layout.strides[axis]);
  }
  return fits && layout.data ? uintptr_t(layout.data) + layout.byte_offset : 0;
}

/// False unless its memory holds its values.
bool CallKey::add_tensor(py::handle tensor, const TensorQuestions& questions) {
  if (!std::exchange(knows_modes_, true) && !add_modes(questions)) return false;
  if (attribute<"is_cpu">(tensor).ptr() != Py_True &&
      !add_description(call(questions.describe_device, tensor)))
    return false;
  const py::object requires_grad = attribute<"requires_grad">(tensor);
  if (requires_grad.ptr() == Py_True && !std::exchange(knows_grad_mode_, true) &&
      !add(call(questions.is_grad_enabled)))
    return false;
  const uintptr_t address = are_modes_usual_ && questions.exchange
                                ? add_layout(tensor, *questions.exchange)
                                : add_layout(tensor);
  // Without memory, the address is just the offset.
  const bool has_memory =
      address > kBeyondAnyOffset ||
      (address && address > 8 * integer_in(call_method<"storage_offset">(tensor)));
  return has_memory && call_method<"is_neg">(tensor).ptr() == Py_False && add(requires_grad) &&
         add_operand(tensor, address);
}

bool CallKey::add_by_role(py::handle value) {
  const auto found = roles.find(py::type::handle_of(value).ptr());
  if (found == roles.end()) return false;
  const KeyRole& role = found->second;
  if (role.attributes) {
    return std::ranges::all_of(*role.attributes, [&](const py::str& name) {
      return add(py::getattr(value, name), value);
    });
  }
  if (role.tensor) return add_tensor(value, *role.tensor);
  return PyTuple_Check(value.ptr()) ? add_items(value) : add_name(value);
}

}  // namespace nonlin::bindings
