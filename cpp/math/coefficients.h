// Written by tools/fit_coefficients.py. Do not edit.
#pragma once

#include "math/horner.h"

namespace nonlin::NL_ISA {

template <class V>
inline constexpr double kMillsPivot = V::is_single ? 3 : 4;
template <class V>
inline constexpr double kMillsCentre = V::is_single ? 0 : 0.5;

/// Past this the normal density and its tail are zero. The fits of erfcx end here.
template <class V>
inline constexpr double kNormalLimit = V::is_single ? 15 : 39;

/// Here erf has rounded to 1, and the fit of erf_tangent_remainder ends.
template <class V>
inline constexpr double kErfLimit = V::is_single ? 4 : 6;

/// Here tanh is 1 to the last place, and the fits that serve it end.
template <class V>
inline constexpr double kTanhLimit = V::is_single ? 9 : 20;

/// ln(2). The high part is short: its product with any exponent is exact.
template <class V>
inline constexpr double kLn2High = V::is_single ? 0x1.62ep-1 : 0x1.62e42fefa4p-1;
template <class V>
inline constexpr double kLn2Low = V::is_single ? 0x1.0bfbe8p-15 : -0x1.8432a1b0e2634p-43;

/// pi.
template <class V>
inline constexpr double kPiHigh = V::is_single ? 0x1.921fb6p+1 : 0x1.921fb54442d18p+1;
template <class V>
inline constexpr double kPiMiddle = V::is_single ? -0x1.777a5cp-24 : 0x1.1a62633145c07p-53;
template <class V>
inline constexpr double kPiLow = V::is_single ? -0x1.ee59dap-49 : -0x1.f1976b7ed8fbcp-109;

/// 2 / 3.
template <class V>
inline constexpr double kTwoThirdsHigh = V::is_single ? 0x1.555556p-1 : 0x1.5555555555555p-1;
template <class V>
inline constexpr double kTwoThirdsLow = V::is_single ? -0x1.555556p-26 : 0x1.5555555555555p-55;

/// sqrt(pi / 2).
template <class V>
inline constexpr double kMillsSlope = V::is_single ? 0x1.40d932p+0 : 0x1.40d931ff62706p+0;

/// 1 / sqrt(2 pi).
template <class V>
inline constexpr double kNormalPeak = V::is_single ? 0x1.988454p-2 : 0x1.9884533d43651p-2;

/// 0.044715 * 2 sqrt(2 / pi).
template <class V>
inline constexpr double kGeluCubic = V::is_single ? 0x1.2444f2p-4 : 0x1.2444f2a4d8b4bp-4;

/// 1 / 0.044715. The high part is short: it subtracts exactly.
template <class V>
inline constexpr double kGeluShiftHigh = V::is_single ? 0x1.65d26p+4 : 0x1.65d25edd9ed8p+4;
template <class V>
inline constexpr double kGeluShiftLow = V::is_single ? -0x1.226128p-20 : 0x1.fd4f2671c239cp-48;

/// ln(2) / kGeluCubic, with a short high part too.
template <class V>
inline constexpr double kGeluLn2High = V::is_single ? 0x1.36dap+3 : 0x1.36d9d56d778p+3;
template <class V>
inline constexpr double kGeluLn2Low = V::is_single ? -0x1.549446p-16 : -0x1.6dbd8de615fe5p-40;

/// 1 / pi in base 2^64, from its integer part on.
NL_INLINE uint64_t inverse_pi_word(unsigned index) {
  static constexpr uint64_t kWords[] = {
      0x0000000000000000, 0x517cc1b727220a94, 0xfe13abe8fa9a6ee0, 0x6db14acc9e21c820,
      0xff28b1d5ef5de2b0, 0xdb92371d2126e970, 0x0324977504e8c90e, 0x7f0ef58e5894d39f,
      0x74411afa975da242, 0x74ce38135a2fbf20, 0x9cc8eb1cc1a99cfa, 0x4e422fc5defc941d,
      0x8ffc4bffef02cc07, 0xf79788c5ad05368f, 0xb69b3f6793e584db, 0xa7a31fb34f2ff516,
      0xba93dd63f5f2f8bd, 0x9e839cfbc5294975, 0x35fdafd88fc6ae84, 0x2b0198237e3db5d5};
  return kWords[index];
}

/// (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2.
/// The fit costs at most 0.24 ULP in float and 0.17 in double.
template <class V>
NL_INLINE V exp_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.fffffep-2, 0x1.5554aep-3, 0x1.555714p-5, 0x1.122912p-7, 0x1.6b76f8p-10);
  } else {
    return horner(x, 0x1.0000000000005p-1, 0x1.555555555553ep-3, 0x1.55555555520c2p-5,
                  0x1.1111111117c2p-7, 0x1.6c16c17f4cae4p-10, 0x1.a01a017c1ec22p-13,
                  0x1.a019a632499a6p-16, 0x1.71de776272b62p-19, 0x1.28a30ebaac724p-22,
                  0x1.ae876df9ec89fp-26);
  }
}

