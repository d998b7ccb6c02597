// Four ways to take vectors through some of a tile's rows, with one interface:
//
//   for_each(visit, carry)    calls visit(position) until the rows are covered, and in between
//                             carry(), if that is given, whenever the sums have had enough terms
//   cursor(position)          where the vector at that position is
//   fill(out, value, ...)     stores value(cursor) at every position, and does a for_each too
//   Total                     a sum that keeps its accuracy
//   put_sum(field, sum)       stores each row's total
//   put_max(field, x)         stores each row's maximum, of what was kept lane by lane
//   put(field, x)             stores each row's number, which all its lanes hold
//   get(field)                each row's number, in the lanes that hold that row
//   load_aux(at, aux)         loads an auxiliary input
//   add_to_batch(at, i, x)    adds to batch sum i, which has one number for each place
//
// A cursor is a Place with `kept`, where its whole vector may be kept from one step to the next,
// and once(x), which zeroes the lanes that another position covers too.
#pragma once

#include "cpu/kernels/rows.h"
#include "cpu/sizes.h"
#include "math/sum.h"
#include "simd/lanes.h"

namespace nonlin::NL_ISA {

/// So many terms are added plainly, before their sum goes into a compensated one.
inline constexpr int64_t kPlainTerms = 8;

/// `Part` is V, or one register into which those of V are added.
template <class Part>
struct BlockSum {
  Part block, sum, lost;

  NL_INLINE void clear() { block = 0, sum = 0, lost = 0; }
  template <class V>
  NL_INLINE void add(V terms) {
    if constexpr (std::is_same_v<V, Part>) {
      block = block + terms;
    } else {
      block = block + across_registers(terms, kAdd);
    }
  }
  NL_INLINE void carry() {
    CompensatedSum<Part> both{sum, lost};
    both.add(block);
    block = 0, sum = both.sum, lost = both.lost;
  }
  NL_INLINE Part value() const { return CompensatedSum<Part>{sum + block, lost}.value(); }
};

/// A row's last vector is ragged, or else it ends with the row and overlaps the one before. That
/// needs no masked load or store, which are slow on AVX2.
enum class Fit { whole, ragged, overlapping };

/// How far along the rows, and how many of the vector's elements are new.
template <Fit kFit>
struct Position {
  int64_t along, count;
};

template <int kLength, Fit kFit>
NL_INLINE Position<kFit> last_position(int64_t length) {
  // The mask tells the compiler the count's range.
  const int64_t count = ((length - 1) & (kLength - 1)) + 1;
  if (kFit == Fit::overlapping) return {length - kLength, count};
  return length ? Position<kFit>{length - count, count} : Position<kFit>{0, 0};
}

inline constexpr auto kNothing = [](auto...) NL_LAMBDA {};

template <int kLength, class Carry>
NL_INLINE void for_each_whole(int64_t along, int64_t end, auto visit, Carry carry) {
  constexpr bool kCarries = !std::is_same_v<const Carry, decltype(kNothing)>;
  for (;; carry()) {
    const int64_t limit = along + kPlainTerms * kLength;
    for (const int64_t stop = kCarries && limit < end ? limit : end; along < stop; along += kLength)
      visit(Position<Fit::whole>{along, kLength});
    if (along >= end) return;
  }
}

template <class V, Fit kFit>
struct Cursor : Place<V, kFit == Fit::ragged> {
  int64_t kept, along;

  NL_INLINE V once(V x) const {
    if constexpr (kFit != Fit::overlapping) return x;
    V lanes = lane_numbers<V>(std::make_integer_sequence<int, V::size>());
    return select(lanes >= typename V::Scalar(V::size - this->count), x, 0);
  }
};

/// What the sweeps that go along their rows have in common. They step by kLength elements.
template <class Sweep, class T, int kLength, Fit kEnd>
struct AlongRows {
  using Step = Vec<T, kLength / Register<T>::size>;
  /// The batch sums of an overlapping vector are kept apart until add_ends(), since a load has to
  /// wait for an earlier store that it overlaps in part.
  Step* ends;

  NL_INLINE const Sweep& self() const { return static_cast<const Sweep&>(*this); }
  NL_INLINE Position<kEnd> last() const { return last_position<kLength, kEnd>(self().tile.length); }

  template <class Carry = decltype(kNothing)>
  NL_INLINE void for_each(auto visit, Carry carry = {}) const {
    if (!Sweep::kFitsOne) for_each_whole<kLength>(0, self().tile.length - kLength, visit, carry);
    visit(last());
  }
  /// The last vector is computed first, since `out` may be an input.
  NL_INLINE void fill(auto* out, auto value, auto visit, auto carry) const {
    auto at_end = value(self().cursor(last()));
    for_each(
        [&]<Fit kFit>(Position<kFit> position) NL_LAMBDA {
          auto at = self().cursor(position);
          if constexpr (kFit == Fit::whole) {
            at.store(out, value(at));
          } else {
            at.store(out, at_end);
          }
          visit(position);
        },
        carry);
  }

