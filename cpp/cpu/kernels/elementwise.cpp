#include "cpu/kernels/elementwise.h"

#include "cpu/kernels/storage.h"
#include "cpu/kernels/tabulated.h"
#include "ops/all.h"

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

template <template <class> class Function, class V, Pass kPass, class Storage>
void run_pass(const Params& params, const ElementwiseRun& given);

/// AVX-512 computes twice as much at a time, from tables that fit into its registers.
template <class Op, class V, Pass kPass, class Storage>
constexpr bool kIsTabulated =
    Storage::kItemSize == 2 && !V::has_lookup && kSuitsTable<Op, V> && kPass != Pass::first_from_y;

/// Runs a float32 kernel on every 16-bit value, with ones for its other operands.
template <class V, class Storage>
__attribute__((noinline)) void fill_tables(ElementwiseKernel kernel, float* first, float* second) {
  constexpr int kPiece = 4 * cpu::kStep;
  uint16_t indices[kPiece];
  float x[kPiece], ones[kPiece], in_lanes[V::size];
  for (float& one : ones) one = 1;
  for (int begin = 0; begin < kTableSize; begin += kPiece) {
    for (int i = 0; i < kPiece; ++i) indices[i] = begin + i;
    for (int at = 0; at < kPiece; at += V::size) {
      Storage::load(reinterpret_cast<const char*>(indices + at)).store(in_lanes);
      for (int lane = 0; lane < V::size; ++lane) x[at + Storage::element(lane)] = in_lanes[lane];
    }
    kernel({}, {{x, ones, ones}, first + begin, kPiece, false, false, second + begin});
  }
}

/// The results of a pass. Threads that meet an empty table each fill it with the same numbers,
/// since a lock that one of them held would outlast a fork.
template <template <class> class Function, class V, Pass kPass, class Storage>
const float* tables() {
  constexpr int kLast = kPass == Pass::partials ? kTableSize : 0;
  static float results[kLast + kTableSize];
  static bool is_filled;
  if (!__atomic_load_n(&is_filled, __ATOMIC_ACQUIRE)) {
    fill_tables<V, Storage>(run_pass<Function, V, kPass, Plain<V>>, results, results + kLast);
    __atomic_store_n(&is_filled, true, __ATOMIC_RELEASE);
  }
  return results;
}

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
  [[maybe_unused]] const float* table = nullptr;
  if constexpr (kIsTabulated<Op, V, kPass, Storage>) {
    table = tables<Function, V, kPass == Pass::first_checked ? Pass::first : kPass, Storage>();
  }
  const auto compute = [&](int64_t at, bool streams) NL_LAMBDA {
    const auto load = [&](int operand) NL_LAMBDA {
      return Storage::load(static_cast<const char*>(run.inputs[operand]) + at);
    };
    const auto store_one = [&](void* out, V values, bool past_caches) NL_LAMBDA {
      if (__builtin_expect(flushes, false)) values = flushed(values, V(least));
      Storage::store(static_cast<char*>(out) + at, values, past_caches);
    };
    const auto store = [&](auto result) NL_LAMBDA {
      if constexpr (kPass == Pass::partials) {
        store_one(run.out, result.first.template as<V>(), streams);
        // Two streams at once have taken an AMD EPYC 1.6 to 5 times as long.
        store_one(run.second_out, result.second.template as<V>(), false);
      } else {
        store_one(run.out, result.template as<V>(), streams);
      }
    };
    if constexpr (kIsTabulated<Op, V, kPass, Storage>) {
      const char* x = static_cast<const char*>(run.inputs[kOperandOfX<kPass>]) + at;
      const float* values = kPass == Pass::partials ? table + kTableSize : table;
      store(evaluate<kPass, V>(tabulated<V, Storage>(op, x, values, table), load, tolerance));
    } else {
      if constexpr (kHasModerateWay<Op, V, kPass>) {
        if (__builtin_expect(all(is_moderate<kPass>(op, load(kOperandOfX<kPass>))), true)) {
          using M = Vec<Moderate<typename V::Scalar>>;
          // Not built anew, since the parameters make no promise.
          Function<M> unguarded = __builtin_bit_cast(Function<M>, op);
          return store(evaluate<kPass, M>(
              unguarded, [&](int i) NL_LAMBDA { return load(i).template as<M>(); }, tolerance));
        }
      }
      store(evaluate<kPass, V>(op, load, tolerance));
    }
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
