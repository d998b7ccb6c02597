// Cuts the planes of ops/lrn.h into tiles that stay in the cache with their margins.
#include <algorithm>
#include <cmath>
#include <memory>
#include <tuple>

#include "cpu/access/elements.h"
#include "cpu/backend.h"
#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu {
namespace {

/// With fewer elements inside the window's axis, that axis is taken into the lines.
constexpr int64_t kShortestLine = 32;
constexpr int64_t kTilePlaces = 1024;
/// Tiles are larger where they have margins above and below to pay for.
constexpr int64_t kTileElements = 4096, kTileElementsWithMargins = 32768;
constexpr int64_t kMinPerThread = 16384;

int64_t span(Reach reach) { return reach.before + reach.after; }

struct Planes {
  int64_t count, lines, places;
  Window window;
  /// Unless it is 0, the array has rows of this length, too short to be lines. A tile is then the
  /// transpose of some of them, with a line for each entry along the window's axis.
  int64_t short_row = 0;

  explicit Planes(const LrnCall& call) : window{{0, 0}, {0, 0}, 1} {
    const ArrayView& x = call.x;
    const int inner_axis = call.window_axis + call.window_rank;
    const int64_t outer = x.size_of_axes(0, call.window_axis);
    const int64_t inner = x.size_of_axes(inner_axis, x.rank());
    const int64_t first = x.shape[call.window_axis], last = x.shape[inner_axis - 1];
    const auto reach = [&](int64_t length) {
      return Reach{std::min(call.before, length - 1), std::min(call.after, length - 1)};
    };
    if (call.window_rank == 2) {
      count = outer, lines = first, places = last * inner;
      window = {reach(first), reach(last), inner};
    } else if (span(reach(first)) == 0) {
      count = lines = 1, places = x.size();
    } else if (first * inner < kShortestLine) {
      count = 1, lines = first, places = outer * inner, short_row = first * inner;
      window.across_lines = reach(first);
    } else if (inner >= kShortestLine) {
      count = outer, lines = first, places = inner;
      window.across_lines = reach(first);
    } else {
      count = 1, lines = outer, places = first * inner;
      window.along_line = reach(first);
      window.step = inner;
    }
  }

  /// The most lines and places of a tile.
  std::pair<int64_t, int64_t> tile_shape() const {
    if (short_row) {
      return {lines,
              std::min(places, kTileElements / short_row / kStep * kStep * (short_row / lines))};
    }
    const int64_t tile_places = even_piece(places, std::max(kTilePlaces, 8 * place_margin()));
    const int64_t budget = line_margin() ? kTileElementsWithMargins : kTileElements;
    return {even_piece(lines, std::max(budget / tile_places, 4 * line_margin())), tile_places};
  }
  int64_t line_margin() const { return span(window.across_lines); }
  int64_t place_margin() const { return span(window.along_line) * window.step; }

  /// The elements in these windows around a region's elements.
  Region grown(Region region, Window taps) const {
    const auto grow = [&](Range range, Reach reach, int64_t step, int64_t limit) {
      return Range{std::max<int64_t>(range.begin - reach.before * step, 0),
                   std::min(range.end + reach.after * step, limit)};
    };
    return {grow(region.lines, taps.across_lines, 1, lines),
            grow(region.places, taps.along_line, taps.step, places)};
  }
};

/// Moves regions between an array and the kernels. Short rows may pass through `spare`.
template <class T>
class Patches {
 public:
  Patches(const ArrayView& view, const Planes& planes) : elements_(view), planes_(planes) {}

  /// Where the region lies, or else `buffer`.
  Patch<T> locate(int64_t plane, Region region, T* buffer) const {
    const Patch<T> packed{buffer, region.places.end - region.places.begin, region};
    if (planes_.short_row) return packed;
    const int64_t first = index(plane, region.lines.begin, region.places.begin);
    const int64_t end = index(plane, region.lines.end - 1, region.places.end);
    if (T* found = elements_.find<T>(first, end - first)) return {found, planes_.places, region};
    return packed;
  }

  Patch<const T> read(int64_t plane, Region region, T* buffer, T* spare) const {
    const Patch<T> patch = locate(plane, region, buffer);
    if (const int64_t length = planes_.short_row) {
      const auto [first, count] = short_rows_of(patch);
      const int64_t rows = count / length;
      transposer().to_columns(elements_.read(first, count, spare), rows, length, buffer, rows);
    } else if (patch.data == buffer) {
      for_each_run(plane, patch, [&](int64_t first, int64_t count, T* run) {
        elements_.copy_to(run, first, count);
      });
    }
    return {patch.data, patch.stride, region};
  }

  void write(int64_t plane, const Patch<T>& patch, T* spare) const {
    if (const int64_t length = planes_.short_row) {
      const auto [first, count] = short_rows_of(patch);
      T* const found = elements_.find<T>(first, count);
      T* const packed = found ? found : spare;
      transposer().to_rows(packed, count / length, length, patch.data, count / length);
      return elements_.write(first, count, packed);
    }
    for_each_run(plane, patch,
                 [&](int64_t first, int64_t count, T* run) { elements_.write(first, count, run); });
  }

 private:
  static const TransposeKernels<T>& transposer() { return selected_kernels().transpose.of<T>(); }

  Slice short_rows_of(const Patch<T>& patch) const {
    return {patch.region.places.begin * planes_.lines, patch.stride * planes_.lines};
  }

