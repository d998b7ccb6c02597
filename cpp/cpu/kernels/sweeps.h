// Four ways to take vectors through some of a tile's rows, with one interface:
//
//   for_each(visit)       calls visit(position) until the rows are covered
//   cursor(position)      where the vector at that position is
//   fill(out, value)      stores value(cursor) at every position
//   Total                 a sum that keeps its accuracy
//   put_sum(field, sum)   stores each row's total
//   put_max(field, x)     stores each row's maximum, of what was kept lane by lane
//   put(field, x)         stores each row's number, which all its lanes hold
//   get(field)            each row's number, in the lanes that hold that row
//   load_shared(at, run)  loads from a run with one number for each place, which all rows share
//   add_shared(at, ...)   adds to such a run
//
// A cursor is a Place with `kept`, where its whole vector may be kept from one step to the next.
#pragma once

#include "cpu/kernels/rows.h"
#include "cpu/sizes.h"
#include "math/sum.h"
#include "simd/lanes.h"

namespace nonlin::NL_ISA {

/// How far along the rows, and how many elements are left of them where a vector's worth is not.
/// The count is taken with a mask, which tells the compiler its range.
template <bool kRagged>
struct Position {
  int64_t along, count;
};

template <int kLength, class Visit>
NL_INLINE void for_each_position(int64_t length, Visit visit) {
  int64_t along = 0;
  for (; along + kLength <= length; along += kLength) visit(Position<false>{along, kLength});
  if constexpr (kLength > 1)
    if (along < length) visit(Position<true>{along, length & (kLength - 1)});
}

template <class V, bool kRagged>
struct Cursor : Place<V, kRagged> {
  int64_t kept, along;
};

/// Short rows: each register takes one, so that their reductions overlap. Rows that `kFitOne`
/// register need no loop. A row that is left over after the full bundles fills one alone, with
/// kRowStep 0.
template <class T, bool kFitOne = false, int kRowStep = 1>
struct RowBundle {
  using V = Vec<T>;
  using R = Register<T>;
  using Total = PlainSum<V>;
  static constexpr bool is_strided = true;

  const cpu::RowTile<T>& tile;
  int64_t first_row, first_kept;

  template <bool kRagged>
  struct Cursors {
    static constexpr bool is_ragged = kRagged;
    int64_t offset, step, count, kept, in_order, along;

    NL_INLINE Place<R, kRagged> in(int index) const { return {offset + index * step, count}; }
    NL_INLINE V load(const T* run, double fill = 0) const {
      return V::generate([&](int index) NL_LAMBDA { return in(index).load(run, fill); });
    }
    NL_INLINE V masked(V values) const {
      return V::generate([&](int index)
                             NL_LAMBDA { return in(index).masked(R::of(values.r[index])); });
    }
    NL_INLINE void store(T* run, V values) const {
      values.for_each_register([&](int index, R part) NL_LAMBDA { in(index).store(run, part); });
    }
    /// The bundle's memory in its own order, which is not the order of the cursors.
    NL_INLINE void prefetch(const T* run) const {
      if constexpr (!kRagged) Place<V, false>{in_order, V::size}.prefetch(run);
    }
  };

  NL_INLINE void for_each(auto visit) const {
    if constexpr (kFitOne) {
      visit(Position<true>{0, tile.length & (2 * V::width - 1)});
    } else {
      for_each_position<V::width>(tile.length, visit);
    }
  }
  template <bool kRagged>
  NL_INLINE Cursors<kRagged> cursor(Position<kRagged> at) const {
    return {first_row * tile.stride + at.along,
            kRowStep * tile.stride,
            at.count,
            first_kept + at.along * V::registers,
            first_row * tile.stride + at.along * V::registers,
            at.along};
  }
  template <bool kRagged>
  NL_INLINE V load_shared(Cursors<kRagged> at, const T* run) const {
    R shared = Place<R, kRagged>{at.along, at.count}.load(run);
    return V::generate([&](int) NL_LAMBDA { return shared; });
  }
  template <bool kRagged>
  NL_INLINE void add_shared(Cursors<kRagged> at, T* run, V terms) const {
    Place<R, kRagged> place{at.along, at.count};
    place.store(run,
                place.load(run) + (kRowStep ? across_registers(terms, kAdd) : R::of(terms.r[0])));
  }
  template <class Value>
  NL_INLINE void fill(T* out, Value value) const {
    for_each([&](auto position)
                 NL_LAMBDA { cursor(position).store(out, value(cursor(position))); });
  }

  NL_INLINE T* numbers(int64_t field) const { return tile.fields + field * tile.pitch + first_row; }
  NL_INLINE void put_lanes(int64_t field, R each) const {
    *numbers(field) = each.r[0][0];
    if (kRowStep) memcpy(numbers(field), &each, V::registers * sizeof(T));
  }
  NL_INLINE void put_sum(int64_t field, const Total& sum) const {
    put_lanes(field, across_lanes_of_each(sum.value(), kAdd));
  }
  NL_INLINE void put_max(int64_t field, V x) const {
    put_lanes(field, across_lanes_of_each(x, kMax));
  }
  NL_INLINE void put(int64_t field, V x) const {
    x.for_each_register([&](int index, R part)
                            NL_LAMBDA { numbers(field)[index * kRowStep] = part.r[0][0]; });
  }
  NL_INLINE V get(int64_t field) const {
    return V::generate([&](int index) NL_LAMBDA { return R(numbers(field)[index * kRowStep]); });
  }
};

/// A longer row, along which all the registers go together.
template <class T>
struct SingleRow {
  using V = Vec<T>;
  using R = Register<T>;
  static constexpr bool is_strided = false;
  struct Total {
    CompensatedSum<R> sum;
    NL_INLINE void add(V terms) { sum.add(across_registers(terms, kAdd)); }
  };

