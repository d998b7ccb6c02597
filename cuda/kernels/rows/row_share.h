// A thread's share of a row. Its packs alternate with those of its team, so that a warp's accesses
// are coalesced. There are two kinds, with one interface. Each of these calls
// visit(the Elements of a pack, the position of the first):
//
//   scan(visit)    in any grouping
//   sum(visit)     in an order that only the row's length decides. If the share holds its elements,
//                  it keeps the x that the visit leaves in them.
//   write(visit)   and stores the x that the visit leaves
#pragma once

#include "cuda/kernels/rows/row_access.h"
#include "ops/rows/protocol.h"

namespace nonlin::cuda {

/// Packed, in the compute type, with the factor that a mean gives them.
struct ClassWeights {
  const void* data = nullptr;
  double factor = 1;

  template <class T>
  NL_DEVICE T of(int64_t label) const {
    return data ? static_cast<const T*>(data)[label] * T(factor) : T(1);
  }
};

/// Where one row starts in each input.
template <class Op>
struct RowInputs {
  static constexpr int kAux = Op::traits.has_labels ? 0 : Op::traits.aux_count;
  const Rows& rows;
  ClassWeights weights;
  const char *x, *other, *aux[kMaxAux];

  NL_DEVICE RowInputs(const Rows& rows_, ClassWeights weights_, int64_t row)
      : rows(rows_), weights(weights_), x(rows.x.starts.at(row)) {
    if constexpr (Op::traits.has_other) other = rows.other.starts.at(row);
#pragma unroll
    for (int i = 0; i < kAux; ++i) aux[i] = rows.aux[i].starts.at(row);
  }
};

/// Up to kPacks packs in registers, which are all loaded before the first is used. They lie `step`
/// elements apart, from `first` on.
template <class Op, class V, class Row, int kPacks, class Index>
class Batch {
 public:
  using T = typename V::Scalar;
  using Packed = typename Row::Packed;
  using Elements = scalar::Element<V>[Row::width];

  NL_DEVICE Batch(const RowInputs<Op>& inputs, Index first, int step, int count)
      : inputs_(inputs), first_(first), step_(step), count_(count) {
    const Rows& rows = inputs.rows;
    load(rows.x, inputs.x, x_);
    if constexpr (Op::traits.has_other) {
      constexpr bool kMayLack = Op::traits.has_labels;
      if (!kMayLack || rows.other.starts.data) load(rows.other, inputs.other, other_);
    }
    if constexpr (kHoldsMask) {
      for_each_pack([&](int pack, Index at) {
        masks_[pack] = Row::load_mask(rows.aux[0], inputs.aux[0], at);
      });
    }
  }