  template <Fit kFit>
  NL_INLINE void add_step(Position<kFit> position, int which, Step terms) const {
    if constexpr (kFit == Fit::overlapping) {
      ends[which] = ends[which] + terms;
    } else {
      Place<Step, kFit == Fit::ragged> at{position.along, position.count};
      at.store(self().tile.batch_sums[which], at.load(self().tile.batch_sums[which]) + terms);
    }
  }
  NL_INLINE void add_ends() const {
    for (int which = 0; which < kBatchSums && kEnd == Fit::overlapping; ++which) {
      Cursor<Step, kEnd> at{{last().along, last().count}, 0, 0};
      if (T* sums = self().tile.batch_sums[which])
        at.store(sums, at.load(sums) + at.once(ends[which]));
    }
  }
};

/// Short rows: each register takes one, so that their reductions overlap. Rows that `kFitOne`
/// register need no loop. A row that is left over after the full bundles fills one alone, with a
/// `row_step` of 0.
template <class V, bool kFitOne>
struct RowBundle : AlongRows<RowBundle<V, kFitOne>, typename V::Scalar, V::width,
                             kFitOne ? Fit::ragged : Fit::overlapping> {
  using T = typename V::Scalar;
  using R = Register<T>;
  static constexpr bool is_strided = true, kFitsOne = kFitOne;
  /// The rows are too short for a carry.
  struct Total {
    V sum;
    NL_INLINE void clear() { sum = 0; }
    NL_INLINE void add(V terms) { sum = sum + terms; }
  };

  const cpu::RowTile<T>& tile;
  int64_t first_row, row_step, first_kept;

  template <Fit kFit>
  struct Cursors {
    static constexpr bool is_ragged = kFit == Fit::ragged;
    int64_t offset, step, count, kept, in_order, along;

    NL_INLINE Cursor<R, kFit> in(int index) const { return {{offset + index * step, count}, 0, 0}; }
    NL_INLINE V load(const auto* run, double fill = 0) const {
      return V::generate([&](int index) NL_LAMBDA { return in(index).load(run, fill); });
    }
    NL_INLINE V masked(V x) const {
      return V::generate([&](int index) NL_LAMBDA { return in(0).masked(R::of(x.r[index])); });
    }
    NL_INLINE V once(V x) const {
      return V::generate([&](int index) NL_LAMBDA { return in(0).once(R::of(x.r[index])); });
    }
    NL_INLINE void store(auto* run, V values) const {
      values.for_each_register([&](int index, R part) NL_LAMBDA { in(index).store(run, part); });
    }
    /// The bundle's memory in its own order, which is not the order of the cursors.
    NL_INLINE void prefetch(const auto* run) const {
      if constexpr (!is_ragged) Place<V, false>{in_order, V::size}.prefetch(run);
    }
  };

  template <Fit kFit>
  NL_INLINE Cursors<kFit> cursor(Position<kFit> at) const {
    const int64_t slot = kFit == Fit::overlapping ? tile.length - at.count : at.along;
    return {first_row * tile.stride + at.along,
            row_step * tile.stride,
            at.count,
            first_kept + slot * V::registers,
            first_row * tile.stride + slot * V::registers,
            at.along};
  }
  NL_INLINE V load_aux(auto at, cpu::RowAux<T> aux) const {
    const int64_t is_own = !aux.is_shared;
    at.offset = is_own * first_row * tile.stride + at.along, at.step *= is_own;
    return at.load(aux.data);
  }
  template <Fit kFit>
  NL_INLINE void add_to_batch(Cursors<kFit> at, int which, V terms) const {
    R sum = row_step ? across_registers(terms, kAdd) : R::of(terms.r[0]);
    this->add_step(Position<kFit>{at.along, at.count}, which, sum);
  }

  NL_INLINE T* numbers(int64_t field) const { return tile.fields + field * tile.pitch + first_row; }
  NL_INLINE void put_lanes(int64_t field, R each) const {
    row_step ? void(memcpy(numbers(field), &each, V::registers * sizeof(T)))
             : void(*numbers(field) = each.r[0][0]);
  }
  NL_INLINE void put_sum(int64_t field, const Total& total) const {
    put_lanes(field, across_lanes_of_each(total.sum, kAdd));
  }
  NL_INLINE void put_max(int64_t field, V x) const {
    put_lanes(field, across_lanes_of_each(x, kMax));
  }
  NL_INLINE void put(int64_t field, V x) const {
    x.for_each_register([&](int index, R part)
                            NL_LAMBDA { numbers(field)[index * row_step] = part.r[0][0]; });
  }
  NL_INLINE V get(int64_t field) const {
    return V::generate([&](int index) NL_LAMBDA { return R(numbers(field)[index * row_step]); });
  }

  /// The rows' numbers in one register, where work on them is done once for all.
  struct InLanes {
    const T* fields;
    int64_t pitch, count;
    NL_INLINE R get(int64_t field) const { return load_first<R>(fields + field * pitch, count, 1); }
  };
  NL_INLINE InLanes in_lanes() const {
    return {numbers(0), tile.pitch, row_step ? V::registers : 1};
  }
  NL_INLINE V spread(R lanes) const {
    return V::generate([&](int index) NL_LAMBDA { return R(lanes.r[0][row_step ? index : 0]); });
  }
};

inline constexpr int64_t kLeastAligned = 512;

/// A longer row, along which all the registers go together.
template <class V, Fit kEnd, bool kAligns = false>
struct SingleRow : AlongRows<SingleRow<V, kEnd, kAligns>, typename V::Scalar, V::size, kEnd> {
  using T = typename V::Scalar;
  using Total = BlockSum<Register<T>>;
  static constexpr bool is_strided = false, kFitsOne = false;

