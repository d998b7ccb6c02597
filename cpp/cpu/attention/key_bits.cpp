#include "cpu/attention/key_bits.h"

#include "cpu/backend.h"
#include "cpu/runtime/threads.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace nonlin::cpu {

void attention::pack_bits(const char* booleans, int64_t stride, int64_t count, uint8_t* bits) {
#ifdef __SSE2__
  for (; stride == 1 && count >= 16; count -= 16, booleans += 16, bits += 2) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(booleans));
    const uint16_t word = ~_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_setzero_si128()));
    std::memcpy(bits, &word, sizeof word);
  }
#endif
  for (; stride == 1 && count >= 8; count -= 8, booleans += 8) {
    constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
    uint64_t bytes;
    std::memcpy(&bytes, booleans, sizeof bytes);
    // A byte's top bit says whether it is not 0, and the product gathers those in the top byte.
    *bits++ = ((((bytes & kLow) + kLow) | bytes) & ~kLow) * 0x0002040810204081 >> 56;
  }
  for (int64_t first = 0; first < count; first += 8) {
    uint8_t byte = 0;
    for (int i = 0; i < 8 && first + i < count; ++i)
      byte |= bool(booleans[(first + i) * stride]) << i;
    *bits++ = byte;
  }
}

void CpuBackend::pack_bits(const PackBitsCall& call) const {
  const ArrayView& from = call.booleans;
  const int last = from.rank() - 1;
  require(last >= 0 && item_size(from.dtype) == 1 && item_size(call.bits.dtype) == 1,
          "expected rows of bytes");
  const int64_t rows = from.size_of_axes(0, last), bytes = ceil_div(from.shape[last], 8);
  require(call.bits.size() == rows * bytes, "the bits do not fit");
  parallel_for(rows, part_count(from.size(), 1 << 18), [&](int, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const char* booleans = static_cast<const char*>(from.data);
      for (int64_t axis = last - 1, rest = row; axis >= 0; rest /= from.shape[axis--]) {
        booleans += rest % from.shape[axis] * from.strides[axis];
      }
      attention::pack_bits(booleans, from.strides[last], from.shape[last],
                           static_cast<uint8_t*>(call.bits.data) + row * bytes);
    }
  });
}

}  // namespace nonlin::cpu
