// What the capsules and the calls' keys share of version 1 of DLPack's ABI.
#pragma once

#include <Python.h>

#include <cstdint>

namespace nonlin::bindings {

struct DlTensor {
  void* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  /// The strides are in elements. An old producer leaves them null for C order.
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

/// The table of C functions that a class of arrays may offer as `__dlpack_c_exchange_api__`.
struct DlExchange {
  uint32_t major, minor;
  void *older, *allocate, *to_managed, *from_managed;
  /// Lends an array's layout, or sets an error and gives -1. It may be null.
  int (*describe)(PyObject* array, DlTensor* description);

  /// Null unless the class has one that describes.
  static const DlExchange* of(PyObject* type) {
    PyObject* capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    void* table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr;
    Py_XDECREF(capsule);
    PyErr_Clear();
    const auto* found = static_cast<const DlExchange*>(table);
    return found && found->major == 1 && found->describe ? found : nullptr;
  }
};

}  // namespace nonlin::bindings
