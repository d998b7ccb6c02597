// Runs a contiguous kernel over arrays of any layout and type. What the kernel cannot read or write
// where it lies goes through small buffers that stay in the first-level cache.
#include "cpu/elementwise.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "cpu/access/elements.h"
#include "cpu/access/memory_order.h"
#include "cpu/backend.h"
#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/threads.h"
#include "cpu/sizes.h"

namespace nonlin::cpu {
namespace {

constexpr int64_t kBlock = 1024;
/// So short that the memory is still busy with one piece while the next is in its middle stages.
constexpr int64_t kChainBytes = 2048;
/// Shorter rows are packed together, rather than each paying for a padded tail.
constexpr int64_t kLongRow = 4 * kStep;
constexpr int64_t kMinPerThread = 16384;

/// Intel's cores copy more slowly than AMD's, so a second thread pays earlier.
int64_t min_cheap_per_thread() {
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) return 32768;
#endif
  return 49152;
}

struct alignas(kCacheLine) Buffer {
  char bytes[kBlock * sizeof(double)];
};

/// A kernel with its operands. A missing one is the result of the stage before.
struct Stage {
  ElementwiseKernel kernel;
  Params params;
  int operand_count;
  bool rounds;
  std::optional<Elements> operands[kMaxOperands], out, second_out;
};

/// Takes each piece of the arrays through all the stages before the next piece.
template <int kMaxStages>
class ElementwiseLoop {
 public:
  /// The kernels see every operand in the type `as`.
  ElementwiseLoop(const ArrayView& out, DType as)
      : order_(out), out_data_(out.data), as_(as), size_(out.size()) {}

  void add(const Kernel& kernel, const Link& link) {
    const OpKernels& entry = selected_kernels().elementwise.ops[kernel.op.index];
    Stage& stage = stages_[stage_count_++];
    stage.kernel = entry.passes[int(as_)][int(kernel.pass)];
    require(stage.kernel, "this kernel has no such pass");
    stage.params = kernel.op.params;
    stage.rounds = link.kernel.rounds;
    is_cheap_ = entry.is_cheap && stage_count_ == 1 && kernel.pass == Pass::forward;
    stage.operand_count = entry.reads_nothing ? 0 : operand_count(kernel.pass);
    for (int i = 0; i < stage.operand_count; ++i) {
      const OptionalView& input = link.operands[i];
      require(input || stage_count_ > 1, "the first link needs all its operands");
      if (!input) continue;
      require(compute_type(input->dtype) <= compute_type(as_),
              "an input is wider than the output's compute type");
      add_array(*input, stage.operands[i]);
      in_place_ |=
          input->data == out_data_ || (link.second_out && input->data == link.second_out->data);
    }
    if (link.out) add_array(*link.out, stage.out);
    if (link.second_out) add_array(*link.second_out, stage.second_out);
    // A partial that is not wanted goes to a buffer.
    if (kernel.pass == Pass::partials) unbuffered_ &= link.out && link.second_out;
  }

  void run() {
    unbuffered_ &= row_length_ >= kLongRow;
    // Lines that were just read are already in the cache.
    stream_ = unbuffered_ && !in_place_ && should_stream(size_, array_count_, as_);
    const int parts =
        part_count(size_, is_cheap_ && unbuffered_ ? min_cheap_per_thread() : kMinPerThread);
    parallel_for(ceil_div(size_, kStep), parts, [&](int, int64_t begin, int64_t end) {
      const int64_t last = std::min(end * kStep, size_);
      for (int64_t first = begin * kStep; first < last;) {
        const int64_t count = piece_length(first, last);
        kIsChain&& count > kBlock ? run_long_chain(first, count) : run_piece(first, count);
        first += count;
      }
      if (stream_) finish_streaming();
    });
  }

 private:
  static constexpr bool kIsChain = kMaxStages > 1;

  void add_array(const ArrayView& view, std::optional<Elements>& elements) {
    order_.flatten(view, elements);
    row_length_ = std::min(row_length_, elements->row_length());
    unbuffered_ &= elements->has_plain_rows(as_);
    ++array_count_;
  }

