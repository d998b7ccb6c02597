// Stands in for cpp/core/attributes.h. Forced inlining is what makes the kernels slow to compile.
#pragma once

#define NL_INLINE inline
#define NL_LAMBDA
