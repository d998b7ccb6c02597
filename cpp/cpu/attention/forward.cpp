// A block of queries goes through the keys tile by tile, with a running maximum and running sums
// (online softmax). The scores exist for a few queries and one tile at a time.
#include "cpu/attention/key_tile.h"
#include "cpu/attention/schedule.h"
#include "cpu/backend.h"
#include "cpu/runtime/float_mode.h"

namespace nonlin::cpu {
namespace attention {
namespace {

template <class T>
class Forward {
 public:
  explicit Forward(const AttentionCall& call)
      : p_(call.layer, call.y), y_(p_.of_queries(call.y, p_.value_features)) {
    for (int i = 0; i < schedule_.slots(); ++i) blocks_.emplace_back(*this);
    for (int i = 0; i < schedule_.threads(); ++i) workers_.emplace_back(*this);
  }

  void run() {
    schedule_.run([&](Team team, int64_t task) {
      Index index;
      p_.locate(task / blocks_in_head_, index, kEveryAxis);
      // Under a causal mask the last blocks take longest.
      const int64_t number = blocks_in_head_ - 1 - task % blocks_in_head_;
      run_block(team, index, Slice{0, p_.rows}.piece(number, block_rows_));
    });
  }

 private:
  static constexpr auto kEveryAxis = [](size_t) { return true; };
  static constexpr int64_t kMostSegments = 32;

  struct Block {
    explicit Block(const Forward& f)
        : q(1, f.block_rows_ * f.p_.features),
          totals(f.segments_, f.block_rows_ * f.p_.value_features),
          sums(f.segments_ * f.block_rows_) {}
    /// The queries, and for each segment the weighted sums of its values.
    Scratch<T> q, totals;
    std::vector<RunningSums<T>> sums;
  };

  struct Worker {
    explicit Worker(const Forward& f)
        : scanner(f.p_, f.block_rows_),
          masks(f.block_rows_),
          keys(f.p_, f.p_.features),
          values(f.p_, f.p_.value_features) {}
    TileMasks<T> scanner;
    std::vector<QueryMasks<T>> masks;
    KeyTile<T> keys, values;
    Scratch<T> scores{kPanelRows, kScorePitch<T>};
  };

  /// More rows share the packing of a tile, and fewer fit the cache and feed more threads.
  int64_t rows_in_block() const {
    const int64_t fitting = (192 << 10) / sizeof(T) / (p_.features + p_.value_features + 1);
    const int threads = threads_for(double(heads_) * p_.work());
    const int64_t shared =
        threads == 1 ? p_.rows : ceil_div(p_.rows, ceil_div(4 * threads, heads_));
    const int64_t most = std::clamp<int64_t>(std::min(fitting, shared), 48, 384);
    return round_up(even_piece(p_.rows, most), kPanelRows);
  }

  void run_block(Team team, const Index& index, Slice rows) {
    Block& block = blocks_[team.slot];
    const Heads heads = p_.heads(index);
    const Head y = y_[index];
    p_.read_scaled(heads.q, rows, p_.features, p_.unit, block.q[0]);
    const Slice tiles{0, p_.tiles_in_reach(rows)};
    const int64_t segments = std::max<int64_t>(tiles.pieces(segment_tiles_), 1);
    team.for_each(segments, [&](int thread, int64_t segment) {
      T* totals = block.totals[segment];
      RunningSums<T>* sums = &block.sums[segment * block_rows_];
      std::fill_n(totals, rows.count * p_.value_features, 0);
      std::fill_n(sums, rows.count, RunningSums<T>());
      const Slice own = tiles.piece(segment, segment_tiles_);
      for (int64_t i = 0; i < own.count && !should_stop(); ++i) {
        add_tile(workers_[thread], heads, own.first + i + 1 == tiles.count ? y : Head(), rows,
                 p_.tile(own.first + i), block.q[0], sums, totals);
      }
    });
    if (!should_stop()) finish(block, segments, y, rows);
  }

