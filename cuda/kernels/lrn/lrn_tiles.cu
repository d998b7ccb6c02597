// An array is taken as planes of lines. The window has taps on the lines around an element's own,
// taps along its line, or both.
#include <optional>

#include "cuda/kernels/lrn/lrn.h"

namespace nonlin::cuda {
namespace {

/// With fewer elements inside a lone window axis, that axis is taken into the lines.
constexpr int64_t kShortestLine = 32;
constexpr int64_t kMaxTaps = 33;
/// Six blocks fit a multiprocessor of Hopper with this much each.
constexpr int kSharedBytes = 36 << 10;
constexpr int64_t kMaxCells = 4096, kMinTilePlaces = 64;

/// The cells of shared memory that a window reaches on each side, in lines and in places.
struct Margins {
  int above, below, left, right;

  NL_INLINE Margins mirrored() const { return {below, above, right, left}; }
  NL_INLINE Margins operator+(Margins other) const {
    return {above + other.above, below + other.below, left + other.left, right + other.right};
  }
};

struct Tiling {
  int64_t planes, lines, places;
  Margins window;
  /// The places from one tap to the next along a line, and how many taps there are each way.
  int step, taps_along, taps_across;
  /// Around a tile, for all that it reads.
  Margins margins;
  int tile_lines, tile_places;
  unsigned down, across;

  NL_INLINE int pitch() const { return margins.left + tile_places + margins.right; }
  NL_INLINE int cells() const { return (margins.above + tile_lines + margins.below) * pitch(); }
  /// For x, for a backward's two terms, and for the sums along the lines of a square window.
  NL_INLINE int buffers(bool is_backward) const {
    return 1 + 2 * is_backward + (taps_along > 1 && taps_across > 1);
  }
};

std::optional<Tiling> choose_tiling(const LrnProblem& problem, bool is_backward) {
  WindowAxis across = problem.first, along = problem.second;
  int64_t planes = problem.outer;
  if (along.length == 1 && problem.inner < kShortestLine) {
    along = across, across = {planes, 0, 0}, planes = 1;
  }
  const int64_t step = along.span() > 0 ? problem.inner : 1;
  if (std::max(across.span(), along.span()) >= kMaxTaps || step > kMaxCells) return {};

  Tiling tiling{};
  tiling.planes = planes, tiling.lines = across.length,
  tiling.places = along.length * problem.inner;
  tiling.window = {int(across.before), int(across.after), int(along.before * step),
                   int(along.after * step)};
  tiling.step = int(step);
  tiling.taps_along = int(along.span()) + 1, tiling.taps_across = int(across.span()) + 1;
  tiling.margins = is_backward ? tiling.window + tiling.window.mirrored() : tiling.window;

  const int cell_bytes = tiling.buffers(is_backward) * item_size(compute_type(problem.dtype));
  const int64_t cells = std::min<int64_t>(kMaxCells, kSharedBytes / cell_bytes);
  const int64_t extra_lines = tiling.margins.above + tiling.margins.below;
  const int64_t extra_places = tiling.margins.left + tiling.margins.right;
  const int64_t all_lines = extra_lines > 0 ? tiling.lines + extra_lines : 1;
  const int64_t widest =
      std::max({kMinTilePlaces, 2 * extra_places, cells / all_lines - extra_places});
  // Whole warps keep the lines of the tiles aligned.
  const int64_t places =
      std::min(tiling.places, round_up(even_piece(tiling.places, widest / kWarp * kWarp), kWarp));
  const int64_t most_lines = cells / (places + extra_places) - extra_lines;
  if (most_lines < std::clamp<int64_t>(extra_lines / 2, 1, tiling.lines)) return {};
  tiling.tile_places = int(places);
  tiling.tile_lines = int(even_piece(tiling.lines, most_lines));
  tiling.down = unsigned(ceil_div(tiling.lines, tiling.tile_lines));
  tiling.across = unsigned(ceil_div(tiling.places, tiling.tile_places));
  return tiling;
}

/// A place in a block's shared memory, and in the arrays if it is inside the plane.
struct Cell {
  int slot;
  int64_t index;
  bool is_inside;
};

/// The tile of this block.
template <class T>
class Tile {
 public:
  using V = Vec<T>;