  const cpu::RowTile<T>& tile;
  int64_t row, first_kept;

  template <Fit kFit>
  NL_INLINE Cursor<V, kFit> cursor(Position<kFit> at) const {
    return {{row * tile.stride + at.along, at.count}, first_kept + at.along, at.along};
  }
  NL_INLINE V load_aux(auto at, cpu::RowAux<T> aux) const {
    at.offset = !aux.is_shared * row * tile.stride + at.along;
    return at.load(aux.data);
  }
  template <Fit kFit>
  NL_INLINE void add_to_batch(Cursor<V, kFit> at, int which, V terms) const {
    this->add_step(Position<kFit>{at.along, at.count}, which, terms);
  }

  /// As fill(), for a long row. Its stores are aligned, or else they do not go past the caches.
  /// Only one that `may_repeat` elements can move them, with an overlapping first vector.
  NL_INLINE void fill_aligned(T* out, auto value, bool may_repeat) const
    requires kAligns
  {
    T* start = out + row * tile.stride;
    const int64_t skew = -uintptr_t(start) % sizeof(Register<T>) / sizeof(T);
    const int64_t head = may_repeat && tile.length >= kLeastAligned ? skew : 0;
    const bool streams = tile.stream && head == skew;
    V at_ends[2];
    Position<kEnd> end = this->last();
    for (int i = 0; i <= (head > 0); ++i, end.along = 0) at_ends[i] = value(cursor(end));
    for (int64_t at = head; at < tile.length - V::size; at += V::size) {
      V values = value(cursor(Position<Fit::whole>{at, V::size}));
      streams ? values.stream(start + at) : values.store(start + at);
    }
    at_ends[0].store(start + tile.length - V::size);
    if (head > 0) at_ends[1].store(start);
  }

  NL_INLINE T& number(int64_t field) const { return tile.fields[field * tile.pitch + row]; }
  NL_INLINE void put_sum(int64_t field, const Total& sum) const {
    number(field) = across_lanes(sum.value(), kAdd).r[0][0];
  }
  NL_INLINE void put_max(int64_t field, V x) const {
    number(field) = across_lanes(across_registers(x, kMax), kMax).r[0][0];
  }
  NL_INLINE void put(int64_t field, V x) const { number(field) = x.r[0][0]; }
  NL_INLINE V get(int64_t field) const { return number(field); }
};

/// The fill() of a sweep whose positions do not overlap.
NL_INLINE void fill_in_order(auto sweep, auto* out, auto value, auto visit, auto carry) {
  sweep.for_each(
      [&](auto position) NL_LAMBDA {
        auto at = sweep.cursor(position);
        at.store(out, value(at));
        visit(position);
      },
      carry);
}

/// Rows that lie side by side: each lane takes one.
template <class V, bool kRagged>
struct Columns {
  using T = typename V::Scalar;
  using Total = BlockSum<V>;
  /// The hardware's own prefetching cannot follow it.
  static constexpr bool is_strided = true;

  const cpu::RowTile<T>& tile;
  int64_t first_row, first_kept;

