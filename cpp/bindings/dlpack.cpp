// DLPack capsules in both directions. The structs have the layout of version 1 of its ABI.
#include "bindings/dlpack.h"

#include <pybind11/stl.h>

#include <array>

#include "bindings/bindings.h"
#include "bindings/numpy_arrays.h"

namespace nonlin::bindings {
namespace {

struct Unversioned {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  DlTensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1, kCopied = 2;
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DlTensor tensor;
};

template <class Managed>
void release(void* pointer) {
  auto* managed = static_cast<Managed*>(pointer);
  if (managed->deleter) managed->deleter(managed);
}

template <class Managed>
py::tuple take(py::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  // An unversioned capsule cannot say that it is read-only, so it has to count as such.
  bool writable = false;
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1) throw py::buffer_error("expected version 1 of DLPack");
    writable = !(managed->flags & Versioned::kReadOnly);
  }
  const py::capsule owner(managed, release<Managed>);
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  const DlTensor& tensor = managed->tensor;
  const auto lengths = [&](const int64_t* first) {
    return std::vector(first, first + tensor.rank);
  };
  return py::make_tuple(owner, uintptr_t(tensor.data) + tensor.byte_offset,
                        py::make_tuple(tensor.device_type, tensor.device_index),
                        py::make_tuple(tensor.type_code, tensor.bits, tensor.lanes),
                        lengths(tensor.shape),
                        tensor.strides ? py::cast(lengths(tensor.strides)) : py::none(), writable);
}

py::tuple from_capsule(py::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Versioned::kName)) return take<Versioned>(capsule);
  if (PyCapsule_IsValid(capsule.ptr(), Unversioned::kName)) return take<Unversioned>(capsule);
  throw py::buffer_error("expected a DLPack capsule that has not been used");
}

template <class Managed>
struct Export {
  Managed managed;
  py::object array;
  std::vector<int64_t> shape, strides;

  /// A consumer may call this on any thread, and after Python has ended.
  static void destroy(Managed* managed) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire held;
    delete static_cast<Export*>(managed->context);
  }
  static void destroy_if_unused(PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, Managed::kName)) return;
    const py::error_scope pending;
    release<Managed>(PyCapsule_GetPointer(capsule, Managed::kName));
  }
};

template <class Managed>
py::object give(Managed managed, py::object array, std::array<int32_t, 2> device, uint8_t code) {
  const ArrayView view = input_view(array);
  const int size = item_size(view.dtype);
  auto exported = std::make_unique<Export<Managed>>();
  exported->array = array;
  exported->shape.assign(view.shape.begin(), view.shape.end());
  for (int64_t stride : view.strides) exported->strides.push_back(stride / size);
  managed.tensor = {view.size() ? view.data : nullptr,
                    device[0],
                    device[1],
                    view.rank(),
                    code,
                    uint8_t(8 * size),
                    1,
                    exported->shape.data(),
                    exported->strides.data(),
                    0};
  managed.context = exported.get();
  managed.deleter = Export<Managed>::destroy;
  exported->managed = managed;
  py::object capsule = checked(
      PyCapsule_New(&exported->managed, Managed::kName, Export<Managed>::destroy_if_unused));
  exported.release();
  return capsule;
}

py::object to_capsule(py::object array, std::array<int32_t, 2> device, uint8_t type_code,
                      bool versioned, bool read_only, bool copied) {
  if (!versioned) return give(Unversioned{}, array, device, type_code);
  const uint64_t flags = read_only * Versioned::kReadOnly | copied * Versioned::kCopied;
  return give(Versioned{1, 0, nullptr, nullptr, flags, {}}, array, device, type_code);
}

}  // namespace

void bind_dlpack(py::module_& module) {
  module.def("from_capsule", &from_capsule);
  module.def("to_capsule", &to_capsule);
}

}  // namespace nonlin::bindings