  NL_DEVICE explicit Tile(const Tiling& tiling) : tiling_(tiling) {
    const unsigned row = blockIdx.x / tiling.across;
    line_ = int64_t(row % tiling.down) * tiling.tile_lines;
    place_ = int64_t(blockIdx.x % tiling.across) * tiling.tile_places;
    first_ = (row / tiling.down * tiling.lines + line_) * tiling.places + place_;
  }

  NL_DEVICE V* buffer(int number) const { return shared_memory<V>() + number * tiling_.cells(); }

  /// Calls visit(cells) over the tile and these margins, with kCount cells at a time. Those that
  /// are left over have a slot of -1. The threads walk the rectangle as one run, so none stands
  /// idle.
  template <int kCount = 1, class Visit>
  NL_DEVICE void for_each(Margins around, Visit visit) const {
    const int width = around.left + tiling_.tile_places + around.right;
    const int end_line = tiling_.tile_lines + around.below, end_place = width - around.left;
    const int origin = tiling_.margins.above * tiling_.pitch() + tiling_.margins.left;
    // The plane's edges, which are clamped to what an int can hold.
    const auto narrowed = [](int64_t edge) { return int(std::min<int64_t>(edge, 1 << 30)); };
    const int top = -narrowed(line_), bottom = narrowed(tiling_.lines - line_);
    const int left = -narrowed(place_), right = narrowed(tiling_.places - place_);
    const int lines_on = kThreads / width, places_on = kThreads % width;
    int line = int(threadIdx.x) / width - around.above;
    int place = int(threadIdx.x) % width - around.left;
#pragma unroll 1
    while (line < end_line) {
      Cell cells[kCount];
#pragma unroll
      for (Cell& cell : cells) {
        const bool exists = line < end_line;
        cell = {exists ? origin + line * tiling_.pitch() + place : -1,
                first_ + line * tiling_.places + place,
                exists && line >= top && line < bottom && place >= left && place < right};
        line += lines_on, place += places_on;
        if (place >= end_place) ++line, place -= width;
      }
      visit(cells);
    }
  }

  /// With zeros outside the plane.
  template <class S>
  NL_DEVICE void load(Margins around, const void* array, V* to) const {
    constexpr int kCount = 4;
    for_each<kCount>(around, [&](const Cell* cells) {
      S items[kCount] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (cells[i].is_inside) items[i] = static_cast<const S*>(array)[cells[i].index];
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (cells[i].slot >= 0) to[cells[i].slot] = V::of(convert<T>(items[i]));
      }
    });
  }

  /// Calls visit(cell, the sum of `terms`, or of their squares, over the cell's window). It starts
  /// with a barrier, and a square window is summed along the lines first, into `spare`.
  template <bool kSquare, class Visit>
  NL_DEVICE void for_each_sum(Margins around, Margins window, const V* terms, V* spare,
                              Visit visit) const {
    const int pitch = tiling_.pitch(), across = tiling_.taps_across, along = tiling_.taps_along;
    const bool is_square = along > 1 && across > 1;
    __syncthreads();
    if (is_square) {
      for_each(around + Margins{window.above, window.below, 0, 0}, [&](const Cell* cell) {
        spare[cell->slot] = sum<kSquare>(terms + cell->slot - window.left, tiling_.step, along);
      });
      __syncthreads();
    }
    for_each(around, [&](const Cell* cell) {
      const int top = cell->slot - window.above * pitch;
      visit(*cell, is_square ? sum<false>(spare + top, pitch, across)
                             : sum<kSquare>(terms + top - window.left,
                                            across > 1 ? pitch : tiling_.step, across * along));
    });
  }