  template <class Visit>
  NL_DEVICE void for_each_pack(Visit visit) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (pack < count_) visit(pack, first_ + pack * step_);
    }
  }

  NL_DEVICE Packed x(int pack) const { return x_[pack]; }

  NL_DEVICE void unpack(int pack, Index at, Elements& elements) const {
    Vec<T> x[Row::width], other[Row::width];
    x_[pack].unpack(x);
    other_[pack].unpack(other);
#pragma unroll
    for (int i = 0; i < Row::width; ++i) elements[i] = {V::of(x[i].r[0]), V::of(other[i].r[0]), {}};
#pragma unroll
    for (int which = 0; which < Op::traits.aux_count; ++which) {
      load_aux(which, pack, at, x);
#pragma unroll
      for (int i = 0; i < Row::width; ++i) elements[i].aux[which] = V::of(x[i].r[0]);
    }
  }

  NL_DEVICE void store(char* out, int pack, const Elements& elements) const {
    Vec<T> results[Row::width];
#pragma unroll
    for (int i = 0; i < Row::width; ++i) results[i] = Vec<T>::of(elements[i].x.r[0]);
    Row::store(inputs_.rows.out, out, first_, pack * step_, Packed::of(results));
  }

 private:
  static constexpr bool kHoldsMask = Op::traits.has_mask && Row::width > 1;

  NL_DEVICE void load(const RowArray& array, const char* start, Packed (&packs)[kPacks]) const {
    if constexpr (requires { requires !Row::is_aligned; }) {
      // The branch is outside the loop, so that no load waits for the one before.
      const auto offset = unsigned(uintptr_t(Row::address(start, first_))) % kPackBytes;
      if (kIsHalf<typename Row::Item> && offset % 4 != 0) {
        return for_each_pack([&](int pack, Index at) {
          packs[pack] = Packed::load_across_words(Row::address(start, at));
        });
      }
      if (offset != 0) {
        return for_each_pack([&](int pack, Index at) {
          packs[pack] = Packed::load_in_words(Row::address(start, at));
        });
      }
    }
    for_each_pack(
        [&](int pack, Index) { packs[pack] = Row::load(array, start, first_, pack * step_); });
  }

  NL_DEVICE void load_aux(int which, int pack, Index at, Vec<T> (&values)[Row::width]) const {
    constexpr RowTraits kTraits = Op::traits;
    const RowArray& array = inputs_.rows.aux[which];
    for (Vec<T>& value : values) value = kTraits.absent(which);
    if (kHoldsMask && which == 0) {
#pragma unroll
      for (int i = 0; i < Row::width; ++i)
        values[i].r[0] = masks_[pack] & uint64_t{0xff} << 8 * i ? T(1) : T(0);
    } else if constexpr (kTraits.has_labels) {
      if (!inputs_.weights.data) return;
#pragma unroll
      for (int i = 0; i < Row::width; ++i) {
        values[i] = Vec<T>::of(inputs_.weights.template of<T>(at + i));
      }
    } else if (array.starts.data) {
      if constexpr (Row::width == 1) {
        values[0] = Vec<T>::of(Row::load_aux(array, inputs_.aux[which], at));
      } else {
        Row::load_aux(array, inputs_.aux[which], at, values);
      }
    }
  }

  const RowInputs<Op>& inputs_;
  const Index first_;
  const int step_, count_;
  Packed x_[kPacks] = {}, other_[kPacks] = {};
  uint64_t masks_[kPacks] = {};
};

/// How many of so many packs are this lane's.
NL_DEVICE int turns_of(const Rows& rows, int lane, int packs) {
  return rows.by_team.quotient(packs + rows.team - 1 - lane);
}

/// It is read once, and stays in registers.
template <class Op, class V, class Row, int kItems>
class HeldShare {
 public:
  static constexpr bool holds = true;
  static constexpr int packs = kItems / Row::width;

  NL_DEVICE HeldShare(const RowInputs<Op>& inputs, int lane, int64_t, int64_t end)
      : batch_(inputs, lane * Row::width, inputs.rows.team * Row::width,
               turns_of(inputs.rows, lane, int(end) / Row::width)) {
#pragma unroll
    for (int pack = 0; kHoldsValues && pack < packs; ++pack) batch_.x(pack).unpack(values_[pack]);
  }

  template <class Visit>
  NL_DEVICE void scan(Visit visit) const {
    for_each([&](int, int at, Elements& elements) { visit(elements, at); });
  }

  template <class Visit>
  NL_DEVICE void sum(Visit visit) {
    for_each([&](int pack, int at, Elements& elements) {
      visit(elements, at);
#pragma unroll
      for (int i = 0; kKeeps && i < Row::width; ++i) values_[pack][i].r[0] = elements[i].x.r[0];
    });
  }

  /// `observe(number of the pack, elements)` comes before each visit. For batch sums, there may be
  /// no `out`.
  template <class Visit, class Observe>
  NL_DEVICE void write(char* out, Visit visit, Observe observe) const {
    for_each([&](int pack, int at, Elements& elements) {
      observe(pack, elements);
      visit(elements, at);
      if (!scalar::RowOpInfo<Op, V>::has_batch_sums || out) batch_.store(out, pack, elements);
    });
  }

 private:
  using Elements = scalar::Element<V>[Row::width];
  static constexpr bool kKeeps = scalar::RowOpInfo<Op, V>::keeps;
  /// Otherwise 16-bit elements stay in their packs, which take half the registers.
  static constexpr bool kHoldsValues = kKeeps || Row::width == 1;

