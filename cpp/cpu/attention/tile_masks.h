// Which keys of a tile each query of a block sees, from the diagonal, `where` and the bias.
#pragma once

#include "cpu/attention/key_bits.h"
#include "cpu/attention/problem.h"
#include "cpu/runtime/scratch.h"

namespace nonlin::cpu::attention {

/// What all the queries of a block see of a tile.
struct SeenKeys {
  /// None sees a key after the first `end`.
  int end;
  /// Whether one of those may be hidden from a query.
  bool is_partial;
};

/// The smallest range with the keys of all these queries that begins at a multiple of `step`.
template <class T>
KeyRange keys_of_all(const QueryMasks<T>* masks, int64_t count, int64_t step) {
  KeyRange all{kMostTileKeys, 0};
  for (const QueryMasks<T>& each : std::span(masks, count)) {
    if (each.keys.is_empty()) continue;
    all = {std::min(all.begin, each.keys.begin), std::max(all.end, each.keys.end)};
  }
  return {all.begin & -int(step), all.end};
}

template <class T>
class TileMasks {
 public:
  TileMasks(const Problem<T>& problem, int64_t most_rows)
      : problem_(problem),
        bits_(problem.layer.where || problem.layer.bias || problem.layer.keep ? 2 * most_rows : 0),
        bias_(problem.layer.bias ? most_rows : 0, kScorePitch<T>) {}

  /// Fills in the masks, whose pointers hold until the next scan.
  SeenKeys scan(const Heads& heads, Slice block, Slice tile, QueryMasks<T>* masks) {
    // Rows that lie in one place are read once, as those of a mask of padding are.
    const char *last_where = nullptr, *last_bias = nullptr;
    KeyBits of_where, of_bias;
    const T* bias = nullptr;
    bool bias_hides = false;
    const bool may_hide = heads.bias && is_worth_searching(heads.bias, block, tile);
    for (int64_t i = 0; i < block.count; ++i) {
      const int64_t row = block.first + i;
      QueryMasks<T>& own = masks[i] = {};
      const int reach = int(std::min(problem_.reach(row) - tile.first, tile.count));
      if (problem_.reach(row) <= tile.first) continue;
      own.keys = {0, reach};
      if (heads.where && is_new(last_where, heads.where.address(row, tile.first))) {
        of_where = KeyBits::of_booleans(last_where, heads.where.column_stride, tile.count);
      }
      if (heads.bias && is_new(last_bias, heads.bias.address(row, tile.first))) {
        bias = reinterpret_cast<const T*>(last_bias);
        if (!heads.bias.has_plain_rows<T>()) {
          heads.bias.copy_to(bias_[i], {row, 1}, tile);
          bias = bias_[i];
        }
        bias_hides = may_hide && problem_.kernels.hides_any(bias, tile.count);
        if (bias_hides) of_bias = not_hidden(bias, tile.count);
      }
      own.bias = bias;
      if (heads.where || bias_hides) {
        KeyBits& visible = bits_[2 * i] = KeyBits::first(reach);
        if (heads.where) visible &= of_where;
        if (bias_hides) visible &= of_bias;
        own.keys = visible.range();
        own.keys.begin &= -int(kDepthStep);
        if (!visible.has_all(own.keys)) own.visible = visible.bytes();
      }
      if (heads.keep && !own.keys.is_empty())
        own.kept = (bits_[2 * i + 1] = kept(heads, row, tile)).bytes();
    }
    const int end = keys_of_all(masks, block.count, 1).end;
    return {end, std::any_of(masks, masks + block.count, [&](const QueryMasks<T>& own) {
              return own.keys.begin > 0 || own.keys.end < end || own.visible || own.bias;
            })};
  }

 private:
  static bool is_new(const char*& last, const char* next) {
    return std::exchange(last, next) != next;
  }

  /// A search for -infinity waits for memory, and only saves work: the kernels heed it in any case.
  bool is_worth_searching(const Head& bias, Slice block, Slice tile) const {
    const auto hides = [&](int64_t row) {
      return problem_.kernels.hides_any(bias.row<T>(row, tile.first), tile.count);
    };
    return !bias.has_plain_rows<T>() || hides(block.first) || hides(block.first + block.count - 1);
  }

  static KeyBits not_hidden(const T* bias, int64_t count) {
    char booleans[kMostTileKeys];
#pragma omp simd
    for (int64_t i = 0; i < count; ++i)
      booleans[i] = bias[i] != -std::numeric_limits<T>::infinity();
    return KeyBits::of_booleans(booleans, 1, count);
  }

  KeyBits kept(const Heads& heads, int64_t row, Slice tile) const {
    const int64_t stride = heads.keep.column_stride;
    return problem_.layer.is_keep_packed
               ? KeyBits::of_packed(heads.keep.address(row, tile.first / 8), stride, tile.count)
               : KeyBits::of_booleans(heads.keep.address(row, tile.first), stride, tile.count);
  }

  const Problem<T>& problem_;
  /// For each row, what it sees and what it keeps.
  std::vector<KeyBits> bits_;
  Scratch<T> bias_;
};

}  // namespace nonlin::cpu::attention