  const cpu::RowTile<T>& tile;
  int64_t row, first_kept;

  NL_INLINE void for_each(auto visit) const { for_each_position<V::size>(tile.length, visit); }
  template <bool kRagged>
  NL_INLINE Cursor<V, kRagged> cursor(Position<kRagged> at) const {
    return {{row * tile.stride + at.along, at.count}, first_kept + at.along, at.along};
  }
  template <bool kRagged>
  NL_INLINE V load_shared(Cursor<V, kRagged> at, const T* run) const {
    return Place<V, kRagged>{at.along, at.count}.load(run);
  }
  template <bool kRagged>
  NL_INLINE void add_shared(Cursor<V, kRagged> at, T* run, V terms) const {
    Place<V, kRagged>{at.along, at.count}.store(run, load_shared(at, run) + terms);
  }
  /// Starts with a short store, so that the others are aligned.
  template <class Value>
  NL_INLINE void fill(T* out, Value value) const {
    T* start = out + row * tile.stride;
    // A long row's last block can be shorter than the way to an aligned address.
    const int64_t head = -uintptr_t(start) % sizeof(R) / sizeof(T);
    int64_t at = 0;
    for (int64_t ragged = head < tile.length ? head : tile.length;; ragged = tile.length - at) {
      auto end = cursor(Position<true>{at, ragged});
      if (ragged > 0) end.store(out, value(end));
      if ((at += ragged) == tile.length) return;
      for (; at + V::size <= tile.length; at += V::size) {
        V values = value(cursor(Position<false>{at, V::size}));
        tile.stream ? values.stream(start + at) : values.store(start + at);
      }
    }
  }

  NL_INLINE T& number(int64_t field) const { return tile.fields[field * tile.pitch + row]; }
  NL_INLINE void put_sum(int64_t field, const Total& sum) const {
    number(field) = across_lanes(sum.sum.value(), kAdd).r[0][0];
  }
  NL_INLINE void put_max(int64_t field, V x) const {
    number(field) = across_lanes(across_registers(x, kMax), kMax).r[0][0];
  }
  NL_INLINE void put(int64_t field, V x) const { number(field) = x.r[0][0]; }
  NL_INLINE V get(int64_t field) const { return number(field); }
};

/// Rows that lie side by side: each lane takes one.
template <class T, bool kRagged>
struct Columns {
  using V = Vec<T>;
  using Total = CompensatedSum<V>;
  /// The hardware's own prefetching cannot follow it.
  static constexpr bool is_strided = true;

  const cpu::RowTile<T>& tile;
  int64_t first_row, first_kept;

  NL_INLINE void for_each(auto visit) const { for_each_position<1>(tile.length, visit); }
  NL_INLINE Cursor<V, kRagged> cursor(auto at) const {
    return {{at.along * tile.stride + first_row, tile.rows - first_row},
            first_kept + at.along * V::size,
            at.along};
  }
  NL_INLINE V load_shared(auto at, const T* run) const { return run[at.along]; }
  NL_INLINE void add_shared(auto at, T* run, V terms) const {
    run[at.along] += across_lanes(across_registers(at.masked(terms), kAdd), kAdd).r[0][0];
  }
  template <class Value>
  NL_INLINE void fill(T* out, Value value) const {
    for_each([&](auto position)
                 NL_LAMBDA { cursor(position).store(out, value(cursor(position))); });
  }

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
template <class T>
struct FoldedColumns {
  using V = Vec<T>;
  using Total = CompensatedSum<V>;
  static constexpr bool is_strided = false;

  const cpu::RowTile<T>& tile;
  int64_t fold;

  template <bool kRagged>
  struct At {
    int64_t offset, count, kept;
  };
  template <bool kRagged>
  struct FoldedCursor : Cursor<V, kRagged> {
    NL_INLINE void store(T* run, V values) const {
      store_first(run + this->offset, this->count, values);
    }
  };

  NL_INLINE void for_each(auto visit) const {
    const int64_t size = tile.length * tile.rows, step = fold * tile.rows;
    int64_t offset = 0, kept = 0;
    for (; offset + V::size <= size; offset += step, kept += V::size) {
      visit(At<false>{offset, step, kept});
    }
    for (; offset < size; offset += step, kept += V::size) {
      visit(At<true>{offset, size - offset < step ? size - offset : step, kept});
    }
  }
  template <bool kRagged>
  NL_INLINE FoldedCursor<kRagged> cursor(At<kRagged> at) const {
    return {{{at.offset, at.count}, at.kept, at.kept / V::size * fold}};
  }
  /// The loop gives such a tile no shared auxiliary input.
  NL_INLINE V load_shared(auto, const T*) const { __builtin_unreachable(); }
  NL_INLINE void add_shared(auto at, T* run, V terms) const {
    T lanes[V::size];
    terms.store(lanes);
    run += at.along;
    for (int64_t lane = 0; lane < at.count; ++run) {
      T sum = 0;
      for (int64_t row = 0; row < tile.rows; ++row) sum += lanes[lane++];
      *run += sum;
    }
  }
  template <class Value>
  NL_INLINE void fill(T* out, Value value) const {
    for_each([&](auto position)
                 NL_LAMBDA { cursor(position).store(out, value(cursor(position))); });
  }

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
