// Backend::rows. The loop and the kernels see to the elements, and this to what each row has one
// of: its label, its value and the gradient for that.
#include <limits>
#include <stdexcept>

#include "cpu/access/row_loop.h"
#include "cpu/backend.h"
#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/isa.h"
#include "ops/rows/list.h"

namespace nonlin::cpu {
namespace {

template <class T>
class RowRun {
 public:
  explicit RowRun(const RowCall& call)
      : call_(call),
        kernel_(selected_kernels().rows[call.op]->of<T>()),
        layout_(call.x, call.row_rank, kernel_.traits.is_local),
        is_reduced_(call.reduction != Reduction::none),
        weights_(call.weights ? 1 : 0, layout_.length),
        shared_{shared_side(0), shared_side(1), shared_side(2)},
        arrays_(tiled_arrays()),
        loop_(layout_, arrays_, kernel_, call.params),
        group_labels_(call.labels ? loop_.slots() : 0, layout_.group_rows),
        group_totals_(is_reduced_ ? 1 : 0, layout_.groups) {
    kernel_.traits.check(call);
    require((kernel_.has_result || !call.out) && (kernel_.has_value || !call.values) &&
                (kernel_.has_place_sums || !call.has_place_sums()),
            "this op has no such output");
    if (call.weights) Elements(*call.weights).copy_to(weights_[0], 0, layout_.length);
    if (call.labels) labels_.emplace(*call.labels);
    if (call.values) values_.emplace(*call.values);
    if (call.dvalues) dvalues_.emplace(*call.dvalues);
  }

  void run() {
    const Precise count = labels_ ? checked_weight_of_labels() : layout_.rows;
    if (!call_.values && !call_.out && !call_.has_place_sums()) return;
    if (call_.reduction == Reduction::divisor) {
      const T value = T(count);
      return values_->write(0, 1, &value);
    }
    divisor_ = call_.reduction == Reduction::mean ? double(count) : 1;
    loop_.run(*this);
    for (int i = 0; i < kPlaceSums; ++i) {
      if (call_.place_sums[i]) add_up_slabs(loop_.slab_sums(i), *call_.place_sums[i]);
    }
    if (!values_ || !is_reduced_) return;
    Precise total = 0;
    for (int64_t group = 0; group < layout_.groups; ++group) total += group_totals_[0][group];
    const T value = divisor_ == 0 ? std::numeric_limits<T>::quiet_NaN() : T(total / divisor_);
    values_->write(0, 1, &value);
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
    if (!values_) return;
    const T* values = field(tile, kValue);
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
  /// For sums that are too few to vectorize.
  using Precise = std::conditional_t<sizeof(T) == 4, double, long double>;

  /// In four chains, since one would wait for each addition.
  static Precise sum_of(int64_t count, auto term) {
    Precise a = 0, b = 0, c = 0, d = 0;
    int64_t i = 0;
    for (; i + 4 <= count; i += 4)
      a += term(i), b += term(i + 1), c += term(i + 2), d += term(i + 3);
    for (; i < count; ++i) a += term(i);
    return (a + b) + (c + d);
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

  /// The side's one row, if it repeats that and is short enough to copy.
  Scratch<T> shared_side(int which) const {
    constexpr int64_t kLongestShared = 65536;
    const OptionalView& side = call_.sides[which];
    bool is_shared = side && can_share() && layout_.rows > 1 && layout_.length <= kLongestShared;
    for (int axis = 0; is_shared && axis < side->rank() - call_.row_rank; ++axis) {
      is_shared = side->strides[axis] == 0 || side->shape[axis] == 1;
    }
    Scratch<T> row(is_shared, layout_.length);
    if (is_shared) Elements(*side).copy_to(row[0], 0, layout_.length);
    return row;
  }

  typename RowLoop<T>::Arrays tiled_arrays() const {
    const ArrayView& x = call_.x;
    typename RowLoop<T>::Arrays arrays{layout_.flattened(x), {}, {}, {}, {}, {}};
    if (call_.other) arrays.other = layout_.flattened(*call_.other);
    if (call_.out) arrays.out = layout_.flattened(*call_.out);
    for (int i = 0; i < kMaxSides; ++i) {
      arrays.shared_sides[i] = shared_[i][0];
      if (call_.sides[i] && !shared_[i][0]) arrays.sides[i] = layout_.flattened(*call_.sides[i]);
    }
    for (int i = 0; i < kPlaceSums; ++i) arrays.has_place_sums[i] = bool(call_.place_sums[i]);
    if (!call_.weights || kernel_.traits.sides == 0) return arrays;
    if (can_share()) return arrays.shared_sides[0] = weights_[0], arrays;
    int64_t strides[kMaxRank] = {};
    for (int axis = x.rank() - call_.row_rank; axis < x.rank(); ++axis) {
      strides[axis] = sizeof(T) * x.size_of_axes(axis + 1, x.rank());
    }
    arrays.sides[0] =
        layout_.flattened({weights_[0], kTypeOf<T>, x.shape, {strides, x.shape.size()}});
    return arrays;
  }

  void add_up_slabs(const Scratch<T>& slabs, const ArrayView& sums) const {
    if (loop_.slabs() == 1) return Elements(sums).write(0, layout_.length, slabs[0]);
    const int64_t shape[] = {layout_.length, loop_.slabs()};
    const int64_t strides[] = {sizeof(T), slabs.pitch() * int64_t(sizeof(T))};
    backend().rows(sum_of_last_axis({slabs[0], kTypeOf<T>, shape, strides}, sums));
  }

  Precise checked_weight_of_labels() const {
    constexpr int64_t kRun = 1024;
    const T* weights = weights_[0];
    Precise total = 0;
    for (int64_t row = 0; row < layout_.rows; row += kRun) {
      int64_t buffer[kRun], kept = 0;
      const int64_t count = std::min(kRun, layout_.rows - row);
      for (int64_t label : std::span(labels_->read(row, count, buffer), count)) {
        if (label == call_.ignore_index) [[unlikely]]
          continue;
        if (uint64_t(label) >= uint64_t(layout_.length))
          throw std::out_of_range("a label is no class");
        buffer[kept++] = label;
      }
      total += weights ? sum_of(kept, [&](int64_t i) { return weights[buffer[i]]; }) : kept;
    }
    return total;
  }

  const RowCall& call_;
  const RowKernel<T>& kernel_;
  const RowLayout layout_;
  const bool is_reduced_;
  const Scratch<T> weights_, shared_[kMaxSides];
  const typename RowLoop<T>::Arrays arrays_;
  const RowLoop<T> loop_;
  const Scratch<int64_t> group_labels_;
  const Scratch<Precise> group_totals_;
  std::optional<Elements> labels_, values_, dvalues_;
  double divisor_ = 1;
};

}  // namespace

void CpuBackend::rows(const RowCall& call) const {
  require(0 <= call.op && call.op < kRowOpCount, "there is no such kernel");
  if (!call.check()) return;
  const DefaultFloatMode mode;
  call.is_in_double() ? RowRun<double>(call).run() : RowRun<float>(call).run();
}

}  // namespace nonlin::cpu
