// The two loops that NumPy is too slow for, or lacks.
#include <math.h>
#include <stddef.h>

constexpr size_t kTerms = 6, kLanes = 32;

// For each cell, the largest distance of its results from a polynomial in `position`.
// An infinity counts as `overflow`, and a NaN as `nan`.
extern "C" void distances(const float* results, const double (*polynomials)[kTerms],
                          const double* position, size_t cells, size_t length, double overflow,
                          double nan, double* out) {
  for (size_t cell = 0; cell < cells; ++cell, results += length) {
    const double* c = polynomials[cell];
    double largest[kLanes] = {0};
    for (size_t at = 0; at < length; at += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const double t = position[at + lane], result = results[at + lane];
        const double below = result < overflow ? result : overflow;
        const double clipped = below > -overflow ? below : -overflow;
        const double fitted = c[0] + t * (c[1] + t * (c[2] + t * (c[3] + t * (c[4] + t * c[5]))));
        const double distance = fabs((isnan(result) ? nan : clipped) - fitted);
        largest[lane] = largest[lane] > distance ? largest[lane] : distance;
      }
    }
    out[cell] = 0;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      if (largest[lane] > out[cell]) out[cell] = largest[lane];
    }
  }
}

extern "C" void long_erf(long double* values, size_t count, bool complement) {
  for (size_t i = 0; i < count; ++i) values[i] = (complement ? erfcl : erfl)(values[i]);
}
