// A row's loss is the sum over the classes of c * (log_sum + highest - x), where every term has one
// sign. The kernels add up the coefficients c that every class has, from probabilities or
// smoothing. A label's own coefficient is added here.
#include <limits>
#include <stdexcept>

#include "cpu/access/row_loop.h"
#include "cpu/backend.h"
#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/isa.h"

namespace nonlin::cpu {
namespace {

template <class T>
class CrossEntropy {
 public:
  explicit CrossEntropy(const CrossEntropyCall& call)
      : call_(call),
        layout_(call.logits, 1),
        has_labels_(call.target.rank() < call.logits.rank()),
        has_classes_(!has_labels_ || call.smoothing != 0),
        per_row_(call.reduction == Reduction::none),
        weight_buffer_(call.weight ? 1 : 0, layout_.length),
        weights_(read_weights()),
        arrays_(number_arrays()),
        loop_(layout_, arrays_, kernel(), true, settings()),
        labels_(loop_.slots(), layout_.group_rows),
        label_terms_(loop_.slots(), layout_.group_rows),
        row_values_(loop_.slots(), layout_.group_rows),
        group_losses_(1, per_row_ ? 0 : layout_.groups) {
    const int64_t losses = per_row_ ? layout_.rows : 1;
    require(!call.loss || call.loss->size() == losses, "the loss has a wrong size");
    require(!call.dlogits || (call.dloss && call.dloss->size() == losses),
            "dloss has a wrong size");
    require(!has_labels_ || (call.target.size() == layout_.rows && !is_float(call.target.dtype)),
            "expected one integer label for each row");
    if (has_labels_) target_.emplace(call.target);
    if (call.loss) loss_.emplace(*call.loss);
    if (call.dlogits) dloss_.emplace(*call.dloss);
  }

  void run() {
    const Precise<T> count = has_labels_ ? checked_weight_of_labels() : layout_.rows;
    if (!loss_ && !dloss_) return;
    divisor_ = call_.reduction == Reduction::mean ? double(count) : 1;
    loop_.run([&](const RowTile<T>& tile, const TileOrigin& origin) { finish_rows(tile, origin); },
              [&](const RowTile<T>& tile, const TileOrigin& origin) { add_labels(tile, origin); });
    if (loss_ && !per_row_) {
      Precise<T> total = 0;
      for (int64_t group = 0; group < layout_.groups; ++group) total += group_losses_[0][group];
      const T loss = divisor_ == 0 ? std::numeric_limits<T>::quiet_NaN() : T(total / divisor_);
      loss_->write(0, 1, &loss);
    }
  }

 private:
  static constexpr int64_t kIgnored = -1;

  const T* read_weights() const {
    if (!call_.weight) return nullptr;
    require(call_.weight->size() == layout_.length, "expected one weight for each class");
    Elements(*call_.weight).copy_to(weight_buffer_[0], 0, layout_.length);
    return weight_buffer_[0];
  }

  typename RowLoop<T>::Arrays number_arrays() const {
    const ArrayView& logits = call_.logits;
    typename RowLoop<T>::Arrays arrays{layout_.number(logits), {}, {}, {}};
    if (call_.dlogits) arrays.out = layout_.number(*call_.dlogits);
    if (!has_labels_) arrays.other = layout_.number(call_.target);
    if (weights_ && has_classes_) {
      int64_t strides[kMaxRank] = {};
      strides[logits.rank() - 1] = sizeof(T);
      arrays.weights = layout_.number(
          {weight_buffer_[0], kTypeOf<T>, logits.shape, {strides, logits.shape.size()}});
    }
    return arrays;
  }

  RowKernel<T> kernel() const {
    const SoftmaxKernels<T>& kernels = selected_kernels().softmax.of<T>();
    return has_classes_ ? kernels.class_loss : kernels.label_loss;
  }

  RowTile<T> settings() const {
    RowTile<T> tile{};
    tile.keep = T(1 - call_.smoothing);
    tile.spread = T(call_.smoothing / layout_.length);
    return tile;
  }

  T weight_of(int64_t label) const { return weights_ ? weights_[label] : 1; }

