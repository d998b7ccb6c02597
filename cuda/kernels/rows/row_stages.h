// What a team does with a row, for every struct of cpp/ops/rows: the maximum, the sums and the
// result.
#pragma once

#include "cuda/kernels/rows/row_share.h"
#include "cuda/kernels/rows/row_team.h"
#include "cuda/kernels/rows/rows.h"
#include "math/sum.h"

namespace nonlin::cuda {

/// As a tree, which keeps the digits of a sum.
template <int kCount, int kFirst = 0, class Get, class Combine>
NL_DEVICE auto combined(Get get, Combine combine) {
  if constexpr (kCount == 1) {
    return get(kFirst);
  } else {
    const auto low = combined<kCount / 2, kFirst>(get, combine);
    return combine(low, combined<kCount / 2, kFirst + kCount / 2>(get, combine));
  }
}

template <class Op, class V, class Team, class Share>
class RowStages {
 public:
  using T = typename V::Scalar;
  using Info = scalar::RowOpInfo<Op, V>;
  using Element = scalar::Element<V>;
  static constexpr int kSums = Op::traits.sums;

  NL_DEVICE RowStages(const Op& op, const Rows& rows, const RowExtras& extras, const Team& team,
                      Share& share)
      : op_(op), rows_(rows), extras_(extras), team_(team), share_(share) {
    totals_.scaling = {1, 0, kFirstGain<T>};
    if constexpr (Op::traits.has_labels) load_label();
  }

  /// Of the team's piece of the row, which is most often all of it.
  NL_DEVICE void find_totals() {
    if constexpr (Op::traits.needs_max) find_max();
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      find_sums();
      if constexpr (Info::rescales) {
        // All that meet at a barrier or a shuffle go round again. A row that keeps its scaling gets
        // the same sums.
        scalar::Scaling<V> next;
        if (__any_sync(~0u, any(op_.rescale(totals_, next))) && turn < kMaxRescales) {
          totals_.scaling = next;
          team_.start_over();
          continue;
        }
      }
      break;
    }
  }

  NL_DEVICE void store_totals(int piece) const {
    if (!team_.has_row || team_.lane != 0) return;
    partials(0)[piece] = totals_.max.r[0];
#pragma unroll
    for (int i = 0; i < kSums; ++i) partials(1 + i)[piece] = totals_.sums[i].r[0];
  }

  /// Of the whole row, from those that its pieces have stored. Each had a maximum of its own.
  NL_DEVICE void gather_totals() {
    if constexpr (Op::traits.needs_max) {
      T found = Max<T>::identity;
      for (int piece = team_.lane; piece < rows_.pieces; piece += rows_.team) {
        found = Max<T>()(found, partials(0)[piece]);
      }
      share_max(found);
    }
    scalar::CompensatedSum<V> running[kSums];
#pragma unroll 1
    for (int piece = team_.lane; piece < rows_.pieces; piece += rows_.team) {
      V sums[kSums];
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = V::of(partials(1 + i)[piece]);
      if constexpr (Op::traits.needs_max) {
        V own = V::of(partials(0)[piece]);
        op_.rebase(sums, select(own == totals_.max, 0, totals_.max - own));
      }
#pragma unroll
      for (int i = 0; i < kSums; ++i) running[i].add(sums[i]);
    }
    share_sums(running);
  }

  /// `leads` is true in one thread of each row. `observe` is for a HeldShare.
  template <class Observe>
  NL_DEVICE void finish(bool leads, Observe observe) {
    if constexpr (Op::traits.has_labels) load_at_label();
    if (extras_.dvalues.data) {
      const T dvalue = load_as<T>(extras_.dvalues.at(team_.row), extras_.dvalues.dtype);
      totals_.dvalue = V::of(dvalue) / extras_.divisor.value();
    }
    const typename Info::Row row = op_.finish(totals_);
    if constexpr (Info::has_value) {
      if (leads && extras_.values.data) {
        store_as(extras_.values.at(team_.row), extras_.values.dtype, row.value.r[0]);
      }
    }
    if constexpr (Info::has_batch_sums) {
      if (leads && extras_.finished)
        static_cast<typename Info::Row*>(extras_.finished)[team_.row] = row;
    }
    if constexpr (Info::has_result && !Op::traits.is_local) {
      if (rows_.out.starts.data || (Info::has_batch_sums && Share::holds)) write(row, observe);
    }
  }

