#include "core/graph.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/operands.h"

namespace nonlin::bindings {

void bind_graph(py::module_& module) {
  py::class_<Graph, Backend>(module, "Graph")
      .def(py::init([](const Backend& target,
                       const std::vector<std::pair<uintptr_t, uintptr_t>>& ranges) {
             std::vector<Graph::Slot> slots;
             for (const auto& [address, size] : ranges) slots.push_back({address, size});
             return new Graph(target, slots);
           }),
           py::keep_alive<1, 2>())
      .def("run",
           [](Graph& graph, const std::vector<uintptr_t>& addresses) {
             run_without_gil([&] { graph.run(addresses); });
           })
      .def_property_readonly("finished", &Graph::finished);
}

}  // namespace nonlin::bindings
