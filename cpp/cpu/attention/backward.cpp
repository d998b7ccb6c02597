// A block of queries goes through the keys twice. The first pass finds the weights and their
// gradients, and each query's sums of them. The second turns those into the arguments' gradients.
//
// So nothing of the forward is needed. Taking sum(p dp) as dy . y would save no product, and would
// leave a rounding error where one key has all the weight. What the first pass finds is kept for
// the second as far as a few MiB go, and is computed again for the other tiles.
#include "cpu/attention/key_tile.h"
#include "cpu/attention/schedule.h"
#include "cpu/backend.h"
#include "cpu/runtime/float_mode.h"

namespace nonlin::cpu {
namespace attention {
namespace {

template <class T>
class Backward {
 public:
  explicit Backward(const AttentionBackwardCall& call)
      : p_(call.layer, call.dy),
        dy_(p_.of_queries(call.dy, p_.value_features)),
        dq_(p_.of_queries(call.dq, p_.features)),
        dk_(p_.of_keys(call.dk, p_.features)),
        dv_(p_.of_keys(call.dv, p_.value_features)),
        dbias_(p_.of_queries(call.dbias, p_.keys)) {
    for (const HeadArray* sums : {&dk_, &dv_, &dbias_}) {
      require(!*sums || (*sums)[Index{}].template has_plain_rows<T>(),
              "a gradient that is summed must have packed rows of the compute type");
    }
    for (int i = 0; i < schedule_.slots(); ++i) blocks_.emplace_back(*this);
    for (int i = 0; i < schedule_.threads(); ++i) workers_.emplace_back(*this);
  }

  void run() {
    schedule_.run([&](Team team, int64_t task) {
      Index index;
      p_.locate(task, index, axes(false));
      for (int64_t i = 0; i < heads_in_task_ && !should_stop(); ++i) {
        p_.locate(i, index, axes(true));
        run_head(team, index);
      }
    });
  }

 private:
  static constexpr int64_t kMostSegments = 16, kKeptBytes = 6 << 20;

  /// What the first pass has found for a block and one tile.
  struct Weights {
    explicit Weights(const Backward& b)
        : arrays(b.score_arrays_, b.block_rows_ * kScorePitch<T>),
          masks(b.block_rows_),
          highest(b.block_rows_) {}
    Scratch<T> arrays;
    std::vector<QueryMasks<T>> masks;
    /// The score to which each query's weights are relative.
    std::vector<T> highest;
    SeenKeys seen{};
  };

  struct Block {
    explicit Block(const Backward& b)
        : q(1, b.block_rows_ * b.p_.features),
          dy(1, b.block_rows_ * b.p_.value_features),
          q_panels(1, b.block_rows_ * round_up(b.p_.features, kStep)),
          dy_panels(1, b.block_rows_ * round_up(b.p_.value_features, kStep)),
          dq(b.segments_, b.block_rows_ * b.p_.features),
          sums(b.segments_ * b.block_rows_) {
      for (int64_t i = 0; i < b.kept_tiles_; ++i) kept.emplace_back(b);
    }
    /// `dq` and `sums` have a part for each segment. The merged sums replace the first.
    Scratch<T> q, dy, q_panels, dy_panels, dq;
    std::vector<RunningSums<T>> sums;
    std::vector<Weights> kept;
    Heads heads;
    Head dk, dv, dbias;
    Slice rows;
  };

  struct Worker {
    explicit Worker(const Backward& b)
        : scanner(b.p_, b.block_rows_),
          keys(b.p_, b.p_.features),
          values(b.p_, b.p_.value_features),
          unkept(b),
          sums(b.block_rows_) {}
    TileMasks<T> scanner;
    KeyTile<T> keys, values;
    Weights unkept;
    std::vector<RunningSums<T>> sums;
  };

  /// Selects the leading axes that some gradient is summed over, or the others. One task takes all
  /// the heads along the former, in order.
  auto axes(bool summed) const {
    return [=, this](size_t axis) {
      return summed == std::ranges::any_of(std::array{&dq_, &dk_, &dv_, &dbias_}, [&](auto* sums) {
               return sums->is_broadcast_along(axis);
             });
    };
  }

  void run_head(Team team, const Index& index) {
    Block& block = blocks_[team.slot];
    block.heads = p_.heads(index);
    block.dk = dk_[index], block.dv = dv_[index], block.dbias = dbias_[index];
    team.for_each(p_.tiles, [&](int, int64_t tile) {
      if (dk_ && dk_.is_first_visit(index)) clear(block.dk, p_.tile(tile), p_.features);
      if (dv_ && dv_.is_first_visit(index)) clear(block.dv, p_.tile(tile), p_.value_features);
    });
    const Slice all{0, p_.rows};
    for (int64_t i = 0; i < all.pieces(block_rows_) && !should_stop(); ++i) {
      block.rows = all.piece(i, block_rows_);
      run_block(team, index, block);
    }
  }