 private:
  /// Adding in fours keeps 16 taps within 6 roundings.
  template <bool kSquare>
  static NL_DEVICE V sum(const V* run, int step, int taps) {
    const auto plus = [](V total, V x) { return kSquare ? fma(x, x, total) : total + x; };
    const auto pair = [&](const V* at) { return plus(kSquare ? *at * *at : *at, at[step]); };
    V total = taps & 1 ? plus(0, run[(taps - 1) * step]) : V(0);
    if (taps & 2) total = total + pair(run), run += 2 * step;
#pragma unroll 1
    for (; taps >= 4; taps -= 4, run += 4 * step)
      total = total + (pair(run) + pair(run + 2 * step));
    return total;
  }

  const Tiling& tiling_;
  int64_t line_, place_, first_;
};

template <class T>
struct TileArguments {
  Tiling tiling;
  LrnConstants<T> constants;
  BasePower<T> power;
  LrnProblem problem;
};

template <class S>
NL_DEVICE void store(const LrnProblem& problem, Cell cell, Vec<Compute<S>> result) {
  static_cast<S*>(problem.out)[cell.index] = convert<S>(result.r[0]);
  problem.check_finite(result);
}

// A block loads a tile with the margins of its windows into shared memory, and sums them there.
// That reads each element once, but for the margins, in any of the layouts.
template <class S>
__global__ void __launch_bounds__(kThreads)
    forward_tile(const __grid_constant__ TileArguments<Compute<S>> arguments) {
  using V = Vec<Compute<S>>;
  const Tile<Compute<S>> tile(arguments.tiling);
  const Margins window = arguments.tiling.window;
  V* x = tile.buffer(0);
  tile.template load<S>(window, arguments.problem.x, x);
  tile.template for_each_sum<true>({}, window, x, tile.buffer(1), [&](Cell cell, V squares) {
    if (!cell.is_inside) return;
    store<S>(arguments.problem, cell,
             x[cell.slot] / arguments.power(arguments.constants.base(squares)));
  });
}

// The same with twice the margins: the terms of the windows that hold the tile's elements are
// worked out in shared memory too, so that they never go through the GPU's own.
template <class S>
__global__ void __launch_bounds__(kThreads)
    backward_tile(const __grid_constant__ TileArguments<Compute<S>> arguments) {
  using V = Vec<Compute<S>>;
  const Tile<Compute<S>> tile(arguments.tiling);
  const Margins window = arguments.tiling.window, holders = window.mirrored();
  V *x = tile.buffer(0), *own = tile.buffer(1), *shared = tile.buffer(2), *spare = tile.buffer(3);
  tile.template load<S>(arguments.tiling.margins, arguments.problem.x, x);
  tile.template load<S>(holders, arguments.problem.dy, own);
  tile.template for_each_sum<true>(holders, window, x, spare, [&](Cell cell, V squares) {
    V base = arguments.constants.base(squares);
    own[cell.slot] = own[cell.slot] / arguments.power(base);
    shared[cell.slot] =
        cell.is_inside ? own[cell.slot] * (arguments.constants.lift / base) * x[cell.slot] : V(0);
  });
  tile.template for_each_sum<false>({}, holders, shared, spare, [&](Cell cell, V sum) {
    if (!cell.is_inside) return;
    store<S>(arguments.problem, cell,
             fma(x[cell.slot] * sum, arguments.constants.factor, own[cell.slot]));
  });
}

}  // namespace

bool fits_in_tiles(const LrnProblem& problem, bool is_backward) {
  return choose_tiling(problem, is_backward).has_value();
}

void lrn_in_tiles(const Queue& queue, const LrnProblem& problem) {
  const Tiling tiling = choose_tiling(problem, problem.dy).value();
  with_float_type(problem.dtype, [&]<class S>(S) {
    using T = Compute<S>;
    const Grid grid{tiling.planes * tiling.down * tiling.across, kThreads,
                    int(tiling.buffers(problem.dy) * tiling.cells() * sizeof(T))};
    queue.launch(
        problem.dy ? backward_tile<S> : forward_tile<S>, grid,
        TileArguments<T>{tiling, problem.constants<T>(), BasePower<T>(problem.beta), problem});
  });
}

}  // namespace nonlin::cuda
