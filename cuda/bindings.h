// The contents of the module nonlin._cuda, which python/nonlin/_cuda.pyi describes.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/gil.h"
#include "cuda/backend.h"
#include "cuda/graph.h"
#include "cuda/libraries/cublas.h"
#include "cuda/libraries/cudnn.h"
#include "cuda/runtime/memory.h"

namespace nonlin::cuda {

namespace py = pybind11;

/// The bytes of a C-contiguous array.
class HostBytes {
 public:
  HostBytes(py::handle array, int flags) {
    if (PyObject_GetBuffer(array.ptr(), &buffer_, flags) != 0) throw py::error_already_set();
  }
  HostBytes(const HostBytes&) = delete;
  ~HostBytes() { PyBuffer_Release(&buffer_); }

  void* data() const { return buffer_.buf; }
  size_t size() const { return buffer_.len; }

 private:
  Py_buffer buffer_;
};

/// Calls a function that gives an owner and an address for so many bytes.
class PythonAllocator final : public Allocator {
 public:
  explicit PythonAllocator(py::object function) : function_(std::move(function)) {}

  static std::shared_ptr<Allocator> of(py::object function) {
    return function.is_none() ? nullptr : std::make_shared<PythonAllocator>(std::move(function));
  }

  void* allocate(size_t bytes) override {
    const bindings::HeldGil held;
    const py::tuple made = function_(bytes);
    owners_[made[1]] = made[0];
    return reinterpret_cast<void*>(made[1].cast<uintptr_t>());
  }
  void free(void* data) noexcept override {
    const bindings::HeldGil held;
    PyDict_DelItem(owners_.ptr(), py::int_(uintptr_t(data)).ptr());
  }

 private:
  const py::object function_;
  py::dict owners_;
};

inline cudaStream_t as_stream(uintptr_t number) { return reinterpret_cast<cudaStream_t>(number); }
inline void* as_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

inline void bind(py::module_& module) {
  using WithoutGil = py::call_guard<bindings::ReleasedGil>;
  // It registers Backend and BackendError.
  py::module_::import("nonlin._core");

  module.def("device_count", &device_count, WithoutGil());
  module.def("backend", [](int device, uintptr_t stream, py::object allocate) {
    return make_backend(device, as_stream(stream), PythonAllocator::of(allocate));
  });
  module.def("cudnn_backend", [](int device, uintptr_t stream, py::object allocate) {
    return make_cudnn_backend(device, as_stream(stream), PythonAllocator::of(allocate));
  });
  module.def("load_cublas", &load_cublas, WithoutGil());
  module.def("load_cudnn", &load_cudnn, WithoutGil());
  module.def("empty_cache", &empty_cache, WithoutGil());
  module.def("order", [](int device, uintptr_t first, uintptr_t then) {
    order(device, as_stream(first), as_stream(then));
  });

  py::class_<Memory>(module, "Memory", py::module_local())
      .def(py::init([](int device, size_t size, uintptr_t stream) {
        const bindings::ReleasedGil released;
        return std::make_unique<Memory>(device, size, as_stream(stream));
      }))
      .def_property_readonly("address", [](const Memory& self) { return uintptr_t(self.data()); })
      .def("share", &Memory::share);
  py::class_<Milestone>(module, "Milestone", py::module_local())
      .def(py::init<int>())
      .def("is_reached", &Milestone::is_reached)
      .def("wait", &Milestone::wait, WithoutGil());
  module.def("upload", [](py::handle source, int device, uintptr_t address) {
    const HostBytes bytes(source, PyBUF_SIMPLE);
    const bindings::ReleasedGil released;
    upload(bytes.data(), device, as_pointer(address), bytes.size());
  });
  module.def("download", [](int device, uintptr_t address, py::handle target) {
    const HostBytes bytes(target, PyBUF_WRITABLE);
    const bindings::ReleasedGil released;
    download(device, as_pointer(address), bytes.data(), bytes.size());
  });
  module.def(
      "move",
      [](int from_device, uintptr_t source, int to_device, uintptr_t target, size_t size) {
        move(from_device, as_pointer(source), to_device, as_pointer(target), size);
      },
      WithoutGil());

  py::class_<Graph>(module, "Graph", py::module_local())
      .def(py::init([](int device, const py::function& record) {
        return std::make_unique<Graph>(device,
                                       [&](cudaStream_t stream) { record(uintptr_t(stream)); });
      }))
      .def("launch", &Graph::launch, WithoutGil());
}

}  // namespace nonlin::cuda
