// Each file of this folder adds one part of the module.
#pragma once

#include <pybind11/pybind11.h>

#include "core/backend.h"

namespace nonlin::bindings {

void bind_elementwise(pybind11::module_& module, pybind11::class_<Backend>& backend);
void bind_calls(pybind11::module_& module, pybind11::class_<Backend>& backend);
void bind_graph(pybind11::module_& module);
void bind_dlpack(pybind11::module_& module);
void bind_shortcuts(pybind11::module_& module);
void bind_planned(pybind11::module_& module);
void bind_settings(pybind11::module_& module);

}  // namespace nonlin::bindings
