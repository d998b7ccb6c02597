// What attention does between its products, for a few queries and one tile of keys.
#pragma once

#include <cstdint>
#include <limits>

namespace nonlin::cpu {

inline constexpr int kMostTileKeys = 256;
/// From one query's scores to the next. The odd cache line spreads a column over the cache's sets.
template <class T>
inline constexpr int64_t kScorePitch = kMostTileKeys + 64 / sizeof(T);

/// Keys of a tile.
struct KeyRange {
  int begin, end;

  bool is_empty() const { return end <= begin; }
};

/// What a query sees of a tile. The pointers lead to the tile's first key, and may be null.
template <class T>
struct QueryMasks {
  /// It begins at a multiple of kDepthStep, and holds every key that the query sees.
  KeyRange keys;
  /// A bit for each key. Without the first, only the bias hides any of the range.
  const uint8_t *visible, *kept;
  const T* bias;

  bool sees(int key) const {
    return keys.begin <= key && key < keys.end && (!visible || visible[key / 8] >> key % 8 & 1) &&
           !(bias && bias[key] == -std::numeric_limits<T>::infinity());
  }
};

/// The rows of its arrays are kScorePitch apart, and are written in whole registers.
template <class T>
struct ScoreRows {
  int64_t rows;
  const QueryMasks<T>* masks;
  /// The products with the keys, then the scores, then the weights.
  T* scores;
  /// Only in the backward: the weights' gradients, and under a cap each score's tanh.
  T *gradients, *tanhs;
  /// The keys that the next product will read. Those outside a query's own get zeros.
  KeyRange padded;
};

template <class T>
struct Softening {
  /// A product times `rate` is a score before its cap, if any, and its bias.
  T rate, cap;
  /// Multiplies the scores' differences. It is the rate, if that is all there is to a score.
  T late_rate;
  /// The weights are 2^-shift times e^(score - max), so that no sum of values overflows.
  int shift;
  bool is_rate_late;
};

/// How a query's weights become probabilities p, and the sum of p dp over all its keys.
template <class T>
struct Normalizing {
  T factor, mean_gradient;
  /// Where to add the scores' gradients, or null.
  T* dbias;
};

template <class T>
struct AttentionKernels {
  /// Whether any is -infinity.
  bool (*hides_any)(const T* bias, int64_t count);
  bool (*are_finite)(const T* first, int64_t rows, int64_t columns, int64_t pitch);
  /// Makes the scores, and gives each row's largest, which is at least the type's lowest number.
  void (*score)(const ScoreRows<T>&, const Softening<T>&, T* maxima);
  /// Makes the weights, and gives each row's sum. Those that are dropped then become 0.
  void (*weigh)(const ScoreRows<T>&, const Softening<T>&, const T* maxima, T* sums);
  /// For the backward, where they get a minus sign instead and their gradients become 0. It also
  /// sums the weights times their gradients.
  void (*weigh_gradients)(const ScoreRows<T>&, const Softening<T>&, const T* maxima, T* sums,
                          T* weighted_sums);
  /// Turns those weights into the probabilities that are kept, and their gradients into those of
  /// the scores before the cap.
  void (*differentiate)(const ScoreRows<T>&, const Normalizing<T>*);
};

}  // namespace nonlin::cpu