  /// `y` is only fetched, and may be absent.
  void add_tile(Worker& w, const Heads& heads, const Head& y, Slice rows, Slice tile, const T* q,
                RunningSums<T>* sums, T* totals) const {
    const SeenKeys seen = w.scanner.scan(heads, rows, tile, w.masks.data());
    if (seen.end == 0) return;
    w.keys.load_for_dot(heads.k, tile.first, seen);
    w.values.load_for_combine(heads.v, tile.first, seen);
    const int64_t width = p_.value_features;
    for (int64_t first = 0; first < rows.count; first += kPanelRows) {
      const int64_t count = std::min<int64_t>(kPanelRows, rows.count - first);
      const KeyRange keys = keys_of_all(&w.masks[first], count, w.keys.key_step());
      if (keys.is_empty()) continue;
      const ScoreRows<T> scores{count, &w.masks[first], w.scores[0], nullptr, nullptr, keys};
      T maxima[kPanelRows], added[kPanelRows];
      w.keys.dot(q + first * p_.features, count, keys, scores.scores,
                 heads.bias.upcoming<T>(rows.first + first, tile.first + keys.begin));
      p_.kernels.score(scores, p_.softening, maxima);
      for (int64_t i = 0; i < count; ++i) {
        T* total = totals + (first + i) * width;
        const T decay = sums[first + i].raise_to(maxima[i], p_.softening.late_rate);
        if (decay != 1) p_.panels.scale(total, total, decay, width);
        maxima[i] = sums[first + i].highest;
      }
      p_.kernels.weigh(scores, p_.softening, maxima, added);
      for (int64_t i = 0; i < count; ++i) sums[first + i].weights += added[i];
      w.values.combine(scores.scores, {scores.masks, size_t(count)}, keys, totals + first * width,
                       y.upcoming<T>(rows.first + first));
    }
  }

  void finish(Block& block, int64_t segments, const Head& y, Slice rows) const {
    const int64_t width = p_.value_features;
    const T rate = p_.softening.late_rate;
    const bool is_direct = y.has_plain_rows<T>();
    for (int64_t row = 0; row < rows.count; ++row) {
      const RunningSums<T>* each = &block.sums[row];
      const auto all = RunningSums<T>::merged(each, segments, block_rows_, rate);
      T* to = is_direct ? y.row<T>(rows.first + row) : block.totals[0] + row * width;
      bool has_begun = false;
      for (int64_t segment = 0; segment < segments; ++segment, each += block_rows_) {
        if (each->weights == 0) continue;
        (std::exchange(has_begun, true) ? p_.panels.add_scaled : p_.panels.scale)(
            to, block.totals[segment] + row * width,
            T(all.normalizer(each->highest, rate) * p_.layer.keep_gain), width);
      }
      if (!has_begun) std::fill_n(to, width, 0);
    }
    if (!is_direct) y.write(block.totals[0], rows, width);
  }

  const Problem<T> p_;
  const HeadArray y_;
  const int64_t heads_ = p_.count(kEveryAxis);
  const int64_t block_rows_ = rows_in_block(), blocks_in_head_ = ceil_div(p_.rows, block_rows_);
  /// Many queries feed the threads by themselves.
  const int64_t segment_tiles_ =
      std::max<int64_t>(p_.queries > 192 ? p_.tiles : ceil_div(p_.tiles, kMostSegments), 2);
  const int64_t segments_ = std::max<int64_t>(ceil_div(p_.tiles, segment_tiles_), 1);
  const Schedule schedule_{heads_ * blocks_in_head_, segments_,
                           p_.work() / double(blocks_in_head_)};
  std::vector<Block> blocks_;
  std::vector<Worker> workers_;
};

}  // namespace
}  // namespace attention

void CpuBackend::attention(const AttentionCall& call) const {
  if (call.y.size() == 0) return;
  const DefaultFloatMode mode;
  call.layer.compute == DType::float64 ? attention::Forward<double>(call).run()
                                       : attention::Forward<float>(call).run();
}

}  // namespace nonlin::cpu
