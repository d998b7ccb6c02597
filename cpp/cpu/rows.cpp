// Backend::rows. The loop and the kernels see to the elements, and this to what each row has one
// of: its label, its value and the gradient for that.
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <stdexcept>

#include "core/mean_scale.h"
#include "cpu/access/row_loop.h"
#include "cpu/backend.h"
#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/isa.h"
#include "math/unbounded.h"
#include "ops/rows/list.h"

namespace nonlin::cpu {
namespace {

template <class T>
class RowRun {
 public:
  explicit RowRun(const RowCall& call)
      : call_(call),
        params_(call.params),
        kernel_(selected_kernels().rows[call.op]->of<T>()),
        layout_(call.x, call.row_rank, needs_of(kernel_)),
        is_reduced_(call.reduction != Reduction::none),
        weights_(call.weights ? 1 : 0, layout_.length),
        shared_{shared_aux_row(0), shared_aux_row(1), shared_aux_row(2)},
        arrays_(tiled_arrays()),
        loop_(layout_, arrays_, kernel_, params_),
        group_labels_(call.labels ? loop_.slots() : 0, layout_.group_rows),
        group_totals_(is_reduced_ ? 1 : 0, layout_.groups) {
    kernel_.traits.check(call);
    require((kernel_.has_result || !call.out) && (kernel_.has_value || !call.values) &&
                (kernel_.has_batch_sums || !call.has_batch_sums()),
            "this op has no such output");
    if (call.weights) Elements(*call.weights).copy_to(weights_[0], 0, layout_.length);
    if (call.labels) labels_.emplace(*call.labels);
    if (call.values) values_.emplace(*call.values);
    if (call.dvalues) dvalues_.emplace(*call.dvalues);
    if (call.moments) moments_.emplace(*call.moments);
    if (call.known_moments) known_moments_.emplace(*call.known_moments);
  }

  void run() {
    Unbounded count = labels_ ? checked_weight_of_labels() : double(layout_.rows);
    if (!call_.values && !call_.out && !call_.has_batch_sums()) return;
    if (call_.reduction == Reduction::divisor) {
      const T value = T(double(count));
      return values_->write(0, 1, &value);
    }
    if (call_.reduction == Reduction::mean) scale_mean(count);
    loop_.run(*this);
    for (int i = 0; i < kBatchSums; ++i) {
      if (call_.batch_sums[i]) add_up_slabs(loop_.slab_sums(i), *call_.batch_sums[i]);
    }
    if (has_overflowed_) {
      RowCall again = call_;
      again.out = {}, again.params.may_overflow = true;
      return RowRun(again).run();
    }
    if (!values_ || !is_reduced_) return;
    const Unbounded total = sum_of(layout_.groups, [&](int64_t i) { return group_totals_[0][i]; });
    const T value =
        divisor_ == 0 ? std::numeric_limits<T>::quiet_NaN() : T(double(total / divisor_));
    values_->write(0, 1, &value);
  }

  /// A row's known sums go to its first block, and the other blocks add nothing to them.
  void before_sums(RowTile<T>& tile, const TileOrigin& origin) const {
    if (!moments_ && !known_moments_) return;
    tile.knows_moments = bool(known_moments_);
    for_each_moment(origin, [&](RowField which, int64_t first) {
      if (known_moments_ && (which < kSums || origin.along == 0)) {
        known_moments_->copy_to(field(tile, which), first, tile.rows);
      } else if (which >= kSums) {
        std::fill_n(field(tile, which), tile.rows, 0);
      }
    });
  }

  /// Fills in the fields that finish() reads.
  void before_finish(const RowTile<T>& tile, const TileOrigin& origin) const {
    if (!kernel_.has_value && !dvalues_) return;
    std::fill(field(tile, kDvalue), field(tile, kValue), 0);
    if (dvalues_) {
      T* dvalues = field(tile, kDvalue);
      dvalues_->copy_to(dvalues, is_reduced_ ? 0 : origin.row, is_reduced_ ? 1 : tile.rows);
      if (is_reduced_) std::fill_n(dvalues, tile.rows, T(dvalues[0] / divisor_));
    }
    if (labels_) find_labels(tile, origin);
  }

  void after_finish(const RowTile<T>& tile, const TileOrigin& origin) const {
    if (moments_) {
      for_each_moment(origin, [&](RowField which, int64_t first) {
        moments_->write(first, tile.rows, field(tile, which));
      });
    }
    if (!values_) return;
    const T* values = field(tile, kValue);
    if (kernel_.traits.has_shrunk_sum && !params_.may_overflow && !are_finite(values, tile.rows))
      has_overflowed_ = true;
    if (!is_reduced_) return values_->write(origin.row, tile.rows, values);
    group_totals_[0][origin.group] = sum_of(tile.rows, [&](int64_t row) { return values[row]; });
  }

