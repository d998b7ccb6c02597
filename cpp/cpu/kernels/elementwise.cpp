#include "cpu/kernels/elementwise.h"

#include "ops/all.h"
#include "simd/half.h"

namespace nonlin::NL_ISA {
namespace {

using cpu::ElementwiseKernel;
using cpu::ElementwiseRun;

constexpr int kPageBytes = 4096;

template <int kBytes>
NL_INLINE void prefetch(const void* array, int64_t offset) {
#pragma GCC unroll 8
  for (int line = 0; line < kBytes; line += cpu::kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(array) + offset + line));
  }
}

/// A piecewise linear function takes so few instructions that the loop's own would count.
template <class Op, class V>
constexpr bool kIsCheap = requires {
  Op::is_cheap;
} || !(requires(Op op, V x) { op.second(x); } || kHasPass<Pass::partials, Op, V>);

/// To keep the build short, the rarer passes and the portable path have only their general kernel.
template <Pass kPass>
constexpr bool kIsTuned = kInterleave > 1 && !is_second(kPass) && kPass != Pass::ternary;

template <class Op, class V, Pass kPass>
constexpr bool kHasModerateWay =
    kIsTuned<kPass> && !V::has_exponent_instructions && kMayBeModerate<kPass, Op, V>;

/// How a kernel's vectors lie in memory: as they are, or in a 16-bit type.
template <class V>
struct Plain {
  static constexpr int kItemSize = sizeof(typename V::Scalar);
  static NL_INLINE V load(const char* from) { return V::load(from); }
  static NL_INLINE void store(char* to, V values, bool streams) {
    streams ? values.stream(to) : values.store(to);
  }
};

template <class V>
struct Float16s {
  static constexpr int kItemSize = 2;
  static NL_INLINE V load(const char* from) {
    return V::generate([&](int i) NL_LAMBDA { return Float16::load(from + i * 2 * V::width); });
  }
  static NL_INLINE void store(char* to, V values, bool streams) {
    constexpr int kBytes = 2 * V::width;
    if (streams) {
      values.for_each_register([&](int i, Floats x)
                                   NL_LAMBDA { Float16::stream(to + i * kBytes, x); });
    } else {
      values.for_each_register([&](int i, Floats x)
                                   NL_LAMBDA { Float16::store(to + i * kBytes, x); });
    }
  }
};

/// The lanes are not in the elements' order, which no elementwise function can tell.
template <class V>
struct BFloat16s {
  using Pairs = Vec<float, V::registers / 2>;
  static constexpr int kItemSize = 2;
  static NL_INLINE V load(const char* from) {
    Pairs pairs = Pairs::load(from);
    return V::generate(
        [&](int i) NL_LAMBDA { return BFloat16Pairs::widen(Floats::of(pairs.r[i / 2]), i % 2); });
  }
  static NL_INLINE void store(char* to, V values, bool streams) {
    Pairs pairs = Pairs::generate([&](int i) NL_LAMBDA {
      return BFloat16Pairs::narrow(Floats::of(values.r[2 * i]), Floats::of(values.r[2 * i + 1]));
    });
    Plain<Pairs>::store(to, pairs, streams);
  }
};

