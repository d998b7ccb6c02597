#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/numpy_arrays.h"
#include "cpu/backend.h"

PYBIND11_MODULE(_core, module) {
  using namespace nonlin::bindings;
  import_numpy();
  module.attr("version") = NL_VERSION;
  module.def("new_result", &new_result);
  module.def("empty", &empty);
  module.def("address_of", [](py::handle array) { return uintptr_t(input_view(array).data); });
  module.def("array_at", &array_at);
  py::register_exception<nonlin::BackendError>(module, "BackendError", PyExc_RuntimeError);
  bind_settings(module);
  py::class_<nonlin::Backend> backend(module, "Backend");
  bind_elementwise(module, backend);
  bind_calls(module, backend);
  bind_graph(module);
  bind_dlpack(module);
  module.attr("cpu") = py::cast(&nonlin::cpu::backend(), py::return_value_policy::reference);
  bind_shortcuts(module);
  bind_planned(module);
}
