#include "cpu/runtime/isa.h"

#include <atomic>
#include <stdexcept>
#include <string>

namespace nonlin {
// clang-format off
namespace avx512 { extern const cpu::Kernels kernels; }
namespace avx2 { extern const cpu::Kernels kernels; }
namespace neon { extern const cpu::Kernels kernels; }
namespace portable { extern const cpu::Kernels kernels; }
namespace portable512 { extern const cpu::Kernels kernels; }
// clang-format on
}  // namespace nonlin

namespace nonlin::cpu {
namespace {

struct Isa {
  std::string_view name;
  const Kernels* kernels;
  bool is_for_tests = false;
};

std::vector<Isa> detect() {
  std::vector<Isa> isas;
#ifdef __x86_64__
  __builtin_cpu_init();
#endif
#ifdef NL_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back({"avx512", &avx512::kernels});
  }
#endif
#ifdef NL_HAS_AVX2
  // Every CPU with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back({"avx2", &avx2::kernels});
  }
#endif
#ifdef NL_HAS_NEON
  isas.push_back({"neon", &neon::kernels});
#endif
#ifdef NL_HAS_PORTABLE
  isas.push_back({"portable", &portable::kernels});
#endif
#ifdef NL_HAS_PORTABLE512
  isas.push_back({"portable512", &portable512::kernels, true});
#endif
  return isas;
}

// Never destroyed: a daemon thread may still be in a call when the process exits.
const std::vector<Isa>& usable = *new std::vector<Isa>(detect());
std::atomic<const Isa*> selected = usable.data();

}  // namespace

std::vector<std::string_view> usable_isas() {
  std::vector<std::string_view> names;
  for (const Isa& isa : usable) {
    if (!isa.is_for_tests) names.push_back(isa.name);
  }
  return names;
}

void select_isa(std::string_view name) {
  for (const Isa& isa : usable) {
    if (isa.name == name) {
      selected = &isa;
      return;
    }
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + std::string(name));
}

std::string_view selected_isa() { return selected.load()->name; }
const Kernels& selected_kernels() { return *selected.load()->kernels; }

}  // namespace nonlin::cpu