/// (2 atanh(s) - 2 s) / s^3 in z = s^2, for |s| <= 1/5.
/// The fit costs at most 0.048 ULP in float and 0.13 in double.
template <class V>
NL_INLINE V log_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.5555b4p-1, 0x1.992accp-2, 0x1.36e836p-2);
  } else {
    return horner(x, 0x1.5555555555773p-1, 0x1.99999998f171ap-2, 0x1.249249b1b1a63p-2,
                  0x1.c71c01a6f0e16p-3, 0x1.7474d8caa86dcp-3, 0x1.385391c979cb4p-3,
                  0x1.3ab8cbde74c5cp-3);
  }
}

/// (2 atanh(s) - 2 s) / s^3 in z = s^2, for |s| <= 1/3.
/// The fit costs at most 0.075 ULP in float and 0.012 in double.
template <class V>
NL_INLINE V log1p_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.555502p-1, 0x1.99d1c8p-2, 0x1.1ec09ep-2, 0x1.1ec808p-2);
  } else {
    return horner(x, 0x1.5555555555535p-1, 0x1.99999999a0725p-2, 0x1.249249208e8b6p-2,
                  0x1.c71c741b136b1p-3, 0x1.745cb43924b09p-3, 0x1.3b1dd61a9889dp-3,
                  0x1.106811d6f5064p-3, 0x1.efd3334c2f245p-4, 0x1.55c8a95d56964p-4,
                  0x1.5c61ecf5870d9p-3);
  }
}

/// (2 atanh(s) - 2 s - 2 s^3 / 3) / s^5 in z = s^2, for |s| <= 1/5.
/// The fit costs at most 0.00067 ULP in float and 1.5e-05 in double.
template <class V>
NL_INLINE V wide_log_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.999a9ep-2, 0x1.241adp-2, 0x1.e8d4b4p-3);
  } else {
    return horner(x, 0x1.9999999999968p-2, 0x1.2492492498d2dp-2, 0x1.c71c71bc7a508p-3,
                  0x1.745d1bc1d8ac2p-3, 0x1.3b12994ae7639p-3, 0x1.1139fe92293ffp-3,
                  0x1.dad36fe7ab266p-4, 0x1.0174421ce0415p-3);
  }
}

/// (sin(r) - r) / r^3 in z = r^2, for |r| a little past pi / 2.
/// The fit costs at most 0.13 ULP in float and 0.0035 in double.
template <class V>
NL_INLINE V sin_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, -0x1.55554ap-3, 0x1.110e8ep-7, -0x1.9f638cp-13, 0x1.5d0f7p-19);
  } else {
    return horner(x, -0x1.5555555555555p-3, 0x1.11111111110c4p-7, -0x1.a01a01a01479cp-13,
                  0x1.71de3a526e5e9p-19, -0x1.ae6454b9e6148p-26, 0x1.6123c5ab5d061p-33,
                  -0x1.ae4175b1c9cb6p-41, 0x1.87f80c119bddp-49);
  }
}

/// (asin(x) - x) / x^3 in z = x^2, for |x| <= 1/2.
/// The fit costs at most 0.081 ULP in float and 0.13 in double.
template <class V>
NL_INLINE V asin_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.5555c8p-3, 0x1.330206p-4, 0x1.747b72p-5, 0x1.8c415ap-6, 0x1.5959aap-5);
  } else {
    return horner(x, 0x1.555555555539p-3, 0x1.333333336e7fp-4, 0x1.6db6db427c348p-5,
                  0x1.f1c72c3840962p-6, 0x1.6e89f45346ac7p-6, 0x1.1c6be075ee573p-6,
                  0x1.c6fdd9de8e24cp-7, 0x1.8ec25b411fdc4p-7, 0x1.abd4da40e0113p-8,
                  0x1.3ff0e73f314cbp-6, -0x1.09cd46f994486p-6, 0x1.056b6bbc1235fp-5);
  }
}

