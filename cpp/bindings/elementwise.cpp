#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include <vector>

#include "bindings/bindings.h"
#include "bindings/operands.h"
#include "ops/list.h"

namespace nonlin::bindings {
namespace {

Kernel make_kernel(std::string_view name, const std::vector<double>& params, Pass pass) {
  return {{op_index(name), params_of(params)}, pass};
}

/// `outs` has an array or None for each link, or for partials a pair of those.
void run_elementwise(const Backend& backend, const std::vector<std::pair<Kernel, py::tuple>>& given,
                     const std::vector<py::handle>& outs) {
  require(given.size() == outs.size(), "expected an output or None for each link");
  Operands<kMaxLinks*(kMaxOperands + 1)> operands;
  std::vector<Link> links;
  for (const auto& [kernel, inputs] : given) {
    require(int(inputs.size()) == operand_count(kernel.pass), "wrong number of inputs");
    Link link{kernel, {}};
    if (const py::handle out = outs[links.size()]; kernel.pass == Pass::partials) {
      const auto [first, second] = out.cast<std::pair<py::handle, py::handle>>();
      link.out = operands.optional_output(first);
      link.second_out = operands.optional_output(second);
    } else {
      link.out = operands.optional_output(out);
    }
    for (size_t i = 0; i < inputs.size(); ++i)
      link.operands[i] = operands.optional_input(inputs[i]);
    links.push_back(link);
  }
  operands.run([&] { backend.elementwise(links); });
}

}  // namespace

void bind_elementwise(py::module_& module, py::class_<Backend>& backend) {
  py::native_enum<Pass>(module, "Pass", "enum.Enum")
      .value("forward", Pass::forward)
      .value("first", Pass::first)
      .value("second", Pass::second)
      .value("first_from_y", Pass::first_from_y)
      .value("second_from_y", Pass::second_from_y)
      .value("binary", Pass::binary)
      .value("ternary", Pass::ternary)
      .value("partials", Pass::partials)
      .value("first_checked", Pass::first_checked)
      .finalize();
  module.attr("MAX_LINKS") = kMaxLinks;
  py::class_<Kernel>(module, "Kernel")
      .def(py::init(&make_kernel))
      .def("unrounded", [](Kernel kernel) { return kernel.rounds = false, kernel; })
      .def("flushing", [](const Kernel& kernel, py::handle out) {
        return flushing(kernel, input_view(out).dtype);
      });
  backend.def("elementwise", &run_elementwise);
}

}  // namespace nonlin::bindings