 private:
  static constexpr int64_t kNoLabel = -1, kIgnored = -2, kOutOfRange = -3;

  NL_DEVICE auto known() const {
    if constexpr (Info::rescales) {
      return totals_.scaling;
    } else {
      return totals_.max;
    }
  }
  NL_DEVICE T* partials(int number) const {
    return static_cast<T*>(rows_.partials) + (team_.row * (1 + kSums) + number) * rows_.pieces;
  }
  NL_DEVICE char* out() const { return rows_.out.starts.at(team_.row); }

  NL_DEVICE void load_label() {
    const Strided<>& labels = extras_.labels;
    if (!labels.data) return;
    int64_t label = load_as<int64_t>(labels.at(team_.row), labels.dtype);
    if (labels.dtype == DType::uint64 && label < 0) label = INT64_MAX;
    label_ = label == extras_.ignore_index        ? kIgnored
             : label < 0 || label >= rows_.length ? kOutOfRange
                                                  : label;
  }

  NL_DEVICE void load_at_label() {
    totals_.is_ignored = {label_ == kIgnored};
    if (label_ == kOutOfRange) totals_.label_x = totals_.label_weight = V::nan;
    if (label_ < 0) return;
    const char* x = rows_.x.starts.at(team_.row) + rows_.x.along.offset(label_);
    totals_.label_x = V::of(load_as<T>(x, rows_.x.starts.dtype));
    const ClassWeights weights{extras_.weights, extras_.divisor.scale().of_weights};
    totals_.label_weight = V::of(weights.of<T>(label_));
  }

  NL_DEVICE void find_max() {
    T found = Max<T>::identity;
    share_.scan([&]<int kWidth>(Element(&elements)[kWidth], auto) {
      const auto key = [&](int i) { return scalar::key_of(op_, elements[i]).r[0]; };
      found = Max<T>()(found, combined<kWidth>(key, Max<T>()));
    });
    share_max(found);
  }

  NL_DEVICE void share_max(T own) {
    T found[] = {own};
    team_.reduce(0, 1, found, Max<T>());
    totals_.max = V::of(found[0]);
  }

  NL_DEVICE void find_sums() {
    // A few plain additions are exact enough for a 16-bit result.
    std::conditional_t<Share::holds && V::has_half_result, scalar::PlainSum<V>,
                       scalar::CompensatedSum<V>>
        running[kSums];
    const auto add = [&]<int kWidth>(Element(&elements)[kWidth], auto) {
      V terms[kWidth][kSums];
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        elements[i].x = scalar::reduce_element(op_, elements[i], known(), terms[i]);
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        running[sum].add(
            V::of(combined<kWidth>([&](int i) { return terms[i][sum].r[0]; }, Plus<T>())));
      }
    };
    if constexpr (Op::traits.is_local) {
      rows_.out.starts.data ? share_.write(out(), add, nullptr) : share_.sum(add);
    } else {
      share_.sum(add);
    }
    share_sums(running);
  }

  template <class Running>
  NL_DEVICE void share_sums(const Running (&running)[kSums]) {
    T sums[kSums];
    int count = kSums;
    if constexpr (requires { op_.sums_in_use(); }) count = op_.sums_in_use();
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = running[i].value().r[0];
    team_.reduce(1, count, sums, Plus<T>());
#pragma unroll
    for (int i = 0; i < kSums; ++i) totals_.sums[i] = V::of(sums[i]);
  }

  template <class Observe>
  NL_DEVICE void write(const typename Info::Row& row, Observe observe) {
    const auto results = [&]<int kWidth, class Index>(Element(&elements)[kWidth], Index at) {
#pragma unroll
      for (Element& e : elements) {
        V terms[kSums];
        if (!Share::holds) e.x = scalar::reduce_element(op_, e, known(), terms);
        e.x = op_.result(row, e);
      }
      if constexpr (Op::traits.has_labels) {
        const Index place = Index(label_) - at;
        if (__builtin_expect(place < 0 || place >= kWidth, true)) return;
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          elements[i].x = int(place) == i ? row.at_label : elements[i].x;
      }
    };
    share_.write(out(), results,
                 [&](int pack, const auto& elements) { observe(row, pack, elements); });
  }

  const Op& op_;
  const Rows& rows_;
  const RowExtras& extras_;
  const Team& team_;
  Share& share_;
  scalar::Totals<V> totals_{};
  std::conditional_t<Share::holds, int, int64_t> label_ = kNoLabel;
};

}  // namespace nonlin::cuda