  void after_result(RowTile<T> tile, TileOrigin origin) const {
    if (!labels_) return;
    const int64_t* labels = group_labels_[origin.slot];
    const T* at_label = field(tile, kAtLabel);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const uint64_t i = labels[row] - origin.along;
      if (i < uint64_t(tile.length)) tile.out[offset_in(tile, row, i)] = at_label[row];
    }
  }

 private:
  static RowLayout::Needs needs_of(const RowKernel<T>& kernel) {
    return {.is_local = kernel.traits.is_local,
            .is_light = kernel.is_light,
            .converts_halves = kernel.least_halves > 0,
            .takes_runs = kernel.overlaps && !kernel.traits.is_value_gradient};
  }

  void scale_mean(Unbounded total_weight) {
    const MeanScale scale = scale_of_mean(double(total_weight), labels_ && call_.weights);
    for (double& parameter : params_.values) parameter *= scale.of_parameters;
    if (call_.weights && scale.of_weights != 1) {
      for (T& weight : std::span(weights_[0], layout_.length)) weight *= T(scale.of_weights);
    }
    divisor_ = double(total_weight * scale.of_weights * scale.of_parameters);
  }

  /// Calls visit(its field, where the tile's rows start in the array of moments).
  void for_each_moment(const TileOrigin& origin, auto visit) const {
    const unsigned sums = kernel_.traits.moment_sums;
    const int fields[kMoments] = {kScale, kShift, kSums + std::countr_zero(sums),
                                  kSums + int(std::bit_width(sums)) - 1};
    for (int i = 0; i < kMoments; ++i) visit(RowField(fields[i]), i * layout_.rows + origin.row);
  }

  static bool are_finite(const T* values, int64_t count) {
    int others = 0;
#pragma omp simd reduction(| : others)
    for (int64_t i = 0; i < count; ++i)
      others |= !(std::abs(values[i]) <= std::numeric_limits<T>::max());
    return !others;
  }

  /// In four chains, since one would wait for each addition. Floats need no compensation.
  static double plain_sum_of(int64_t count, auto term) {
    struct Chain {
      double sum = 0, lost = 0;
      void add(double x) {
        const double next = sum + x;
        if (sizeof(T) == 8) lost += x - (next - sum);
        sum = next;
      }
    } a, b, c, d;
    int64_t i = 0;
    for (; i + 4 <= count; i += 4)
      a.add(term(i)), b.add(term(i + 1)), c.add(term(i + 2)), d.add(term(i + 3));
    for (; i < count; ++i) a.add(term(i));
    const double sum = (a.sum + b.sum) + (c.sum + d.sum);
    return std::isfinite(sum) ? sum + ((a.lost + b.lost) + (c.lost + d.lost)) : sum;
  }

  static Unbounded sum_of(int64_t count, auto term) {
    const double sum = plain_sum_of(count, [&](int64_t i) { return double(term(i)); });
    if (std::isfinite(sum)) return sum;
    return {plain_sum_of(count, [&](int64_t i) { return double(term(i) * 0x1p-64); }), 64};
  }

  static T* field(const RowTile<T>& tile, RowField which) {
    return tile.fields + which * tile.pitch;
  }

  static int64_t offset_in(const RowTile<T>& tile, int64_t row, int64_t i) {
    return row * (tile.columns ? 1 : tile.stride) + i * (tile.columns ? tile.stride : 1);
  }

  /// Works on copies of all that it reads, which the stores could otherwise alias.
  void find_labels(RowTile<T> tile, TileOrigin origin) const {
    int64_t* labels = group_labels_[origin.slot];
    labels_->copy_to(labels, origin.row, tile.rows);
    const int64_t ignore_index = call_.ignore_index, length = layout_.length;
    const T* weights = weights_[0];
    T *label_x = field(tile, kLabelX), *label_weight = field(tile, kLabelWeight);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t label = labels[row];
      // The range is checked again, since another thread may have changed the labels.
      if (label == ignore_index || uint64_t(label) >= uint64_t(length)) [[unlikely]] {
        labels[row] = -1;
        field(tile, kIsIgnored)[row] = 1;
        continue;
      }
      label_weight[row] = weights ? weights[label] : 1;
      if (tile.length == length) [[likely]] {
        label_x[row] = tile.x[offset_in(tile, row, label)];
      } else {
        arrays_.x.copy_to(label_x + row, layout_.index(origin.row + row, label), 1);
      }
    }
  }

