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

/// Where one row starts in each input.
template <class Op>
struct RowInputs {
  static constexpr int kSides = Op::traits.has_labels ? 0 : Op::traits.sides;
  const Rows& rows;
  const void* weights;
  const char *x, *other, *sides[kMaxSides];

  NL_DEVICE RowInputs(const Rows& rows_, const void* weights_, int64_t row)
      : rows(rows_), weights(weights_), x(rows.x.starts.at(row)) {
    if constexpr (Op::traits.has_other) other = rows.other.starts.at(row);
#pragma unroll
    for (int i = 0; i < kSides; ++i) sides[i] = rows.sides[i].starts.at(row);
  }
};

/// Up to kPacks packs in registers, which are all loaded before the first is used. They lie `step`
/// elements apart, from `first` on, and less than `reach` from it.
template <class Op, class V, class Row, int kPacks, class Index>
class Batch {
 public:
  using T = typename V::Scalar;
  using Packed = typename Row::Packed;
  using Elements = scalar::Element<V>[Row::width];

  NL_DEVICE Batch(const RowInputs<Op>& inputs, Index first, int step, int reach)
      : inputs_(inputs), first_(first), step_(step), reach_(reach) {
    const Rows& rows = inputs.rows;
    load(rows.x, inputs.x, x_);
    if constexpr (Op::traits.has_other) {
      constexpr bool kMayLack = Op::traits.has_labels;
      if (!kMayLack || rows.other.starts.data) load(rows.other, inputs.other, other_);
    }
    if constexpr (kHoldsMask) {
      for_each_pack([&](int pack, Index at) {
        masks_[pack] = Row::load_mask(rows.sides[0], inputs.sides[0], at);
      });
    }
  }

  template <class Visit>
  NL_DEVICE void for_each_pack(Visit visit) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (pack * abs(step_) < reach_) visit(pack, first_ + pack * step_);
    }
  }

  NL_DEVICE void unpack(int pack, Index at, Elements& elements) const {
    Vec<T> x[Row::width], other[Row::width];
    x_[pack].unpack(x);
    other_[pack].unpack(other);
#pragma unroll
    for (int i = 0; i < Row::width; ++i) elements[i] = {V::of(x[i].r[0]), V::of(other[i].r[0]), {}};
#pragma unroll
    for (int side = 0; side < Op::traits.sides; ++side) {
      load_side(side, pack, at, x);
#pragma unroll
      for (int i = 0; i < Row::width; ++i) elements[i].sides[side] = V::of(x[i].r[0]);
    }
  }

  NL_DEVICE void store(char* out, Index at, const Elements& elements) const {
    Vec<T> results[Row::width];
#pragma unroll
    for (int i = 0; i < Row::width; ++i) results[i] = Vec<T>::of(elements[i].x.r[0]);
    Row::store(inputs_.rows.out, out, at, Packed::of(results));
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
    for_each_pack([&](int pack, Index at) { packs[pack] = Row::load(array, start, at); });
  }

  NL_DEVICE void load_side(int side, int pack, Index at, Vec<T> (&values)[Row::width]) const {
    constexpr RowTraits kTraits = Op::traits;
    const RowArray& array = inputs_.rows.sides[side];
    for (Vec<T>& value : values) value = kTraits.absent(side);
    if (kHoldsMask && side == 0) {
#pragma unroll
      for (int i = 0; i < Row::width; ++i) values[i] = masks_[pack] & uint64_t{0xff} << 8 * i ? 1 : 0;
    } else if constexpr (kTraits.has_labels) {
      if (!inputs_.weights) return;
#pragma unroll
      for (int i = 0; i < Row::width; ++i) {
        values[i] = Vec<T>::of(static_cast<const T*>(inputs_.weights)[at + i]);
      }
    } else if (array.starts.data) {
      if constexpr (Row::width == 1) {
        values[0] = Vec<T>::of(Row::load_side(array, inputs_.sides[side], at));
      } else {
        Row::load_side(array, inputs_.sides[side], at, values);
      }
    }
  }

  const RowInputs<Op>& inputs_;
  const Index first_;
  const int step_, reach_;
  Packed x_[kPacks] = {}, other_[kPacks] = {};
  uint64_t masks_[kPacks] = {};
};

/// It is read once, and stays in registers.
template <class Op, class V, class Row, int kItems>
class HeldShare {
 public:
  static constexpr bool holds = true;
  static constexpr int packs = kItems / Row::width;

  NL_DEVICE HeldShare(const RowInputs<Op>& inputs, int lane, int64_t, int64_t end)
      : batch_(inputs, lane * Row::width, inputs.rows.team * Row::width, int(end) - lane * Row::width) {}

  template <class Visit>
  NL_DEVICE void scan(Visit visit) const {
    for_each([&](int, int at, Elements& elements) { visit(elements, at); });
  }

