#pragma once

#include "core/backend.h"

namespace nonlin::cpu {

class CpuBackend final : public Backend {
 public:
  void elementwise(std::span<const Link> links) const override;
  void rows(const RowCall& call) const override;
  void lrn(const LrnCall& call) const override;
  void bilinear(const BilinearCall& call) const override;
  void bilinear_backward(const BilinearBackwardCall& call) const override;
  void copy(const ArrayView& from, const ArrayView& to) const override;
  void matmul(const MatmulCall& call) const override;
};

inline const Backend& backend() {
  static constinit const CpuBackend instance;
  return instance;
}

}  // namespace nonlin::cpu
