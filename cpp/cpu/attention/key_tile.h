// A tile of the keys or the values, as the right factor of a product with a few queries' rows.
#pragma once

#include "cpu/attention/tile_masks.h"

namespace nonlin::cpu::attention {

template <class T>
class KeyTile {
 public:
  KeyTile(const Problem<T>& problem, int64_t features)
      : problem_(problem),
        features_(features),
        room_(round_up(std::min(problem.tile_keys, problem.keys), kStep)),
        copied_(1, room_ * features),
        panels_(!problem.is_thin, room_ * round_up(features + 1, kStep)) {}

  /// For dot(), or else for combine(). Keys that no query sees become zeros.
  void load(const Head& head, int64_t first, const SeenKeys& seen, bool for_dot) {
    const bool has_holes = !seen.bits.has_all({0, seen.end});
    if (head.has_plain_rows<T>() && !has_holes) {
      rows_ = head.row<T>(first), pitch_ = head.pitch<T>();
    } else {
      rows_ = copied_[0], pitch_ = features_;
      head.copy_to(copied_[0], {first, seen.end}, {0, features_});
      for (int key = 0; has_holes && key < seen.end; ++key) {
        if (!seen.bits[key]) std::fill_n(copied_[0] + key * features_, features_, 0);
      }
    }
    if (problem_.is_thin) return;
    const PanelKernels<T>& kernels = problem_.panels;
    panel_size_ = kernels.width * (for_dot ? round_up(features_, kDepthStep) : seen.end);
    (for_dot ? kernels.pack_transposed
             : kernels.pack)({rows_, seen.end, features_, pitch_, panels_[0], panel_size_});
  }

  /// Where the ranges of these two must begin.
  int64_t key_step() const { return std::max(problem_.panels.width, kDepthStep); }

  /// Each of `count` packed rows times each key, as rows of scores.
  void dot(const T* rows, int64_t count, KeyRange keys, T* scores) const {
    const int64_t n = keys.end - keys.begin;
    if (problem_.is_thin) {
      return problem_.thin.dot_rows({count, n, features_, rows, features_, 1,
                                     rows_ + keys.begin * pitch_, pitch_, scores + keys.begin,
                                     kScorePitch<T>, false});
    }
    // The exponential magnifies a score's error, and BLAS sums a small product in many lanes.
    const int64_t width = problem_.panels.width, most_terms = problem_.queries <= 32 ? 16 : 128;
    problem_.panels.multiply({count, n, features_, rows, features_, 1,
                              panels_[0] + keys.begin / width * panel_size_, panel_size_,
                              scores + keys.begin, kScorePitch<T>, false, most_terms});
  }

  /// Adds the keys, weighted by each of `count` rows of scores, to as many packed sums.
  void combine(const T* weights, int64_t count, KeyRange keys, T* sums) const {
    const int64_t k = keys.end - keys.begin;
    weights += keys.begin;
    if (problem_.is_thin) {
      return problem_.thin.combine_rows({count, features_, k, weights, kScorePitch<T>, 1,
                                         rows_ + keys.begin * pitch_, pitch_, sums, features_,
                                         true});
    }
    problem_.panels.multiply({count, features_, k, weights, kScorePitch<T>, 1,
                              panels_[0] + keys.begin * problem_.panels.width, panel_size_, sums,
                              features_, true});
  }

 private:
  const Problem<T>& problem_;
  const int64_t features_, room_;
  Scratch<T> copied_, panels_;
  const T* rows_ = nullptr;
  int64_t pitch_ = 0, panel_size_ = 0;
};

}  // namespace nonlin::cpu::attention
