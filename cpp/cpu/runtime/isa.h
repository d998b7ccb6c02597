// The choice of instruction set.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernels/table.h"

namespace nonlin::cpu {

/// The sets that this CPU can run, best first. A build for the tests may also have "portable512",
/// which can be selected but is not listed.
std::vector<std::string_view> usable_isas();

/// Throws std::invalid_argument for a set that is not usable. The best one is the default.
void select_isa(std::string_view name);

std::string_view selected_isa();
const Kernels& selected_kernels();

}  // namespace nonlin::cpu
