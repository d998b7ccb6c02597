// A thread's share of a row. Its packs alternate with those of its team, so that a warp's accesses
// are coalesced. There are two kinds, with one interface:
//
//   read(visit)      calls visit(x, other, position) for each element
//   keep(visit)      the same, but what that returns takes the place of x, if the share holds x
//   write(value)     stores value(x, other, position) for each element
#pragma once

#include "cuda/kernels/rows/row_plan.h"
#include "cuda/kernels/threads.h"

namespace nonlin::cuda {

/// A row of one array, whose type is known at compile time.
template <class S, int kWidth>
class TypedRow {
 public:
  using Packed = Pack<S, kWidth>;
  static constexpr int width = kWidth;
  static constexpr bool is_half = kIsHalf<S>;
  /// How many packs a thread loads at a time, to keep the memory busy.
  static constexpr int in_flight = kWidth > 1 ? 2 : 8;

  NL_DEVICE TypedRow(const RowArray& array, int64_t row)
      : start_(array.starts.at(row)), step_(kWidth > 1 ? sizeof(S) : array.along.axes[0].stride) {}
  NL_DEVICE Packed load(int64_t at) const { return Packed::load(start_ + at * step_); }
  NL_DEVICE void store(int64_t at, Packed pack) const { pack.store(start_ + at * step_); }

  /// A side holds this type, the compute type or bytes.
  static NL_DEVICE Compute<S> load_side(const RowArray& side, const char* start, int64_t at) {
    const void* from = start + at * side.along.axes[0].stride;
    if (side.starts.dtype == DType::uint8) return *static_cast<const uint8_t*>(from);
    if (is_half && side.starts.dtype != DType::float32) {
      return convert<Compute<S>>(*static_cast<const S*>(from));
    }
    return *static_cast<const Compute<S>*>(from);
  }

 private:
  char* const start_;
  const int64_t step_;
};

template <class T>
class GeneralRow {
 public:
  using Packed = Pack<T, 1>;
  static constexpr int width = 1, in_flight = 1;
  static constexpr bool is_half = false;

  NL_DEVICE GeneralRow(const RowArray& array, int64_t row)
      : array_(array), start_(array.starts.at(row)) {}
  NL_DEVICE Packed load(int64_t at) const {
    return {load_as<T>(start_ + array_.along.offset(at), array_.starts.dtype)};
  }
  NL_DEVICE void store(int64_t at, Packed pack) const {
    store_as(start_ + array_.along.offset(at), array_.starts.dtype, pack.bits);
  }
  static NL_DEVICE T load_side(const RowArray& side, const char* start, int64_t at) {
    return load_as<T>(start + side.along.offset(at), side.starts.dtype);
  }

 private:
  const RowArray& array_;
  char* const start_;
};

/// Up to kPacks packs in registers, which are all loaded before the first is used.
template <class Row, int kPacks, bool kHasOther, class Index = int>
class HeldShare {
 public:
  using Packed = typename Row::Packed;
  using V = Vec<typename Packed::T>;
  static constexpr bool holds = true;

  NL_DEVICE HeldShare(const Rows& rows, int64_t row, Index first, Index end)
      : rows_(rows), row_(row), first_(first), end_(end) {}

  NL_DEVICE void load(const Row& x, const Row& other, bool is_given) {
    Packed packs[kPacks][2] = {};
    for_each_pack([&](int pack, Index at) {
      packs[pack][0] = x.load(at);
      if (kHasOther && is_given) packs[pack][1] = other.load(at);
    });
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      packs[pack][0].unpack(x_[pack]);
      packs[pack][1].unpack(other_[pack]);
    }
  }
  /// Only for an op that always gets its other array. Asking would cost a register too many.
  NL_DEVICE void load() { load({rows_.x, row_}, {rows_.other, row_}, true); }

  template <class Visit>
  NL_DEVICE void read(Visit visit) {
    keep([&](V x, V other, Index at) { return visit(x, other, at), x; });
  }

  template <class Visit>
  NL_DEVICE void keep(Visit visit) {
    for_each_pack([&](int pack, Index at) { transform(pack, at, visit); });
  }

  template <class Value>
  NL_DEVICE void write(const Row& out, Value value) {
    for_each_pack([&](int pack, Index at) {
      transform(pack, at, value);
      out.store(at, Packed::of(x_[pack]));
    });
  }
  template <class Value>
  NL_DEVICE void write(Value value) {
    write({rows_.out, row_}, value);
  }

 private:
  template <class Visit>
  NL_DEVICE void for_each_pack(Visit visit) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const Index at = first_ + pack * Row::width * rows_.team;
      if (at < end_) visit(pack, at);
    }
  }

  template <class Visit>
  NL_DEVICE void transform(int pack, Index at, Visit visit) {
#pragma unroll
    for (int i = 0; i < Row::width; ++i) x_[pack][i] = visit(x_[pack][i], other_[pack][i], at + i);
  }

  const Rows& rows_;
  const int64_t row_;
  const Index first_, end_;
  V x_[kPacks][Row::width], other_[kPacks][Row::width];
};

/// Of any length: it is read again for each stage, a few packs at a time.
template <class Row, bool kHasOther>
class StreamedShare {
 public:
  static constexpr bool holds = false;

  NL_DEVICE StreamedShare(const Rows& rows, int64_t row, int64_t first, int64_t end)
      : rows_(rows), row_(row), first_(first), end_(end) {}

  NL_DEVICE void load() const {}
  template <class Visit>
  NL_DEVICE void read(Visit visit) const {
    for_each_batch([&](Batch& batch) { batch.read(visit); });
  }
  template <class Visit>
  NL_DEVICE void keep(Visit visit) const {
    read(visit);
  }
  template <class Value>
  NL_DEVICE void write(Value value) const {
    const Row out(rows_.out, row_);
    for_each_batch([&](Batch& batch) { batch.write(out, value); });
  }

 private:
  static constexpr int kPacks = (Row::in_flight + kHasOther) / (1 + kHasOther);
  using Batch = HeldShare<Row, kPacks, kHasOther, int64_t>;

  template <class Visit>
  NL_DEVICE void for_each_batch(Visit visit) const {
    const Row x(rows_.x, row_), other(rows_.other, row_);
#pragma unroll 1
    for (int64_t at = first_; at < end_; at += kPacks * Row::width * rows_.team) {
      Batch batch(rows_, row_, at, end_);
      batch.load(x, other, rows_.other.starts.data);
      visit(batch);
    }
  }

  const Rows& rows_;
  const int64_t row_, first_, end_;
};

}  // namespace nonlin::cuda