  template <class Carry = decltype(kNothing)>
  NL_INLINE void for_each(auto visit, Carry carry = {}) const {
    for_each_whole<1>(0, tile.length, visit, carry);
  }
  NL_INLINE Cursor<V, kRagged ? Fit::ragged : Fit::whole> cursor(auto at) const {
    return {{at.along * tile.stride + first_row, tile.rows - first_row},
            first_kept + at.along * V::size,
            at.along};
  }
  NL_INLINE V load_aux(auto at, cpu::RowAux<T> aux) const {
    return aux.is_shared ? V(aux.data[at.along]) : at.load(aux.data);
  }
  NL_INLINE void add_to_batch(auto at, int which, V terms) const {
    tile.batch_sums[which][at.along] +=
        across_lanes(across_registers(at.masked(terms), kAdd), kAdd).r[0][0];
  }
  NL_INLINE void fill(auto... arguments) const { fill_in_order(*this, arguments...); }

  NL_INLINE T* numbers(int64_t field) const { return tile.fields + field * tile.pitch + first_row; }
  NL_INLINE void put_sum(int64_t field, const Total& sum) const {
    sum.value().store(numbers(field));
  }
  NL_INLINE void put_max(int64_t field, V x) const { x.store(numbers(field)); }
  NL_INLINE void put(int64_t field, V x) const { x.store(numbers(field)); }
  NL_INLINE V get(int64_t field) const { return V::load(numbers(field)); }
};

/// A few rows side by side, packed: a vector takes `fold` elements of each, and lane l belongs to
/// row l % rows. The lanes past those are computed and dropped.
template <class V>
struct FoldedColumns {
  using T = typename V::Scalar;
  using Total = BlockSum<V>;
  static constexpr bool is_strided = false;

  const cpu::RowTile<T>& tile;
  int64_t fold;

  template <Fit kFit>
  struct At {
    int64_t offset, count, kept;
  };
  template <Fit kFit>
  struct FoldedCursor : Cursor<V, kFit> {
    NL_INLINE void store(auto* run, V values) const {
      Place<V, true>{this->offset, this->count}.store(run, values);
    }
  };

  template <class Carry = decltype(kNothing)>
  NL_INLINE void for_each(auto visit, Carry carry = {}) const {
    const int64_t size = tile.length * tile.rows, step = fold * tile.rows;
    int64_t offset = 0, kept = 0;
    const auto advance = [&]() NL_LAMBDA {
      offset += step, kept += V::size;
      if (kept % (kPlainTerms * V::size) == 0) carry();
    };
    for (; offset + V::size <= size; advance()) visit(At<Fit::whole>{offset, step, kept});
    for (; offset < size; advance()) {
      visit(At<Fit::ragged>{offset, size - offset < step ? size - offset : step, kept});
    }
  }
  template <Fit kFit>
  NL_INLINE FoldedCursor<kFit> cursor(At<kFit> at) const {
    return {{{at.offset, at.count}, at.kept, at.kept / V::size * fold}};
  }
  /// The loop gives such a tile no shared auxiliary input.
  NL_INLINE V load_aux(auto at, cpu::RowAux<T> aux) const { return at.load(aux.data); }
  NL_INLINE void add_to_batch(auto at, int which, V terms) const {
    T lanes[V::size];
    terms.store(lanes);
    T* run = tile.batch_sums[which] + at.along;
    for (int64_t lane = 0; lane < at.count; ++run) {
      T sum = 0;
      for (int64_t row = 0; row < tile.rows; ++row) sum += lanes[lane++];
      *run += sum;
    }
  }
  NL_INLINE void fill(auto... arguments) const { fill_in_order(*this, arguments...); }

  NL_INLINE T* numbers(int64_t field) const { return tile.fields + field * tile.pitch; }
  /// Combines each row's lanes as a tree.
  NL_INLINE void put_combined(int64_t field, V x, auto combine) const {
    T lanes[V::size];
    x.store(lanes);
    for (int64_t left = fold; left > 1; left -= left / 2) {
      const T* upper = lanes + (left - left / 2) * tile.rows;
      for (int64_t i = 0; i < left / 2 * tile.rows; ++i) lanes[i] = combine(lanes[i], upper[i]);
    }
    put(field, V::load(lanes));
  }
  NL_INLINE void put_sum(int64_t field, const Total& sum) const {
    put_combined(field, sum.value(), kAdd);
  }
  NL_INLINE void put_max(int64_t field, V x) const {
    put_combined(field, x, [](T a, T b) NL_LAMBDA { return a < b ? b : a; });
  }
  NL_INLINE void put(int64_t field, V x) const { x.store(numbers(field)); }
  NL_INLINE V get(int64_t field) const {
    T lanes[V::size];
    for (int64_t lane = 0, row = 0; lane < V::size;
         ++lane, row = row + 1 < tile.rows ? row + 1 : 0) {
      lanes[lane] = numbers(field)[row];
    }
    return V::load(lanes);
  }
};

}  // namespace nonlin::NL_ISA