  template <class Visit>
  NL_DEVICE void sum(Visit visit) {
    for_each([&](int pack, int at, Elements& elements) {
      visit(elements, at);
#pragma unroll
      for (int i = 0; kKeeps && i < Row::width; ++i) kept_[pack][i] = elements[i].x;
    });
  }

  /// `observe(number of the pack, elements)` comes before each visit. For place sums, there may be no `out`.
  template <class Visit, class Observe>
  NL_DEVICE void write(char* out, Visit visit, Observe observe) const {
    for_each([&](int pack, int at, Elements& elements) {
#pragma unroll
      for (int i = 0; kKeeps && i < Row::width; ++i) elements[i].x = kept_[pack][i];
      observe(pack, elements);
      visit(elements, at);
      if (!scalar::RowOpInfo<Op, V>::has_place_sums || out) batch_.store(out, at, elements);
    });
  }

 private:
  using Elements = scalar::Element<V>[Row::width];
  static constexpr bool kKeeps = scalar::RowOpInfo<Op, V>::keeps;

  template <class Visit>
  NL_DEVICE void for_each(Visit visit) const {
    batch_.for_each_pack([&](int pack, int at) {
      Elements elements;
      batch_.unpack(pack, at, elements);
      visit(pack, at, elements);
    });
  }

  const Batch<Op, V, Row, packs, int> batch_;
  V kept_[packs][Row::width];
};

/// Of any length. It is read again for each stage, a few packs at a time, and then mostly comes from
/// the caches. The sums go backwards, so that each stage starts with what was read last.
template <class Op, class V, class Row>
class StreamedShare {
 public:
  static constexpr bool holds = false;

  NL_DEVICE StreamedShare(const RowInputs<Op>& inputs, int lane, int64_t begin, int64_t end)
      : inputs_(inputs), lane_(lane), begin_(begin), end_(end) {}

  template <class Visit>
  NL_DEVICE void scan(Visit visit) const {
    sweep<1>(inputs_.x, [&](auto&, auto& elements, int64_t at) { visit(elements, at); });
  }

  template <class Visit>
  NL_DEVICE void sum(Visit visit) const {
    // An op that writes as it sums gets the same sums when it has nothing to write.
    sweep<Op::traits.is_local ? 1 : -1>(nullptr, [&](auto&, auto& elements, int64_t at) { visit(elements, at); });
  }

  template <class Visit, class Observe>
  NL_DEVICE void write(char* out, Visit visit, Observe) const {
    sweep<1>(out, [&](auto& batch, auto& elements, int64_t at) {
      visit(elements, at);
      batch.store(out, at, elements);
    });
  }

 private:
  static constexpr int kWidth = Row::width;
  static constexpr int kPacks = (Row::in_flight + Op::traits.has_other) / (1 + Op::traits.has_other);

  template <class Access, int kCount, class Visit>
  NL_DEVICE void visit_batch(int64_t first, int step, int reach, Visit visit) const {
    const Batch<Op, V, Access, kCount, int64_t> batch(inputs_, first, step, reach);
    batch.for_each_pack([&](int pack, int64_t at) {
      scalar::Element<V> elements[Access::width];
      batch.unpack(pack, at, elements);
      visit(batch, elements, at);
    });
  }

  /// The packs are those that are aligned in the row that starts at `aligned_to`. The elements
  /// before and after them are taken one by one.
  template <int kDirection, class Visit>
  NL_DEVICE void sweep(const char* aligned_to, Visit visit) const {
    const int team = inputs_.rows.team;
    const int64_t length = std::max<int64_t>(end_ - begin_, 0);
    const int to_alignment = kWidth > 1 ? -uintptr_t(aligned_to) % kPackBytes / (kPackBytes / kWidth) : 0;
    const int head = int(std::min<int64_t>(to_alignment, length)), tail = (length - head) & (kWidth - 1);
    const int64_t first = kDirection > 0 ? begin_ + head : end_ - tail - kWidth;
    const int64_t body = length - head - tail;
#pragma unroll 1
    for (int64_t done = lane_ * kWidth; done < body; done += kPacks * kWidth * team) {
      const int reach = int(std::min<int64_t>(body - done, INT32_MAX));
      visit_batch<Row, kPacks>(first + kDirection * done, kDirection * kWidth * team, reach, visit);
    }
    if constexpr (kWidth > 1) {
#pragma unroll 1
      for (int i = lane_; i < head + tail; i += team) {
        visit_batch<TypedRow<typename Row::Item>, 1>(begin_ + i + (i < head ? 0 : body), 1, 1, visit);
      }
    }
  }

  const RowInputs<Op>& inputs_;
  const int lane_;
  const int64_t begin_, end_;
};

}  // namespace nonlin::cuda