  const Elements& last_out() const { return *stages_[kIsChain ? stage_count_ - 1 : 0].out; }

  int64_t piece_length(int64_t first, int64_t last) const {
    int64_t count = last - first;
    if (row_length_ >= kLongRow) count = std::min(count, row_length_ - first % row_length_);
    if (!unbuffered_) count = std::min(count, kBlock);
    if (count > kBlock) {
      // A short piece first, so that no store of the long one straddles two cache lines.
      const int64_t gap = -uintptr_t(last_out().find(first, 1, as_)) % kCacheLine;
      if (gap != 0) return gap / item_size(as_);
    }
    return count < kStep ? count : count / kStep * kStep;
  }

  void run_piece(int64_t first, int64_t count) const {
    Buffer buffers[kMaxOperands + kIsChain];
    char* const result = buffers[kIsChain ? kMaxOperands : 0].bytes;
    const bool whole = count >= kStep;
    const void* carried = nullptr;
    for (const Stage& stage : std::span(stages_, kIsChain ? stage_count_ : 1)) {
      const bool is_last = &stage == &stages_[stage_count_ - 1];
      void* destination = stage.out && whole ? stage.out->find(first, count, as_) : nullptr;
      ElementwiseRun run{.inputs = {},
                         .out = destination ? destination : result,
                         .count = whole ? count : kStep,
                         .stream = false,
                         .prefetch = stream_};
      run.stream = stream_ && is_last && destination && uintptr_t(run.out) % kCacheLine == 0;
      void* second =
          stage.second_out && whole ? stage.second_out->find(first, count, as_) : nullptr;
      run.second_out = second ? second : buffers[1].bytes;
      for (int i = 0; i < stage.operand_count; ++i) {
        const std::optional<Elements>& input = stage.operands[i];
        run.inputs[i] = !input ? carried : whole ? input->find(first, count, as_) : nullptr;
        if (run.inputs[i]) continue;
        if (!whole) std::memset(buffers[i].bytes, 0, kStep * item_size(as_));
        input->copy_to(buffers[i].bytes, as_, first, count);
        run.inputs[i] = buffers[i].bytes;
      }
      stage.kernel(stage.params, run);
      if (stage.out && !destination) stage.out->copy_from(result, as_, first, count);
      if (stage.second_out && !second)
        stage.second_out->copy_from(run.second_out, as_, first, count);
      if (!is_last && stage.rounds)
        round_to(last_out().dtype(), reinterpret_cast<float*>(result), count);
      carried = run.out;
    }
  }

  /// Where no operand needs a buffer, the addresses only have to move along.
  void run_long_chain(int64_t first, int64_t count) const {
    Buffer carried;
    ElementwiseRun runs[kMaxStages];
    for (int s = 0; s < stage_count_; ++s) {
      const bool is_last = s == stage_count_ - 1;
      void* out = stages_[s].out ? stages_[s].out->find(first, count, as_) : carried.bytes;
      runs[s] = {
          .inputs = {}, .out = out, .count = 0, .stream = stream_ && is_last, .prefetch = false};
      for (int i = 0; i < stages_[s].operand_count; ++i) {
        const std::optional<Elements>& input = stages_[s].operands[i];
        runs[s].inputs[i] = input ? input->find(first, count, as_) : runs[s - 1].out;
        runs[s].prefetch |= stream_ && input;
      }
    }
    const int64_t block = kChainBytes / item_size(as_);
    const auto advance = [&]<class T>(T*& data) {
      if (data && data != carried.bytes) data = reinterpret_cast<T*>(uintptr_t(data) + kChainBytes);
    };
    for (; count > 0; count -= block) {
      for (int s = 0; s < stage_count_; ++s) {
        runs[s].count = std::min(block, count);
        stages_[s].kernel(stages_[s].params, runs[s]);
        for (const void*& input : runs[s].inputs) advance(input);
        advance(runs[s].out);
      }
    }
  }

