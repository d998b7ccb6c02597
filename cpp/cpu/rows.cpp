// Backend::rows. The loop and the kernels see to the elements, and this to what each row has one
// of: its label, its value and the gradient for that.
#include <limits>
#include <numeric>
#include <stdexcept>

#include "cpu/access/row_loop.h"
#include "cpu/backend.h"
#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/isa.h"

namespace nonlin::cpu {
namespace {

template <class T>
class RowRun {
 public:
  explicit RowRun(const RowCall& call)
      : call_(call),
        kernel_(selected_kernels().rows.of<T>().ops[call.op]),
        layout_(call.x, call.row_rank),
        is_reduced_(call.reduction != Reduction::none),
        weights_(call.weights ? 1 : 0, layout_.length),
        arrays_(tiled_arrays()),
        loop_(layout_, arrays_, kernel_, call.params),
        group_labels_(call.labels ? loop_.slots() : 0, layout_.group_rows),
        group_totals_(is_reduced_ ? 1 : 0, layout_.groups) {
    kernel_.traits.check(call);
    require((kernel_.has_result || !call.out) && (kernel_.has_value || !call.values),
            "this op has no such output");
    if (call.weights) Elements(*call.weights).copy_to(weights_[0], 0, layout_.length);
    if (call.labels) labels_.emplace(*call.labels);
    if (call.values) values_.emplace(*call.values);
    if (call.dvalues) dvalues_.emplace(*call.dvalues);
  }

  void run() {
    const Precise count = labels_ ? checked_weight_of_labels() : layout_.rows;
    if (!call_.values && !call_.out) return;
    divisor_ = call_.reduction == Reduction::mean ? double(count) : 1;
    loop_.run(*this);
    if (!values_ || !is_reduced_) return;
    Precise total = 0;
    for (int64_t group = 0; group < layout_.groups; ++group) total += group_totals_[0][group];
    const T value = divisor_ == 0 ? std::numeric_limits<T>::quiet_NaN() : T(total / divisor_);
    values_->write(0, 1, &value);
  }

  /// Fills in the fields that finish() reads.
  void before_finish(const RowTile<T>& tile, const TileOrigin& origin) const {
    const auto field = [&](int which) { return tile.fields + which * tile.pitch; };
    if (!kernel_.has_value && !dvalues_) return;
    std::fill(field(kDvalue), field(kValue), 0);
    if (dvalues_) {
      T* dvalues = field(kDvalue);
      dvalues_->copy_to(dvalues, is_reduced_ ? 0 : origin.row, is_reduced_ ? 1 : tile.rows);
      if (is_reduced_) std::fill_n(dvalues, tile.rows, T(dvalues[0] / divisor_));
    }
    if (!labels_) return;
    int64_t* labels = group_labels_[origin.slot];
    labels_->copy_to(labels, origin.row, tile.rows);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t label = labels[row];
      // The range is checked again, since another thread may have changed the labels.
      if (label == call_.ignore_index || uint64_t(label) >= uint64_t(layout_.length)) {
        labels[row] = -1;
        field(kIsIgnored)[row] = 1;
        continue;
      }
      field(kLabelWeight)[row] = weight_of(label);
      if (layout_.blocks == 1) {
        field(kLabelX)[row] = tile.x[offset_in(tile, row, label)];
      } else {
        arrays_.x.copy_to(field(kLabelX) + row, layout_.index(origin.row + row, label), 1);
      }
    }
  }

  void after_finish(const RowTile<T>& tile, const TileOrigin& origin) const {
    if (!values_) return;
    const T* values = tile.fields + kValue * tile.pitch;
    if (!is_reduced_) return values_->write(origin.row, tile.rows, values);
    group_totals_[0][origin.group] = std::accumulate(values, values + tile.rows, Precise(0));
  }

  void after_result(const RowTile<T>& tile, const TileOrigin& origin) const {
    for (int64_t row = 0; labels_ && row < tile.rows; ++row) {
      const int64_t i = group_labels_[origin.slot][row] - origin.along;
      if (i < 0 || i >= tile.length) continue;
      tile.out[offset_in(tile, row, i)] = tile.fields[kAtLabel * tile.pitch + row];
    }
  }

 private:
  /// For sums that are too few to vectorize.
  using Precise = std::conditional_t<sizeof(T) == 4, double, long double>;

  static int64_t offset_in(const RowTile<T>& tile, int64_t row, int64_t i) {
    return tile.columns ? i * tile.stride + row : row * tile.stride + i;
  }

  typename RowLoop<T>::Arrays tiled_arrays() const {
    const ArrayView& x = call_.x;
    typename RowLoop<T>::Arrays arrays{layout_.flattened(x), {}, {}, {}};
    if (call_.other) arrays.other = layout_.flattened(*call_.other);
    if (call_.out) arrays.out = layout_.flattened(*call_.out);
    if (call_.weights && kernel_.traits.has_weights) {
      int64_t strides[kMaxRank] = {};
      for (int axis = x.rank() - call_.row_rank; axis < x.rank(); ++axis) {
        strides[axis] = sizeof(T) * x.size_of_axes(axis + 1, x.rank());
      }
      arrays.weights =
          layout_.flattened({weights_[0], kTypeOf<T>, x.shape, {strides, x.shape.size()}});
    }
    return arrays;
  }

  T weight_of(int64_t label) const { return call_.weights ? weights_[0][label] : 1; }

  Precise checked_weight_of_labels() const {
    Precise total = 0;
    for (int64_t row = 0; row < layout_.rows; row += layout_.group_rows) {
      const int64_t count = std::min(layout_.group_rows, layout_.rows - row);
      for (int64_t label : std::span(labels_->read(row, count, group_labels_[0]), count)) {
        if (label == call_.ignore_index) continue;
        if (label < 0 || label >= layout_.length) throw std::out_of_range("a label is no class");
        total += weight_of(label);
      }
    }
    return total;
  }

  const RowCall& call_;
  const RowKernel<T>& kernel_;
  const RowLayout layout_;
  const bool is_reduced_;
  const Scratch<T> weights_;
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
