// A row's loss is the sum over the classes of c * (log_sum + highest - x), where every term has one
// sign. Probabilities and smoothing give every class a coefficient c, and a label adds its own.
#include "cuda/kernels/rows/exponentials.h"
#include "cuda/kernels/rows/sum.h"
#include "cuda/operations.h"

namespace nonlin::cuda {
namespace {

/// What a label adds to the divisor of a mean.
struct LabelWeight {
  double classes, ignored;
  /// Packed, or null.
  const char* weights;
  DType dtype;

  NL_DEVICE double operator()(double label) const {
    if (label == ignored || label < 0 || label >= classes) return 0;
    return weights ? load_as<double>(weights + int64_t(label) * (dtype == DType::float64 ? 8 : 4),
                                     dtype)
                   : 1;
  }
};

/// An array that is not there has no data.
template <class T>
struct LossArguments {
  RowArray logits;
  Strided<> labels, dloss, losses;
  const T* weights;
  int64_t classes, ignore_index;
  /// A class's coefficient is weight * (keep * probability + spread).
  T keep, spread;
  Divisor divisor;
};

template <class Scalar, bool kEveryClass>
struct Loss : LossArguments<Scalar> {
  using T = Scalar;
  using V = Vec<T>;
  /// After those of LogSums come the sums of c, and of c (highest - x).
  static constexpr int sums = kEveryClass ? 4 : 2;
  static constexpr int items = 16;
  static constexpr bool needs_highest = true, has_other = kEveryClass, is_held = !kEveryClass;

  class Row {
   public:
    /// Starts the loads that finish() needs, so that they overlap with the sums.
    NL_DEVICE Row(const Loss& op, int64_t row) : op_(op), row_(row) {
      if (!op.labels.data) return;
      int64_t label = load_as<int64_t>(op.labels.at(row), op.labels.dtype);
      if (op.labels.dtype == DType::uint64 && label < 0) label = INT64_MAX;
      if (label == op.ignore_index) {
        label_ = kIgnored;
      } else if (label < 0 || label >= op.classes) {
        label_ = kBad;
      } else {
        label_ = label;
        const char* logit = op.logits.starts.at(row) + op.logits.along.offset(label);
        own_logit_ = V::of(load_as<T>(logit, op.logits.starts.dtype));
      }
    }

    template <bool kHalf, class Total>
    NL_DEVICE V add(Total* totals, V x, V probability, V highest, int64_t at) const {
      V t = x - highest;
      if constexpr (kEveryClass) {
        V c = coefficient(probability, at);
        totals[2].add(c);
        totals[3].add(select(c == 0, 0, c * -t));
      }
      return LogSums::add<kHalf>(totals, t);
    }

    NL_DEVICE void finish(V highest, const T* found, bool is_leader) {
      V others = LogSums::others(found);
      V own = label_ >= 0 ? V::of(op_.keep) * weight(label_) : V(0);
      V drop = highest - own_logit_;
      V mass = own, gap = select(own == 0, 0, own * drop);
      if constexpr (kEveryClass) mass = mass + V::of(found[2]), gap = gap + V::of(found[3]);
      // With no share a row adds nothing, even if it is all -infinity. A NaN must still show.
      const bool is_void = any(mass == 0) && !any(is_nan(others));
      V loss = (is_void ? V(0) : mass * scalar::log1p(others)) + gap;

      if (op_.dloss.data) {
        slope_ = V::of(load_as<T>(op_.dloss.at(row_), op_.dloss.dtype)) / op_.divisor.value();
        V scale = slope_ * mass / (1 + others);
        scale_ = is_void && !any(abs(slope_) == V::infinity) ? V(0) : scale;
        // The top class's p - 1 is minus the others' share, which has the digits.
        label_term_ = kEveryClass || is_void ? -slope_ * own
                      : any(drop == 0)       ? -scale * others
                                             : fma(scale, decay<false>(-drop), -slope_ * own);
      }
      if (label_ == kIgnored) loss = scale_ = slope_ = 0;
      if (label_ == kBad) loss = scale_ = V::nan;
      if (is_leader && op_.losses.data) store_as(op_.losses.at(row_), op_.losses.dtype, loss.r[0]);
    }

    template <class Index>
    NL_DEVICE V result(V exponential, V probability, Index at) const {
      V gradient = select(scale_ == 0, 0, exponential * scale_);
      if constexpr (kEveryClass) gradient = fma(-slope_, coefficient(probability, at), gradient);
      if (at != Index(label_)) return gradient;
      return kEveryClass ? gradient + label_term_ : label_term_;
    }

   private:
    static constexpr int64_t kNone = -1, kIgnored = -2, kBad = -3;

