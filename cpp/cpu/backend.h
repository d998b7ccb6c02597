#pragma once

#include "core/backend.h"

namespace nonlin::cpu {

class CpuBackend final : public Backend {
 public:
  void elementwise(std::span<const Link> links) const override;
  NL_FOR_EACH_CALL(NL_OVERRIDE_CALL)
};

inline const Backend& backend() {
  static constinit const CpuBackend instance;
  return instance;
}

}  // namespace nonlin::cpu
