// The ways to reach the elements of a row, which starts at `start` and is part of `array`. A pack
// lies `offset` after the `first` of its batch, which lets the packs share most of their
// arithmetic.
#pragma once

#include "cuda/kernels/rows/row_plan.h"
#include "cuda/kernels/threads.h"

namespace nonlin::cuda {

/// Element by element, with any axes and types.
template <class T>
struct GeneralRow {
  using Packed = Pack<T, 1>;
  /// The last is how many packs a thread loads at a time, to keep the memory busy.
  static constexpr int width = 1, in_flight = 1;

  static NL_DEVICE Packed load(const RowArray& array, const char* start, int64_t first,
                               int offset) {
    return {load_aux(array, start, first + offset)};
  }
  static NL_DEVICE void store(const RowArray& array, char* start, int64_t first, int offset,
                              Packed pack) {
    store_as(start + array.along.offset(first + offset), array.starts.dtype, pack.bits);
  }
  static NL_DEVICE T load_aux(const RowArray& aux_input, const char* start, int64_t at) {
    return load_as<T>(start + aux_input.along.offset(at), aux_input.starts.dtype);
  }
};

/// Element by element, with one stride and the type S.
template <class S>
struct TypedRow {
  using Packed = Pack<S, 1>;
  static constexpr int width = 1, in_flight = 8;

  static NL_DEVICE Packed load(const RowArray& array, const char* start, int64_t first,
                               int offset) {
    return Packed::load(start + first * array.step() + offset * array.step());
  }
  static NL_DEVICE void store(const RowArray& array, char* start, int64_t first, int offset,
                              Packed pack) {
    pack.store(start + first * array.step() + offset * array.step());
  }
  /// An auxiliary input holds this type, the compute type or bytes.
  static NL_DEVICE Compute<S> load_aux(const RowArray& aux_input, const char* start, int64_t at) {
    const void* from = start + at * aux_input.step();
    if (aux_input.starts.dtype == DType::uint8) return *static_cast<const uint8_t*>(from);
    if (kIsHalf<S> && aux_input.starts.dtype != DType::float32) {
      return convert<Compute<S>>(*static_cast<const S*>(from));
    }
    return *static_cast<const Compute<S>*>(from);
  }
};

/// In packs. With `kAligned`, each pack of each array is aligned. Without it only the stores are,
/// and an auxiliary input may have any stride.
template <class S, bool kAligned>
struct PackedRow {
  using Item = S;
  using Packed = Pack<S>;
  using V = Vec<Compute<S>>;
  static constexpr int width = kPackWidth<S>, in_flight = 4;
  static constexpr bool is_aligned = kAligned;
  /// A byte for each element of a pack.
  using Mask =
      std::conditional_t<width == 8, uint64_t, std::conditional_t<width == 4, uint32_t, uint16_t>>;

  static NL_DEVICE const char* address(const char* start, int64_t at) {
    return start + at * sizeof(S);
  }
  static NL_DEVICE Packed load(const RowArray&, const char* start, int64_t first, int offset) {
    return Packed::load(address(address(start, first), offset));
  }
  static NL_DEVICE void store(const RowArray&, char* start, int64_t first, int offset,
                              Packed pack) {
    // A row that is read again should not be pushed out of the caches by the results.
    S* to = reinterpret_cast<S*>(start) + first + offset;
    kAligned ? pack.store(to) : pack.store_in_passing(to);
  }

  static NL_DEVICE Mask load_mask(const RowArray& aux_input, const char* start, int64_t at) {
    if (!aux_input.starts.data) return Mask(~Mask());
    if (is_whole<uint8_t>(aux_input, start, at)) return *reinterpret_cast<const Mask*>(start + at);
    Mask mask = 0;
#pragma unroll
    for (int i = 0; i < width; ++i)
      mask |= Mask(uint8_t(start[(at + i) * aux_input.step()])) << 8 * i;
    return mask;
  }

  /// An auxiliary input other than a mask holds this type or the compute type.
  static NL_DEVICE void load_aux(const RowArray& aux_input, const char* start, int64_t at,
                                 V (&values)[width]) {
    if (kIsHalf<S> && aux_input.starts.dtype != DType::float32)
      return load_items<S>(aux_input, start, at, values);
    load_items<Compute<S>>(aux_input, start, at, values);
  }

 private:
  template <class E>
  static NL_DEVICE bool is_whole(const RowArray& aux_input, const char* start, int64_t at) {
    constexpr int kBytes = width * sizeof(E) < kPackBytes ? width * sizeof(E) : kPackBytes;
    return kAligned ||
           (aux_input.step() == sizeof(E) && uintptr_t(start + at * sizeof(E)) % kBytes == 0);
  }

  template <class E>
  static NL_DEVICE void load_items(const RowArray& aux_input, const char* start, int64_t at,
                                   V (&values)[width]) {
    if (is_whole<E>(aux_input, start, at)) {
#pragma unroll
      for (int first = 0; first < width; first += kPackWidth<E>) {
        V part[kPackWidth<E>];
        Pack<E>::load(start + (at + first) * sizeof(E)).unpack(part);
#pragma unroll
        for (int i = 0; i < kPackWidth<E>; ++i) values[first + i] = part[i];
      }
      return;
    }
    const auto item = [&](int i) {
      return V::of(
          convert<Compute<S>>(*reinterpret_cast<const E*>(start + (at + i) * aux_input.step())));
    };
    if (aux_input.step() == 0) {
      for (V& value : values)
        value = V::of(convert<Compute<S>>(*reinterpret_cast<const E*>(start)));
      return;
    }
#pragma unroll
    for (int i = 0; i < width; ++i) values[i] = item(i);
  }
};

}  // namespace nonlin::cuda