  static void clear(const Head& head, Slice rows, int64_t columns) {
    for (int64_t i = 0; i < rows.count; ++i) std::fill_n(head.row<T>(rows.first + i), columns, 0);
  }

  void run_block(Team team, const Index& index, Block& block) {
    const Slice rows = block.rows, tiles{0, p_.tiles_in_reach(rows)};
    const int64_t segments = std::max<int64_t>(tiles.pieces(segment_tiles_), 1);
    const int64_t dq_size = rows.count * p_.features;
    p_.read_scaled(block.heads.q, rows, p_.features, p_.unit, block.q[0]);
    p_.read_scaled(dy_[index], rows, p_.value_features, T(p_.layer.keep_gain), block.dy[0]);
    const auto for_each_tile = [&](auto start, auto visit) {
      team.for_each(segments, [&](int thread, int64_t segment) {
        start(segment);
        const Slice own = tiles.piece(segment, segment_tiles_);
        for (int64_t tile = own.first; tile < own.first + own.count && !should_stop(); ++tile) {
          Worker& w = workers_[thread];
          visit(w, segment, p_.tile(tile), tile < kept_tiles_ ? block.kept[tile] : w.unkept);
        }
      });
    };

    for_each_tile(
        [&](int64_t segment) {
          std::fill_n(&block.sums[segment * block_rows_], rows.count, RunningSums<T>());
        },
        [&](Worker& w, int64_t segment, Slice tile, Weights& weights) {
          weigh(w, block, tile, weights, &block.sums[segment * block_rows_]);
        });
    if (should_stop()) return;
    merge(block, segments);
    for_each_tile([&](int64_t segment) { std::fill_n(block.dq[segment], dq_ ? dq_size : 0, 0); },
                  [&](Worker& w, int64_t segment, Slice tile, Weights& weights) {
                    if (&weights == &w.unkept) {
                      std::copy_n(block.sums.begin(), rows.count, w.sums.begin());
                      weigh(w, block, tile, weights, w.sums.data());
                    }
                    add_gradients(w, block, tile, weights, block.dq[segment]);
                  });
    if (!dq_ || should_stop()) return;
    for (int64_t i = 1; i < segments; ++i)
      p_.panels.add_scaled(block.dq[0], block.dq[i], 1, dq_size);
    p_.panels.scale(block.dq[0], block.dq[0], T(p_.layer.scale), dq_size);
    dq_[index].write(block.dq[0], rows, p_.features, !dq_.is_first_visit(index));
  }

  ScoreRows<T> rows_of(const Weights& weights, int64_t first, int64_t count,
                       KeyRange padded) const {
    const auto at = [&](int array) { return weights.arrays[array] + first * kScorePitch<T>; };
    return {count, &weights.masks[first], at(0), at(1), score_arrays_ > 2 ? at(2) : nullptr,
            padded};
  }

  void weigh(Worker& w, const Block& block, Slice tile, Weights& found,
             RunningSums<T>* sums) const {
    found.seen = w.scanner.scan(block.heads, block.rows, tile, found.masks.data());
    if (found.seen.end == 0) return;
    w.keys.load_for_dot(block.heads.k, tile.first, found.seen);
    w.values.load_for_dot(block.heads.v, tile.first, found.seen);
    for (int64_t first = 0; first < block.rows.count; first += kPanelRows) {
      const int64_t count = std::min<int64_t>(kPanelRows, block.rows.count - first);
      const KeyRange keys = keys_of_all(&found.masks[first], count, w.keys.key_step());
      if (keys.is_empty()) continue;
      const ScoreRows<T> scores = rows_of(found, first, count, keys);
      T *maxima = &found.highest[first], added[kPanelRows], weighted[kPanelRows];
      w.keys.dot(
          block.q[0] + first * p_.features, count, keys, scores.scores,
          block.heads.bias.template upcoming<T>(block.rows.first + first, tile.first + keys.begin));
      p_.kernels.score(scores, p_.softening, maxima);
      w.values.dot(block.dy[0] + first * p_.value_features, count, keys, scores.gradients);
      for (int64_t i = 0; i < count; ++i) {
        sums[first + i].raise_to(maxima[i], p_.softening.late_rate);
        maxima[i] = sums[first + i].highest;
      }
      p_.kernels.weigh_gradients(scores, p_.softening, maxima, added, weighted);
      for (int64_t i = 0; i < count; ++i) {
        sums[first + i].weights += added[i], sums[first + i].gradients += weighted[i];
      }
    }
  }

  /// Also packs the queries and dy, which are zeros for a query that sees no key.
  void merge(Block& block, int64_t segments) const {
    const int64_t count = block.rows.count, size = count * p_.panels.width;
    const int64_t features = p_.features, value_features = p_.value_features;
    for (int64_t row = 0; row < count; ++row) {
      RunningSums<T>& sums = block.sums[row];
      sums = RunningSums<T>::merged(&sums, segments, block_rows_, p_.softening.late_rate);
      if (sums.weights != 0) continue;
      std::fill_n(block.q[0] + row * features, features, 0);
      std::fill_n(block.dy[0] + row * value_features, value_features, 0);
    }
    T* q = block.q_panels[0];
    p_.panels.pack({block.q[0], count, features, features, q, size});
    p_.panels.scale(q, q, p_.softening.rate, count * round_up(features, p_.panels.width));
    p_.panels.pack({block.dy[0], count, value_features, value_features, block.dy_panels[0], size});
  }

