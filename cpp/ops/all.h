// The structs that list.h names.
#pragma once

#include "ops/arithmetic.h"
#include "ops/exponential.h"
#include "ops/gated.h"
#include "ops/gated_units.h"
#include "ops/linear.h"
#include "ops/list.h"
#include "ops/logarithmic.h"
#include "ops/piecewise.h"
#include "ops/powers.h"
#include "ops/sigmoidal.h"
#include "ops/trigonometric.h"
#include "ops/two_arrays.h"
