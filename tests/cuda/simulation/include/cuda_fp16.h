// CUDA's float16, for the simulation.
#pragma once

struct __half {
#ifdef __aarch64__
  using Native = __fp16;
#else
  using Native = _Float16;
#endif
  Native value;
};

struct __half2 {
  __half low, high;
};

inline float __half2float(__half x) { return x.value; }
inline __half __float2half_rn(float x) { return {__half::Native(x)}; }
inline __half __double2half(double x) { return {__half::Native(x)}; }
inline __half2 __floats2half2_rn(float low, float high) {
  return {__float2half_rn(low), __float2half_rn(high)};
}
inline float __low2float(__half2 pair) { return __half2float(pair.low); }
inline float __high2float(__half2 pair) { return __half2float(pair.high); }