  void add_gradients(Worker& w, const Block& block, Slice tile, Weights& found, T* dq) const {
    if (found.seen.end == 0) return;
    if (dq_) w.keys.load_for_combine(block.heads.k, tile.first, found.seen);
    // The masks' pointers have not lasted since the first pass.
    if (dq_ && w.keys.has_extremes())
      w.scanner.scan(block.heads, block.rows, tile, found.masks.data());
    for (int64_t first = 0; first < block.rows.count; first += kPanelRows) {
      const int64_t count = std::min<int64_t>(kPanelRows, block.rows.count - first);
      Normalizing<T> normalizing[kPanelRows];
      for (int64_t i = 0, row = first; i < count; ++i, ++row) {
        const RunningSums<T>& sums = block.sums[row];
        normalizing[i] = {};
        if (found.masks[row].keys.is_empty() || sums.weights == 0) continue;
        normalizing[i] = {
            T(sums.normalizer(found.highest[row], p_.softening.late_rate)),
            T(sums.gradients / sums.weights),
            dbias_ ? block.dbias.template row<T>(block.rows.first + row, tile.first) : nullptr};
      }
      const ScoreRows<T> scores = rows_of(found, first, count, {0, found.seen.end});
      p_.kernels.differentiate(scores, normalizing);
      const KeyRange keys = keys_of_all(scores.masks, count, w.keys.key_step());
      if (dq_ && !keys.is_empty()) {
        w.keys.combine(scores.gradients, {scores.masks, size_t(count)}, keys,
                       dq + first * p_.features);
      }
    }
    if (dv_) add_to_keys(block, found, 0, block.dy_panels[0], p_.value_features, block.dv, tile);
    if (dk_) add_to_keys(block, found, 1, block.q_panels[0], p_.features, block.dk, tile);
  }

  /// Adds the transpose of one of the arrays times the block's panels to the tile's rows.
  void add_to_keys(const Block& block, const Weights& found, int array, const T* panels,
                   int64_t columns, const Head& sums, Slice tile) const {
    const int64_t width = p_.panels.width;
    for (int key = 0; key < found.seen.end; key += kPanelRows) {
      const int count = std::min(kPanelRows, found.seen.end - key);
      const auto sees_none = [&](int64_t row) {
        const KeyRange own = found.masks[row].keys;
        return own.end <= key || own.begin >= key + count;
      };
      int64_t begin = 0, end = block.rows.count;
      while (begin < end && sees_none(begin)) ++begin;
      while (begin < end && sees_none(end - 1)) --end;
      if (begin == end) continue;
      p_.panels.multiply(
          {{count, columns, end - begin, found.arrays[array] + begin * kScorePitch<T> + key, 1,
            kScorePitch<T>, panels + begin * width, block.rows.count * width,
            sums.row<T>(tile.first + key), sums.pitch<T>(), true},
           sums.upcoming<T>(tile.first + key)});
    }
  }

  const Problem<T> p_;
  const HeadArray dy_, dq_, dk_, dv_, dbias_;
  const int score_arrays_ = p_.softening.cap == 0 ? 2 : 3;
  /// How many rows of tiles can be kept.
  const int64_t kept_rows_ = kKeptBytes / sizeof(T) / kScorePitch<T> / score_arrays_;
  const int64_t most_rows_ = std::clamp<int64_t>(
      kept_rows_ / std::max<int64_t>(p_.tiles, 1) / kPanelRows * kPanelRows, 48, 132);
  const int64_t kept_tiles_ = std::min(p_.tiles, kept_rows_ / most_rows_);
  const int64_t block_rows_ = round_up(even_piece(p_.rows, most_rows_), kPanelRows);
  const int64_t segment_tiles_ = std::max<int64_t>(ceil_div(p_.tiles, kMostSegments), 1);
  const int64_t segments_ = std::max<int64_t>(ceil_div(p_.tiles, segment_tiles_), 1);
  const int64_t heads_in_task_ = p_.count(axes(true));
  const Schedule schedule_{p_.count(axes(false)), segments_,
                           2.5 * double(heads_in_task_) * p_.work()};
  std::vector<Block> blocks_;
  std::vector<Worker> workers_;
};

}  // namespace
}  // namespace attention

void CpuBackend::attention_backward(const AttentionBackwardCall& call) const {
  require(call.dy.size() > 0 && attention::length_of(call.layer.k, 2) > 0,
          "the gradients of no terms are zeros");
  const DefaultFloatMode mode;
  call.layer.compute == DType::float64 ? attention::Backward<double>(call).run()
                                       : attention::Backward<float>(call).run();
}

}  // namespace nonlin::cpu