  Precise<T> checked_weight_of_labels() const {
    Precise<T> total = 0;
    for (int64_t row = 0; row < layout_.rows; row += layout_.group_rows) {
      const int64_t count = std::min(layout_.group_rows, layout_.rows - row);
      for (int64_t label : std::span(target_->read(row, count, labels_[0]), count)) {
        if (label == call_.ignore_index) continue;
        if (label < 0 || label >= layout_.length) throw std::out_of_range("a label is no class");
        total += weight_of(label);
      }
    }
    return total;
  }

  /// From a group's sums: its losses, and the factors of its gradient.
  void finish_rows(const RowTile<T>& tile, const TileOrigin& origin) const {
    int64_t* labels = labels_[origin.slot];
    if (has_labels_) target_->copy_to(labels, origin.row, tile.rows);
    // Each row's dloss, which its loss then replaces.
    T* values = row_values_[origin.slot];
    if (dloss_) {
      dloss_->copy_to(values, per_row_ ? origin.row : 0, per_row_ ? tile.rows : 1);
      if (!per_row_) std::fill_n(values + 1, tile.rows - 1, values[0]);
    }

    Precise<T> group_loss = 0;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const auto field = [&](int which) -> T& { return tile.fields[which * tile.pitch + row]; };
      // The range is checked again, since another thread may have changed the labels.
      const bool ignored = has_labels_ && (labels[row] == call_.ignore_index ||
                                           uint64_t(labels[row]) >= uint64_t(layout_.length));
      if (ignored) {
        labels[row] = kIgnored;
        values[row] = field(kScale) = field(kSlope) = 0;
        continue;
      }
      const double others = (field(kTops) - 1) + field(kRest) / kRestScale;
      double mass = has_classes_ ? field(kMass) : 0, gap = has_classes_ ? field(kGap) : 0;
      double own = 0, drop = 0;
      if (has_labels_) {
        T buffer;
        drop = double(field(kHighest)) -
               *arrays_.x.read(layout_.index(origin.row + row, labels[row]), 1, &buffer);
        own = (1 - call_.smoothing) * weight_of(labels[row]);
        mass += own;
        if (own != 0) gap += own * drop;
      }
      // With no share a row adds nothing, even if it is all -infinity. A NaN must still show.
      const bool is_void = mass == 0 && !std::isnan(others);
      if (dloss_) {
        const double slope = values[row] / divisor_, scale = slope * mass / (1 + others);
        field(kSlope) = T(slope);
        field(kScale) = is_void && !std::isinf(slope) ? 0 : T(scale);
        // The top class's p - 1 is minus the others' share, which has the digits.
        const double term = has_classes_ || is_void ? -slope * own
                            : drop == 0             ? -scale * others
                                                    : scale * std::exp(-drop) - slope * own;
        label_terms_[origin.slot][row] = T(term);
      }
      if (loss_) {
        const double loss = (is_void ? 0 : mass * std::log1p(others)) + gap;
        values[row] = T(loss);
        group_loss += loss;
      }
    }
    if (loss_ && per_row_) loss_->write(origin.row, tile.rows, values);
    if (!per_row_) group_losses_[0][origin.group] = group_loss;
  }

  void add_labels(const RowTile<T>& tile, const TileOrigin& origin) const {
    if (!has_labels_) return;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t i = labels_[origin.slot][row] - origin.along;
      if (i < 0 || i >= tile.length) continue;
      T& gradient = tile.out[tile.columns ? i * tile.stride + row : row * tile.stride + i];
      const T term = label_terms_[origin.slot][row];
      gradient = has_classes_ ? gradient + term : term;
    }
  }

  const CrossEntropyCall& call_;
  const RowLayout layout_;
  const bool has_labels_, has_classes_, per_row_;
  const Scratch<T> weight_buffer_;
  const T* const weights_;
  const typename RowLoop<T>::Arrays arrays_;
  const RowLoop<T> loop_;
  const Scratch<int64_t> labels_;
  const Scratch<T> label_terms_, row_values_;
  const Scratch<Precise<T>> group_losses_;
  std::optional<Elements> target_, loss_, dloss_;
  double divisor_ = 1;
};

}  // namespace

void CpuBackend::cross_entropy(const CrossEntropyCall& call) const {
  const DefaultFloatMode mode;
  if (compute_type(call.logits.dtype) == DType::float64) {
    CrossEntropy<double>(call).run();
  } else {
    CrossEntropy<float>(call).run();
  }
}

}  // namespace nonlin::cpu