/// (atan(x) - x) / x^3 in z = x^2, for |x| <= 1.
/// The fit costs at most 0.28 ULP in float and 0.25 in double.
template <class V>
NL_INLINE V atan_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, -0x1.5554dcp-2, 0x1.9978ecp-3, -0x1.230a98p-3, 0x1.b4defep-4, -0x1.3551f4p-4,
                  0x1.61f27p-5, -0x1.0c1de8p-6, 0x1.7eb5b4p-9);
  } else {
    return horner(
        x, -0x1.555555555544bp-2, 0x1.999999998401cp-3, -0x1.2492491f9f571p-3, 0x1.c71c709d954edp-4,
        -0x1.745d022950b9p-4, 0x1.3b12b29c667e6p-4, -0x1.11089aebe3805p-4, 0x1.e17801da8e57bp-5,
        -0x1.ad32689bec3c9p-5, 0x1.7ee308678052ap-5, -0x1.4f430e47e497bp-5, 0x1.1712474fdb358p-5,
        -0x1.a71d2f9aa70dap-6, 0x1.1622af79dd673p-6, -0x1.2ce90489e5686p-7, 0x1.f94d5d5be69aap-9,
        -0x1.3112d9a6564ap-10, 0x1.d3907c8742c99p-13, -0x1.53c214c36a802p-16);
  }
}

/// (sinh(x)^2 - z) / z^2 in z = x^2, as exactly as tanh(x)^2 needs it.
/// The fit costs at most 0.54 ULP in float and 0.77 in double.
template <class V>
NL_INLINE V squared_sinh_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.555532p-2, 0x1.6c1b5cp-5, 0x1.9fc32ap-9, 0x1.2a7dap-13, 0x1.0c5046p-18,
                  0x1.0be016p-23, -0x1.c66eb8p-34, 0x1.067f12p-34);
  } else {
    return horner(
        x, 0x1.555555555557fp-2, 0x1.6c16c16c16274p-5, 0x1.a01a01a03023fp-9, 0x1.27e4fb7617eafp-13,
        0x1.1eed8f19afd59p-18, 0x1.939748579bd9ap-24, 0x1.ae7f5cc642152p-30, 0x1.682670a6f7466p-36,
        0x1.e5505b7a10c23p-43, 0x1.0ca77636012fbp-49, 0x1.f5c2e0c482836p-57, 0x1.7b920dffaa10ap-64,
        0x1.3582a84e2e71ap-71, 0x1.b921e65d2c599p-81, 0x1.f212625acb8d1p-86, -0x1.38a651400452dp-93,
        0x1.4443097c38f92p-100, -0x1.f5da8c8eeb6a8p-109, 0x1.167beaad1ac8p-117);
  }
}

/// (1 / erfcx(a / sqrt(2)) - sqrt(pi / 2) a - 1) / s in s - centre, for s = a / (a + pivot).
/// The fit costs at most 0.28 ULP in float and 0.14 in double.
template <class V>
NL_INLINE V mills_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, -0x1.5dc554p+0, -0x1.17867ep-3, 0x1.c3562p-2, 0x1.a5557ep-2, -0x1.362b06p-2,
                  0x1.5889c2p-1, -0x1.0b5894p+1, 0x1.fa6994p+0, -0x1.37ffbp-1);
  } else {
    return horner(x, -0x1.6f3a86193ca09p+0, 0x1.fe853a8254381p-1, -0x1.1f55ca599a63dp-7,
                  -0x1.a43cc570fc56cp-1, 0x1.3860b3429ea71p-1, 0x1.01d9bf7d5ddb6p-1,
                  -0x1.0c5c16fa54ac5p+0, -0x1.dd3cb0a40ada2p-8, 0x1.52ae6023e83abp+0,
                  -0x1.4c1e0b408c7c1p-1, -0x1.607f6c4bd56bfp+0, 0x1.66065d48c9a13p+0,
                  0x1.28242f843fe05p+0, -0x1.1102d2b3b9d2ep+1, -0x1.4711dd7bff843p-1,
                  0x1.5ad6e670c241fp+1, -0x1.27801b7c55b35p-3, -0x1.7ef0d64ab4b1ap+1,
                  0x1.07a71486075dbp+0, 0x1.750dbffc32d71p+1, -0x1.8e6dca59fd3c3p+0,
                  -0x1.38e23b1fcb228p+1, 0x1.124ca8dab49a6p+0, 0x1.5caa1252a2d9dp+0);
  }
}

