// From an op's name to its place in a list, and from its parameters to its struct.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/elementwise.h"
#include "simd/vec.h"

#define NL_OP_NAME(name, Op) name,

namespace nonlin {

inline int index_among(std::span<const char* const> names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return int(found - names.begin());
  throw std::invalid_argument("there is no kernel named " + std::string(name));
}

}  // namespace nonlin

namespace nonlin::NL_ISA {

template <class Op>
NL_INLINE Op make_op(const Params& params) {
  if constexpr (requires { Op{params}; }) {
    return Op{params};
  } else {
    return Op{};
  }
}

}  // namespace nonlin::NL_ISA