template <template <class> class Function, class V, Pass kPass, class Storage>
void run_pass(const Params& params, const ElementwiseRun& given) {
  using Op = Function<V>;
  constexpr bool kIsPlain = std::is_same_v<Storage, Plain<V>>;
  constexpr int kOperands = requires { Op::reads_nothing; } ? 0 : operand_count(kPass);
  constexpr int kGroup = !kIsCheap<Op, V> || !kIsPlain ? 1 : sizeof(V) <= 64 ? 4 : 256 / sizeof(V);
  constexpr int kBytes = V::size * Storage::kItemSize, kGroupBytes = kGroup * kBytes;
  static_assert(cpu::kStep % (kGroup * V::size) == 0);
  if constexpr (std::is_same_v<Op, Identity<V>> && !std::is_same_v<Storage, Float16s<V>>) {
    // The C library can overwrite a cache line without reading it first.
    if (!given.prefetch && !given.stream && params.flush_below == 0) {
      return void(memmove(given.out, given.inputs[0], given.count * Storage::kItemSize));
    }
  }
  Op op = make_op<Op>(params);
  const ElementwiseRun run = given;  // A copy, which the stores cannot alias.
  // By its bits, or the compiler would compare floats in each round. float16 is never flushed.
  const bool flushes = !std::is_same_v<Storage, Float16s<V>> &&
                       __builtin_bit_cast(uint64_t, params.flush_below) != 0;
  const typename V::Scalar least = params.flush_below;
  const auto tolerance = Tolerance<typename V::Scalar>::of(params.y_type);
  const auto compute = [&](int64_t at, bool streams) NL_LAMBDA {
    const auto load = [&](int operand) NL_LAMBDA {
      return Storage::load(static_cast<const char*>(run.inputs[operand]) + at);
    };
    const auto store_one = [&](void* out, V values) NL_LAMBDA {
      if (__builtin_expect(flushes, false)) values = flushed(values, V(least));
      Storage::store(static_cast<char*>(out) + at, values, streams);
    };
    const auto store = [&](auto result) NL_LAMBDA {
      if constexpr (kPass == Pass::partials) {
        store_one(run.out, result.first.template as<V>());
        store_one(run.second_out, result.second.template as<V>());
      } else {
        store_one(run.out, result.template as<V>());
      }
    };
    if constexpr (kHasModerateWay<Op, V, kPass>) {
      if (__builtin_expect(all(op.moderate(load(kModerateOperand<kPass>))), true)) {
        using M = Vec<Moderate<typename V::Scalar>>;
        // Not built anew, since the parameters make no promise.
        Function<M> unguarded = __builtin_bit_cast(Function<M>, op);
        return store(evaluate<kPass, M>(
            unguarded, [&](int i) NL_LAMBDA { return load(i).template as<M>(); }, tolerance));
      }
    }
    store(evaluate<kPass, V>(op, load, tolerance));
  };
  for (int64_t at = 0; at < run.count * Storage::kItemSize; at += kGroupBytes) {
    if (run.prefetch) {
      // The hardware's own prefetching stops at the end of each page.
#pragma GCC unroll 3
      for (int operand = 0; operand < kOperands; ++operand) {
        prefetch<kGroupBytes>(run.inputs[operand], at + kPageBytes);
      }
    }
    if constexpr (kGroup == 1) {
      compute(at, run.stream);
    } else if (run.stream) {
#pragma GCC unroll 4
      for (int i = 0; i < kGroupBytes; i += kBytes) compute(at + i, true);
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < kGroupBytes; i += kBytes) compute(at + i, false);
    }
  }
}

/// Without a kernel of its own, 16-bit data is converted apart.
template <template <class> class Op, class V, Pass kPass, template <class> class Storage = Plain>
constexpr ElementwiseKernel kernel() {
  constexpr bool kIsPlain = std::is_same_v<Storage<V>, Plain<V>>;
  if constexpr (kHasPass<kPass, Op<V>, V> && (kIsPlain || kIsTuned<kPass>)) {
    return run_pass<Op, V, kPass, Storage<V>>;
  } else {
    return nullptr;
  }
}

template <template <class> class Op, int... kPasses>
constexpr cpu::OpKernels op_kernels(std::integer_sequence<int, kPasses...>) {
  using Single = Vec<float>;
  using Double = Vec<double>;
  return {{{kernel<Op, Single, Pass(kPasses), Float16s>()...},
           {kernel<Op, Single, Pass(kPasses), BFloat16s>()...},
           {kernel<Op, Single, Pass(kPasses)>()...},
           {kernel<Op, Double, Pass(kPasses)>()...}},
          requires { Op<Single>::needs_output_ends; },
          kIsCheap<Op<Single>, Single>,
          requires { Op<Single>::reads_nothing; }};
}

}  // namespace

#define NL_OP_KERNELS(name, Op) op_kernels<Op>(std::make_integer_sequence<int, kPassCount>()),
extern constinit const cpu::ElementwiseKernels elementwise_kernels = {
    {NL_FOR_EACH_OP(NL_OP_KERNELS)}};

}  // namespace nonlin::NL_ISA