  const MemoryOrder order_;
  const void* const out_data_;
  const DType as_;
  const int64_t size_;
  Stage stages_[kMaxStages];
  int stage_count_ = 0, array_count_ = 0;
  int64_t row_length_ = std::numeric_limits<int64_t>::max();
  bool unbuffered_ = true, is_cheap_, in_place_ = false, stream_ = false;
};

/// For a single link. The kernel is its own, with any output ends.
void run_alone(const Kernel& kernel, const Link& link) {
  const ArrayView& out = link.out ? *link.out : *link.second_out;
  const auto& passes = selected_kernels().elementwise.ops[kernel.op.index].passes;
  const bool needs_no_conversion =
      is_half(out.dtype) && passes[int(out.dtype)][int(kernel.pass)] &&
      std::ranges::all_of(link.operands, [&](const OptionalView& input) {
        return !input || input->dtype == out.dtype;
      });
  ElementwiseLoop<1> loop(out, needs_no_conversion ? out.dtype : compute_type(out.dtype));
  loop.add(kernel, link);
  loop.run();
}

}  // namespace

ElementwiseOp with_output_ends(ElementwiseOp op, DType y_type) {
  op.params.y_type = y_type;
  op.params.y_low = op.params.y_high = std::numeric_limits<double>::quiet_NaN();
  const bool is_clamp = selected_kernels().elementwise.ops[op.index].needs_output_ends;
  if (!is_clamp || std::isinf(op.params[0])) return op;

  if (!is_float(y_type)) y_type = DType::float64;
  float beyond[] = {-std::numeric_limits<float>::infinity(),
                    std::numeric_limits<float>::infinity()};
  double stored[2], ends[2];
  const int64_t length = 2, x_stride = sizeof(float), y_stride = item_size(y_type);
  const ArrayView x{beyond, DType::float32, {&length, 1}, {&x_stride, 1}};
  const ArrayView y{stored, y_type, {&length, 1}, {&y_stride, 1}};
  run_elementwise({op, Pass::forward}, {&x, 1}, y);
  Elements(y).copy_to(ends, 0, 2);
  op.params.y_low = ends[0];
  op.params.y_high = ends[1];
  return op;
}

void run_elementwise(const Kernel& kernel, std::span<const ArrayView> inputs,
                     const ArrayView& out) {
  run_alone(kernel, link_of(kernel, inputs, out));
}

void run_on_few(const Kernel& kernel, DType dtype, const void* const* inputs, void* out,
                int64_t count) {
  const DefaultFloatMode mode;
  const auto run = [&](const ElementwiseRun& part) {
    const OpKernels& entry = selected_kernels().elementwise.ops[kernel.op.index];
    entry.passes[int(dtype)][int(kernel.pass)](kernel.op.params, part);
  };
  const int64_t whole = count / kStep * kStep, size = item_size(dtype);
  if (whole > 0) run({{inputs[0], inputs[1]}, out, whole, false, false});
  if (whole == count) return;
  alignas(kCacheLine) double padded[2][kStep];
  for (int i = 0; i < operand_count(kernel.pass); ++i) {
    std::memset(padded[i], 0, kStep * size);
    std::memcpy(padded[i], static_cast<const char*>(inputs[i]) + whole * size,
                (count - whole) * size);
  }
  run({{padded[0], padded[1]}, padded[0], kStep, false, false});
  std::memcpy(static_cast<char*>(out) + whole * size, padded[0], (count - whole) * size);
}

void CpuBackend::elementwise(std::span<const Link> links) const {
  const ArrayView& out = checked_output(links);
  const auto kernel_of = [&](const Link& link) {
    const auto& [op, pass, rounds] = link.kernel;
    return Kernel{is_from_y(pass) ? with_output_ends(op, link.operands[0].value_or(out).dtype) : op,
                  pass, rounds};
  };
  if (links.size() == 1) return run_alone(kernel_of(links[0]), links[0]);
  ElementwiseLoop<kMaxLinks> loop(out, compute_type(out.dtype));
  for (const Link& link : links) loop.add(kernel_of(link), link);
  loop.run();
}

}  // namespace nonlin::cpu
