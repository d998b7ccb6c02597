// All of a call's arguments but the numbers in its arrays, as words that can be compared.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings/dlpack.h"

namespace nonlin::bindings {

namespace py = pybind11;

/// What the key asks PyTorch, besides the attributes of its tensors.
struct TensorQuestions {
  /// Functions that are asked once for each key, with what they give while no mode is on.
  std::vector<std::pair<py::object, py::object>> usual;
  /// Asked if any gives something else. It gives a tuple for the key, or None for no key.
  py::object describe_modes;
  /// The same, for a tensor that is not on the CPU.
  py::object describe_device;
  py::object is_grad_enabled;
  /// Null in older releases. It takes a tenth of the attributes' time, but no mode would see it.
  const DlExchange* exchange;
};

/// How the key takes the instances of one class. It does not take those of a subclass. With neither
/// member, it takes a tuple by its items, and anything else by its identity, which suits only what
/// is made once.
struct KeyRole {
  std::optional<std::vector<py::str>> attributes;
  std::optional<TensorQuestions> tensor;
};

void set_key_role(py::type type, KeyRole role);

class CallKey {
 public:
  static constexpr size_t kMaxOperands = 8;

  CallKey() {}
  CallKey(const CallKey&) = delete;
  ~CallKey() {
    for (PyObject* object : operands()) Py_DECREF(object);
    for (PyObject* object : named()) Py_DECREF(object);
  }

  /// False if the value is of an unknown class, or is or holds a large array. `holder` is the
  /// object of which the value is an attribute.
  bool add(py::handle value, py::handle holder = {});
  /// By its identity.
  bool add_name(py::handle object);

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_), word_count_ * sizeof(uint64_t)};
  }
  /// The arrays, or their holders, in the order in which they were added.
  std::span<PyObject* const> operands() const { return {operands_, operand_count_}; }
  std::span<const uintptr_t> addresses() const { return {addresses_, operand_count_}; }
  /// Those whose address is in the key, and so must live as long as it does.
  std::span<PyObject* const> named() const { return {named_, named_count_}; }

 private:
  bool add_word(uint64_t word);
  bool add_text(py::handle text);
  bool add_dtype(py::handle dtype);
  bool add_operand(py::handle operand, uintptr_t address);
  bool add_array(py::handle array, py::handle holder);
  bool add_items(py::handle tuple);
  bool add_lengths(py::handle tuple);
  bool add_description(py::handle description);
  bool add_modes(const TensorQuestions& questions);
  uintptr_t add_layout(py::handle tensor);
  uintptr_t add_layout(py::handle tensor, const DlExchange& exchange);
  bool add_tensor(py::handle tensor, const TensorQuestions& questions);
  bool add_by_role(py::handle value);

  bool knows_modes_ = false, are_modes_usual_ = false, knows_grad_mode_ = false;
  size_t word_count_ = 0, operand_count_ = 0, named_count_ = 0;
  uint64_t words_[224];
  uintptr_t addresses_[kMaxOperands];
  /// Their counts say how many references the key holds. Clearing the rest would show in a call.
  PyObject *operands_[kMaxOperands], *named_[48];
};

}  // namespace nonlin::bindings
