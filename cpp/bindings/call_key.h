// All of a call's arguments but the numbers in its arrays, as words that can be compared.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace nonlin::bindings {

namespace py = pybind11;

/// How the key takes the instances of one class. It does not take those of a subclass.
struct KeyRole {
  /// By these attributes. With neither these nor `describe`, it takes a tuple by its items, and
  /// anything else by its identity, which suits only what is made once.
  std::optional<std::vector<py::str>> attributes;
  /// For another library's array. It gives None, or the address and then the layout.
  py::object describe;
  /// Asked once for each key, before that. It gives None, or the library's settings.
  py::object describe_library;
};

void set_key_role(py::type type, KeyRole role);

class CallKey {
 public:
  static constexpr size_t kMaxOperands = 8;

  /// False if the value is of an unknown class, or is or holds a large array. `holder` is the
  /// object of which the value is an attribute.
  bool add(py::handle value, py::handle holder = {});

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_), word_count_ * sizeof(uint64_t)};
  }
  /// The arrays, or their holders, in the order in which they were added.
  std::span<const py::object> operands() const { return {operands_, operand_count_}; }
  std::span<const uintptr_t> addresses() const { return {addresses_, operand_count_}; }
  /// Those whose address is in the key, and so must live as long as it does.
  std::span<const py::object> named() const { return {named_, named_count_}; }

 private:
  bool add_word(uint64_t word);
  bool add_name(py::handle object);
  bool add_text(py::handle text);
  bool add_dtype(py::handle dtype);
  bool add_operand(py::handle operand, uintptr_t address);
  bool add_array(py::handle array, py::handle holder);
  bool add_items(py::handle tuple, size_t first);
  bool add_by_role(py::handle value);

  bool knows_library_ = false;
  size_t word_count_ = 0, operand_count_ = 0, named_count_ = 0;
  uint64_t words_[160];
  uintptr_t addresses_[kMaxOperands];
  py::object operands_[kMaxOperands], named_[48];
};

}  // namespace nonlin::bindings