/// u / x - 1 in z = x^2, for the u that makes erf(x) = u / sqrt(1 + u^2).
/// The fit costs at most 0.23 ULP in float and 0.24 in double.
template <class V>
NL_INLINE V erf_tangent_remainder(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.06eba6p-3, 0x1.5e6fa2p-2, 0x1.498d1p-4, 0x1.9ea8c4p-7, 0x1.696596p-10,
                  0x1.33a104p-13, 0x1.9b1dc8p-18, 0x1.17265ap-19, -0x1.2b53d2p-23, 0x1.d5a02ap-27);
  } else {
    return horner(x, 0x1.06eba8214db68p-3, 0x1.5e6f7854bf969p-2, 0x1.4992367c915d1p-4,
                  0x1.9e2f7634fa6f2p-7, 0x1.6eaa892c2b1fp-10, 0x1.14a3cd754988ap-13,
                  0x1.97eaccd7beb0ep-17, 0x1.822f2825946cdp-21, 0x1.276636f03b41cp-26,
                  0x1.bb559df249f14p-28, 0x1.2bce8256498d5p-32, -0x1.d677d2a9c7f46p-35,
                  -0x1.a067a8591a906p-36, 0x1.d55ce314a786fp-37, -0x1.d9f84cce53b0ep-39,
                  0x1.456058dd81204p-41, -0x1.50853dd77ce2ap-44, 0x1.1138b3d26f0acp-47,
                  -0x1.627f42f68b9c2p-51, 0x1.71b0ae189cf73p-55, -0x1.3553e8505a5f1p-59,
                  0x1.9bf4b328813cbp-64, -0x1.ae2bdbc3279bap-69, 0x1.57f93990eb635p-74,
                  -0x1.95e5139c38233p-80, 0x1.4c5b57e05d0a2p-86, -0x1.509efdcb6ca38p-93,
                  0x1.3d07e533af2c3p-101);
  }
}

/// (0.5 + a half_erfcx_top(a)) / (1 + a half_erfcx_bottom(a)) is
/// erfcx(a / sqrt(2)) / 2, as exactly as gelu's derivative needs it.
/// The fit costs at most 0.7 ULP in float and 0.019 in double.
template <class V>
NL_INLINE V half_erfcx_top(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.5ade6cp-2, 0x1.b35f9p-4, 0x1.c90e86p-7);
  } else {
    return horner(x, 0x1.825078149de87p-1, 0x1.2123a44454416p-1, 0x1.12f0e1e8b8ac3p-2,
                  0x1.6a12814b33e8cp-4, 0x1.54b99a7b49d8p-6, 0x1.c9cd6c9e09b41p-9,
                  0x1.a86babe4e5049p-12, 0x1.ef994872fddfbp-16, 0x1.18c19ff6b029ep-20);
  }
}
template <class V>
NL_INLINE V half_erfcx_bottom(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.79b144p+0, 0x1.c79064p-1, 0x1.10673p-2, 0x1.1e8536p-5);
  } else {
    return horner(x, 0x1.274950d99fcd7p+1, 0x1.3c2c8f78254b3p+1, 0x1.9ecfa069d94b3p+0,
                  0x1.72407a17d39eap-1, 0x1.d76ad310bf655p-3, 0x1.b34dd15376159p-5,
                  0x1.214fbc27db40fp-7, 0x1.0aa746a43225dp-10, 0x1.36920a23cb4a1p-14,
                  0x1.5fe03aea3677bp-19);
  }
}

/// (0.2 + a tanh_fraction_top(a)) / (1 + a tanh_fraction_bottom(a)) is
/// 1 / (5 + z / (7 + ...)), the rest of tanh(x) = x / (1 + z / (3 + z / (5 + ...))).
/// The fit costs at most 0.0097 ULP in float and 0.018 in double.
template <class V>
NL_INLINE V tanh_fraction_top(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.1a11f8p-7, 0x1.5dcc44p-14, 0x1.514dd8p-23);
  } else {
    return horner(x, 0x1.78656d99049bcp-7, 0x1.c8b2af2591705p-13, 0x1.ed96074c2f2d1p-20,
                  0x1.05db4e8fa5519p-27, 0x1.136e26f4ba35ap-36, 0x1.0d8210f323ab6p-46,
                  0x1.9d9529b154074p-58, 0x1.3fa5dbbdd5e3p-71);
  }
}
template <class V>
NL_INLINE V tanh_fraction_bottom(V x) {
  if constexpr (V::is_single) {
    return horner(x, 0x1.255288p-4, 0x1.38cb1cp-10, 0x1.4cbd7p-18, 0x1.514fa8p-29);
  } else {
    return horner(x, 0x1.6046b4f4aa317p-4, 0x1.2a5bcbfc4eb1ep-9, 0x1.b4d1ec2ce46dcp-16,
                  0x1.387fb35792a19p-23, 0x1.c3c0d4b974ecp-32, 0x1.3f6dbb40bbfcap-41,
                  0x1.8b0ee52fdd5f2p-52, 0x1.4699f54e20559p-64, 0x1.30fbc17573383p-79);
  }
}

}  // namespace nonlin::NL_ISA