  /// Whether the kernel can take one packed row for all. Several places in a vector would not do.
  bool can_share() const { return layout_.kind != TileKind::narrow; }

  /// The auxiliary input's one row, if it repeats that and is short enough to copy.
  Scratch<T> shared_aux_row(int which) const {
    constexpr int64_t kLongestShared = 65536;
    const OptionalView& aux_input = call_.aux[which];
    bool is_shared =
        aux_input && can_share() && layout_.rows > 1 && layout_.length <= kLongestShared;
    for (int axis = 0; is_shared && axis < aux_input->rank() - call_.row_rank; ++axis) {
      is_shared = aux_input->strides[axis] == 0 || aux_input->shape[axis] == 1;
    }
    Scratch<T> row(is_shared, layout_.length);
    if (is_shared) Elements(*aux_input).copy_to(row[0], 0, layout_.length);
    return row;
  }

  typename RowLoop<T>::Arrays tiled_arrays() const {
    const ArrayView& x = call_.x;
    typename RowLoop<T>::Arrays arrays(layout_, x);
    if (call_.other) arrays.other = layout_.flattened(*call_.other);
    if (call_.out) arrays.out = layout_.flattened(*call_.out);
    for (int i = 0; i < kMaxAux; ++i) {
      arrays.shared_aux[i] = shared_[i][0];
      if (call_.aux[i] && !shared_[i][0]) arrays.aux[i] = layout_.flattened(*call_.aux[i]);
    }
    for (int i = 0; i < kBatchSums; ++i) arrays.has_batch_sums[i] = bool(call_.batch_sums[i]);
    if (!call_.weights || kernel_.traits.aux_count == 0) return arrays;
    if (can_share()) {
      arrays.shared_aux[0] = weights_[0];
      return arrays;
    }
    int64_t strides[kMaxRank] = {};
    for (int axis = x.rank() - call_.row_rank; axis < x.rank(); ++axis) {
      strides[axis] = sizeof(T) * x.size_of_axes(axis + 1, x.rank());
    }
    arrays.aux[0] =
        layout_.flattened({weights_[0], kTypeOf<T>, x.shape, {strides, x.shape.size()}});
    return arrays;
  }

  void add_up_slabs(const Scratch<T>& slabs, const ArrayView& sums) const {
    if (loop_.slabs() == 1) return Elements(sums).write(0, layout_.length, slabs[0]);
    const int64_t shape[] = {layout_.length, loop_.slabs()};
    const int64_t strides[] = {sizeof(T), slabs.pitch() * int64_t(sizeof(T))};
    backend().rows(sum_of_last_axis({slabs[0], kTypeOf<T>, shape, strides}, sums));
  }

  Unbounded checked_weight_of_labels() const {
    constexpr int64_t kRun = 1024;
    const T* weights = weights_[0];
    return sum_of(ceil_div(layout_.rows, kRun), [&](int64_t run) {
      int64_t buffer[kRun], kept = 0, row = run * kRun;
      const int64_t count = std::min(kRun, layout_.rows - row);
      for (int64_t label : std::span(labels_->read(row, count, buffer), count)) {
        if (label == call_.ignore_index) [[unlikely]]
          continue;
        if (uint64_t(label) >= uint64_t(layout_.length))
          throw std::out_of_range("a label is no class");
        buffer[kept++] = label;
      }
      return weights ? sum_of(kept, [&](int64_t i) { return weights[buffer[i]]; }) : double(kept);
    });
  }

  const RowCall& call_;
  Params params_;
  const RowKernel<T>& kernel_;
  const RowLayout layout_;
  const bool is_reduced_;
  const Scratch<T> weights_, shared_[kMaxAux];
  const typename RowLoop<T>::Arrays arrays_;
  const RowLoop<T> loop_;
  const Scratch<int64_t> group_labels_;
  const Scratch<Unbounded> group_totals_;
  std::optional<Elements> labels_, values_, dvalues_, moments_, known_moments_;
  double divisor_ = 1;
  mutable std::atomic<bool> has_overflowed_ = false;
};

}  // namespace

void CpuBackend::rows(const RowCall& call) const {
  require(0 <= call.op && call.op < kRowOpCount, "there is no such kernel");
  if (!call.check()) return;
  const DefaultFloatMode mode;
  call.is_in_double() ? RowRun<double>(call).run() : RowRun<float>(call).run();
}

}  // namespace nonlin::cpu
