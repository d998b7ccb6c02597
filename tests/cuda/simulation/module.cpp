// nonlin._cuda on the simulated GPUs, for the Python tests.
#include <pybind11/stl.h>

#include "cuda/bindings.h"
#include "simulation.h"

PYBIND11_MODULE(_cuda, module) {
  nonlin::cuda::bind(module);
  module.attr("simulated") = true;
  module.def("take_log", &simulation::take_log);
  module.def("take_memory_streams", &simulation::take_memory_streams);
  module.def("set_busy", &simulation::set_busy);
  module.def("set_runs_work", &simulation::set_runs_work);
  module.def("take_peak_bytes", &simulation::take_peak_bytes);
}
