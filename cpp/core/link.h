// Elementwise work is a chain of kernels, which all run in one pass through memory.
#pragma once

#include <algorithm>

#include "core/array_view.h"
#include "core/elementwise.h"

namespace nonlin {

inline constexpr int kMaxLinks = 8;

struct Link {
  Kernel kernel;
  /// As many as the pass takes. A missing one is the result of the link before.
  OptionalView operands[kMaxOperands];
  /// Where its result is stored, if anywhere.
  OptionalView out = {};
  /// For the second of the partials, which are alone in their chain. Each may be an operand.
  OptionalView second_out = {};
};

inline Link link_of(const Kernel& kernel, std::span<const ArrayView> inputs, const ArrayView& out) {
  require(int(inputs.size()) == operand_count(kernel.pass), "wrong number of inputs for this pass");
  Link link{kernel, {}, out};
  std::ranges::copy(inputs, link.operands);
  return link;
}

/// The last link's output, whose shape and type any other has too.
inline const ArrayView& checked_output(std::span<const Link> links) {
  require(!links.empty() && links.size() <= kMaxLinks, "a chain has too few or too many links");
  const OptionalView& out = links.back().out ? links.back().out : links.back().second_out;
  require(out && is_float(out->dtype), "the last link needs an output of a float type");
  const auto fits = [&](const OptionalView& view) {
    return !view || (view->dtype == out->dtype && std::ranges::equal(view->shape, out->shape));
  };
  for (const Link& link : links) {
    require(link.kernel.pass == Pass::partials ? links.size() == 1 : !link.second_out,
            "only partials have two outputs, and they take no chain");
    require(fits(link.out) && fits(link.second_out), "the outputs must have one shape and type");
  }
  return *out;
}

}  // namespace nonlin
