#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/numpy_arrays.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/threads.h"

// threadpoolctl knows a library by its symbols, and calls them through ctypes.
extern "C" {
PYBIND11_EXPORT int nonlin_get_num_threads() { return nonlin::cpu::num_threads(); }
PYBIND11_EXPORT void nonlin_set_num_threads(int count) { nonlin::cpu::set_num_threads(count); }
}

namespace nonlin::bindings {

void bind_settings(pybind11::module_& module) {
  module.def("usable_isas", &cpu::usable_isas);
  module.def("select_isa", &cpu::select_isa);
  module.def("selected_isa", &cpu::selected_isa);

  module.attr("MAX_THREADS") = cpu::kMaxThreads;
  module.def("set_num_threads", &cpu::set_num_threads);
  module.def("num_threads", &cpu::num_threads);
  module.def("limit_threads", &cpu::limit_threads);
  module.def("openmp_cpus", &cpu::openmp_cpus);
  module.def("share_openmp_team", &cpu::share_openmp_team);

  module.def("set_cache_limit", &cpu::set_cache_limit);
  module.def("share_cache", &share_cache);
  module.def("empty_cache", &cpu::empty_cache);
  module.def("cached_bytes", &cpu::cached_bytes);
  module.def("replace_allocator", [](uintptr_t allocate, uintptr_t release) {
    cpu::replaced_allocator = {reinterpret_cast<void* (*)(size_t)>(allocate),
                               reinterpret_cast<void (*)(void*)>(release)};
  });
}

}  // namespace nonlin::bindings