  int64_t index(int64_t plane, int64_t line, int64_t place) const {
    return (plane * planes_.lines + line) * planes_.places + place;
  }

  template <class Visit>
  void for_each_run(int64_t plane, const Patch<T>& patch, Visit visit) const {
    const auto [lines, places] = patch.region;
    const int64_t width = places.end - places.begin;
    const int64_t together = width == planes_.places ? lines.end - lines.begin : 1;
    for (int64_t line = lines.begin; line < lines.end; line += together) {
      visit(index(plane, line, places.begin), together * width,
            patch.data + (line - lines.begin) * patch.stride);
    }
  }

  const Elements elements_;
  const Planes& planes_;
};

/// Computes the results that are not finite again. It takes over the kernel's scratch.
template <class T>
void mend(const LrnCall& call, const LrnTile<T>& tile) {
  const auto reader = [](Patch<const T> patch) {
    return [=](int64_t line, int64_t place) -> double { return *patch.at(line, place); };
  };
  const UnboundedLrn<decltype(reader({}))> lrn{
      call.k, call.gain, call.beta, tile.window, tile.x.region, reader(tile.x), reader(tile.dy)};

  // Each shared term serves a whole window, so it is kept. The four buffers follow each other.
  static_assert(sizeof(Unbounded) <= 4 * sizeof(T));
  constexpr int kUnknown = std::numeric_limits<int>::min();
  const auto [lines, places] = tile.dy.region;
  const Patch<Unbounded> kept{reinterpret_cast<Unbounded*>(tile.scratch[0]),
                              places.end - places.begin, tile.dy.region};
  std::uninitialized_fill_n(kept.data, (lines.end - lines.begin) * kept.stride,
                            Unbounded(0, kUnknown));
  const auto shared = [&](int64_t line, int64_t place) {
    Unbounded& term = *kept.at(line, place);
    if (term.exponent == kUnknown) term = should_stop() ? 0 : lrn.shared(line, place);
    return term;
  };

  const Region region = tile.out.region;
  for (int64_t line = region.lines.begin; line < region.lines.end; ++line) {
    for (int64_t place = region.places.begin; place < region.places.end; ++place) {
      if (place % 64 == 0 && should_stop()) return;
      T& result = *tile.out.at(line, place);
      if (std::isfinite(result)) continue;
      result = T(call.dy ? lrn.backward(line, place, shared) : lrn.forward(line, place));
    }
  }
}

template <class T>
void run(const LrnCall& call) {
  const Planes planes(call);
  const int64_t line_margin = planes.line_margin(), place_margin = planes.place_margin();
  int64_t tile_lines, tile_places;
  std::tie(tile_lines, tile_places) = planes.tile_shape();
  const int64_t across = ceil_div(planes.places, tile_places),
                down = ceil_div(planes.lines, tile_lines);
  const int64_t tiles = planes.count * down * across;

  enum Buffer { kX = 4, kDy, kOut, kBuffers };
  const int parts = int(std::min<int64_t>(part_count(call.x.size(), kMinPerThread), tiles));
  const Scratch<T> buffers(
      parts * kBuffers, std::min(tile_lines + 2 * line_margin, planes.lines) *
                            (std::min(tile_places + place_margin, planes.places) + place_margin));
  const Patches<T> x(call.x, planes), dy(call.dy.value_or(call.x), planes), out(call.out, planes);
  const LrnKernels<T>& kernels = selected_kernels().lrn.of<T>();

  parallel_for(tiles, parts, [&](int part, int64_t begin, int64_t end) {
    const auto buffer = [&](int which) { return buffers[part * kBuffers + which]; };
    LrnTile<T> tile{};
    tile.window = planes.window;
    tile.constants = LrnConstants<T>::of(call.k, call.gain, call.beta, bool(call.dy));
    for (int i = 0; i < kX; ++i) tile.scratch[i] = buffer(i);
    for (int64_t index = begin; index < end && !should_stop(); ++index) {
      const int64_t plane = index / (down * across);
      const int64_t line = index / across % down * tile_lines, place = index % across * tile_places;
      const Region region = {{line, std::min(line + tile_lines, planes.lines)},
                             {place, std::min(place + tile_places, planes.places)}};
      const Region based = call.dy ? planes.grown(region, planes.window.mirrored()) : region;
      tile.x = x.read(plane, planes.grown(based, planes.window), buffer(kX), buffer(0));
      if (call.dy) tile.dy = dy.read(plane, based, buffer(kDy), buffer(0));
      tile.out = out.locate(plane, region, buffer(kOut));
      if (!(call.dy ? kernels.backward : kernels.forward)(tile)) mend(call, tile);
      if (tile.out.data == buffer(kOut)) out.write(plane, tile.out, buffer(0));
    }
  });
}

}  // namespace

void CpuBackend::lrn(const LrnCall& call) const {
  require(call.window_axis >= 0 && (call.window_rank == 1 || call.window_rank == 2) &&
              call.window_axis + call.window_rank <= call.x.rank() && call.before >= 0 &&
              call.after >= 0,
          "the window does not fit the array");
  require(std::ranges::equal(call.out.shape, call.x.shape) &&
              (!call.dy || std::ranges::equal(call.dy->shape, call.x.shape)),
          "the arrays must have one shape");
  if (call.x.size() == 0) return;
  call.out.dtype == DType::float64 ? run<double>(call) : run<float>(call);
}

}  // namespace nonlin::cpu