    NL_DEVICE V weight(int64_t at) const { return op_.weights ? V::of(op_.weights[at]) : V(1); }
    NL_DEVICE V coefficient(V probability, int64_t at) const {
      return fma(probability, V::of(op_.keep), V::of(op_.spread)) * weight(at);
    }

    const Loss& op_;
    const int64_t row_;
    int64_t label_ = kNone;
    V own_logit_ = 0, scale_ = 0, slope_ = 0, label_term_ = 0;
  };
};

template <class T>
class CrossEntropy {
 public:
  CrossEntropy(const Queue& queue, const CrossEntropyCall& call)
      : queue_(queue),
        call_(call),
        rows_(call.logits.size_of_axes(0, call.logits.rank() - 1)),
        classes_(call.logits.shape.back()),
        has_labels_(call.target.rank() < call.logits.rank()),
        per_row_(call.reduction == Reduction::none) {
    const int64_t losses = per_row_ ? rows_ : 1;
    require(!call.loss || call.loss->size() == losses, "the loss has a wrong size");
    require(!call.dlogits || (call.dloss && call.dloss->size() == losses),
            "dloss has a wrong size");
    require(!call.weight || call.weight->size() == classes_, "expected one weight for each class");
    require(!has_labels_ || (call.target.size() == rows_ && !is_float(call.target.dtype)),
            "expected one integer label for each row");
  }

  void run() {
    const Input logits(queue_, call_.logits), target(queue_, call_.target);
    LossArguments<T> arguments{};
    arguments.logits = {logits.view(), 1};
    if (has_labels_) arguments.labels = Strided<>(target.view());
    if (call_.dlogits) arguments.dloss = dloss_of_rows();
    if (call_.loss) arguments.losses = Strided<>(losses_of_rows());
    arguments.weights = call_.weight
                            ? weights_.emplace(queue_, *call_.weight, kTypeOf<T>).template data<T>()
                            : nullptr;
    arguments.classes = classes_;
    arguments.ignore_index = call_.ignore_index;
    arguments.keep = T(1 - call_.smoothing);
    arguments.spread = T(call_.smoothing / classes_);
    arguments.divisor = divisor(target.view(), arguments.weights);

    if (has_labels_ && call_.smoothing == 0) {
      for_each_row(queue_, Loss<T, false>{arguments}, 1, logits.view(), {}, call_.dlogits);
    } else {
      const OptionalView probabilities = has_labels_ ? OptionalView() : target.view();
      for_each_row(queue_, Loss<T, true>{arguments}, 1, logits.view(), probabilities,
                   call_.dlogits);
    }
    if (losses_) losses_->commit();
    if (summands_) sum_in_double(queue_, *summands_, arguments.divisor, *call_.loss);
  }

 private:
  Strided<> dloss_of_rows() {
    Strided<> dloss(dloss_.emplace(queue_, *call_.dloss).view());
    if (!per_row_) dloss.axes.axes[0].stride = 0;
    return dloss;
  }

  ArrayView losses_of_rows() {
    if (per_row_) return losses_.emplace(queue_, *call_.loss).view();
    summands_ = Layout(summand_memory_.emplace(queue_, rows_).data(), kTypeOf<T>, {rows_});
    return *summands_;
  }

  Divisor divisor(const ArrayView& labels, const T* class_weights) {
    if (call_.reduction != Reduction::mean) return {1};
    if (!has_labels_) return {double(rows_)};
    double* total = label_total_.emplace(queue_, 1).data();
    const LabelWeight term{double(classes_), double(call_.ignore_index),
                           reinterpret_cast<const char*>(class_weights), kTypeOf<T>};
    const RowSum<double, LabelWeight> op{Strided<>(Layout(total, DType::float64, {1})), {1}, term};
    for_each_row(queue_, op, labels.rank(), labels, {}, {});
    return {0, total};
  }

  const Queue& queue_;
  const CrossEntropyCall& call_;
  const int64_t rows_, classes_;
  const bool has_labels_, per_row_;
  std::optional<Input> dloss_, weights_;
  std::optional<Output> losses_;
  /// The rows' losses, on their way to a sum or a mean.
  std::optional<Scratch<T>> summand_memory_;
  std::optional<Layout> summands_;
  std::optional<Scratch<double>> label_total_;
};

}  // namespace

void cross_entropy(const Queue& queue, const CrossEntropyCall& call) {
  require(call.logits.rank() > 0, "the logits have no class axis");
  if (compute_type(call.logits.dtype) == DType::float64) {
    CrossEntropy<double>(queue, call).run();
  } else {
    CrossEntropy<float>(queue, call).run();
  }
}

}  // namespace nonlin::cuda