  template <class Visit>
  NL_DEVICE void for_each(Visit visit) const {
    batch_.for_each_pack([&](int pack, int at) {
      Elements elements;
      batch_.unpack(pack, at, elements);
#pragma unroll
      for (int i = 0; kHoldsValues && i < Row::width; ++i)
        elements[i].x.r[0] = values_[pack][i].r[0];
      visit(pack, at, elements);
    });
  }

  const Batch<Op, V, Row, packs, int> batch_;
  Vec<typename V::Scalar> values_[packs][Row::width];
};

/// Of any length. It is read again for each stage, a few packs at a time, and then mostly comes
/// from the caches. The sums go backwards, so that each stage starts with what was read last.
template <class Op, class V, class Row>
class StreamedShare {
 public:
  static constexpr bool holds = false;

  NL_DEVICE StreamedShare(const RowInputs<Op>& inputs, int lane, int64_t begin, int64_t end)
      : inputs_(inputs), lane_(lane), begin_(begin), end_(end) {}

  template <class Visit>
  NL_DEVICE void scan(Visit visit) const {
    sweep<1>(inputs_.x, [&](auto&, int, auto& elements, int64_t at) { visit(elements, at); });
  }

  template <class Visit>
  NL_DEVICE void sum(Visit visit) const {
    // An op that writes as it sums gets the same sums when it has nothing to write.
    sweep<Op::traits.is_local ? 1 : -1>(
        nullptr, [&](auto&, int, auto& elements, int64_t at) { visit(elements, at); });
  }

  template <class Visit, class Observe>
  NL_DEVICE void write(char* out, Visit visit, Observe) const {
    sweep<1>(out, [&](auto& batch, int pack, auto& elements, int64_t at) {
      visit(elements, at);
      batch.store(out, pack, elements);
    });
  }

 private:
  static constexpr int kWidth = Row::width;
  static constexpr int kPacks =
      (Row::in_flight + Op::traits.has_other) / (1 + Op::traits.has_other);

  template <class Access, int kCount, class Visit>
  NL_DEVICE void visit_batch(int64_t first, int step, int count, Visit visit) const {
    const Batch<Op, V, Access, kCount, int64_t> batch(inputs_, first, step, count);
    batch.for_each_pack([&](int pack, int64_t at) {
      scalar::Element<V> elements[Access::width];
      batch.unpack(pack, at, elements);
      visit(batch, pack, elements, at);
    });
  }

  /// The packs are those that are aligned in the row that starts at `aligned_to`. The elements
  /// before and after them are taken one by one.
  template <int kDirection, class Visit>
  NL_DEVICE void sweep(const char* aligned_to, Visit visit) const {
    const int team = inputs_.rows.team;
    const int64_t length = std::max<int64_t>(end_ - begin_, 0);
    const int to_alignment =
        kWidth > 1 ? -uintptr_t(aligned_to) % kPackBytes / (kPackBytes / kWidth) : 0;
    const int head = int(std::min<int64_t>(to_alignment, length)),
              tail = (length - head) & (kWidth - 1);
    const int64_t first = kDirection > 0 ? begin_ + head : end_ - tail - kWidth;
    const int64_t body = length - head - tail;
#pragma unroll 1
    for (int64_t done = lane_ * kWidth; done < body; done += kPacks * kWidth * team) {
      const int count =
          turns_of(inputs_.rows, 0, int(std::min<int64_t>(body - done, 1 << 30)) / kWidth);
      visit_batch<Row, kPacks>(first + kDirection * done, kDirection * kWidth * team, count, visit);
    }
    if constexpr (kWidth > 1) {
#pragma unroll 1
      for (int i = lane_; i < head + tail; i += team) {
        visit_batch<TypedRow<typename Row::Item>, 1>(begin_ + i + (i < head ? 0 : body), 1, 1,
                                                     visit);
      }
    }
  }

  const RowInputs<Op>& inputs_;
  const int lane_;
  const int64_t begin_, end_;
};

}  // namespace nonlin::cuda
