// A tile of the keys or the values, as the right factor of a product with a few queries' rows.
#pragma once

#include "cpu/attention/tile_masks.h"

namespace nonlin::cpu::attention {

template <class T>
class KeyTile {
 public:
  KeyTile(const Problem<T>& problem, int64_t features)
      : p_(problem),
        features_(features),
        room_(round_up(std::min(problem.tile_keys, problem.keys), kStep)),
        copied_(2, room_ * features),
        panels_(!problem.is_thin, room_ * round_up(features + 1, kStep)) {}

  /// Where the ranges of keys in a product must begin.
  int64_t key_step() const { return std::max(p_.panels.width, kDepthStep); }

  void load_for_dot(const Head& head, int64_t first, SeenKeys seen) {
    find_rows(head, first, seen.end);
    panel_size_ = p_.panels.width * round_up(features_, kDepthStep);
    if (!p_.is_thin) p_.panels.pack_transposed(packing(seen.end));
  }

  /// Writes the products of so many packed rows with the keys, as rows of scores.
  void dot(const T* rows, int64_t count, KeyRange keys, T* scores, Upcoming<T> next = {}) const {
    const int64_t n = keys.end - keys.begin;
    scores += keys.begin;
    if (p_.is_thin) {
      return p_.thin.dot_rows({count, n, features_, rows, features_, 1, rows_ + keys.begin * pitch_,
                               pitch_, scores, kScorePitch<T>, false});
    }
    // The exponential magnifies a score's error, and BLAS sums a small product in many lanes.
    const int64_t most_terms = p_.queries <= 32 ? 16 : 128;
    p_.panels.multiply({{count, n, features_, rows, features_, 1,
                         panels_[0] + keys.begin / p_.panels.width * panel_size_, panel_size_,
                         scores, kScorePitch<T>, false},
                        next,
                        most_terms});
  }

  void load_for_combine(const Head& head, int64_t first, SeenKeys seen) {
    find_rows(head, first, seen.end);
    has_extremes_ = seen.is_partial && !p_.kernels.are_finite(rows_, seen.end, features_, pitch_);
    if (has_extremes_) set_extremes_aside(seen.end);
    panel_size_ = p_.panels.width * seen.end;
    if (!p_.is_thin) p_.panels.pack(packing(seen.end));
  }

  bool has_extremes() const { return has_extremes_; }

  /// Adds the keys, weighted by each row of `weights`, to as many packed sums.
  void combine(const T* weights, std::span<const QueryMasks<T>> masks, KeyRange keys, T* sums,
               Upcoming<T> next = {}) const {
    const int64_t count = masks.size(), k = keys.end - keys.begin;
    const T* values =
        p_.is_thin ? rows_ + keys.begin * pitch_ : panels_[0] + keys.begin * p_.panels.width;
    const ThinProduct<T> product{
        count,          features_, k,      weights + keys.begin,
        kScorePitch<T>, 1,         values, p_.is_thin ? pitch_ : panel_size_,
        sums,           features_, true};
    p_.is_thin ? p_.thin.combine_rows(product) : p_.panels.multiply({product, next});
    for (int64_t row = 0; has_extremes_ && row < count; ++row) {
      for (int key = keys.begin; key < keys.end; ++key) {
        if (!is_extreme_[key] || !masks[row].sees(key)) continue;
        p_.panels.add_scaled(sums + row * features_, copied_[1] + key * features_,
                             weights[row * kScorePitch<T> + key], features_);
      }
    }
  }

 private:
  void find_rows(const Head& head, int64_t first, int count) {
    if (head.has_plain_rows<T>()) {
      rows_ = head.row<T>(first), pitch_ = head.pitch<T>();
    } else {
      rows_ = copied_[0], pitch_ = features_;
      head.copy_to(copied_[0], {first, count}, {0, features_});
    }
  }

  Packing<T> packing(int count) const {
    return {rows_, count, features_, pitch_, panels_[0], panel_size_};
  }

  /// An infinity or a NaN would spoil the sums of the queries that give it a weight of 0. So those
  /// entries go to a matrix of their own, which is added only for the queries that see them.
  void set_extremes_aside(int count) {
    for (int key = 0; key < count; ++key) {
      is_extreme_[key] = false;
      for (int64_t i = 0; i < features_; ++i) {
        const T entry = rows_[key * pitch_ + i];
        const bool is_finite = std::isfinite(entry);
        copied_[is_finite][key * features_ + i] = 0;
        copied_[!is_finite][key * features_ + i] = entry;
        is_extreme_[key] |= !is_finite;
      }
    }
    rows_ = copied_[0], pitch_ = features_;
  }

  const Problem<T>& p_;
  const int64_t features_, room_;
  /// The rows, where they cannot be used as they lie, and the entries that are not finite.
  Scratch<T> copied_, panels_;
  const T* rows_ = nullptr;
  int64_t pitch_ = 0, panel_size_ = 0;
  bool has_extremes_ = false, is_extreme_[kMostTileKeys] = {};
};

}  // namespace nonlin::cpu::attention
