// Makes zlib's CRC-32 about ten times as fast on x86. Both cores export it, for `wire/frames.py`.
#pragma once

#if defined(__x86_64__)
#include <emmintrin.h>
#include <wmmintrin.h>

#include <cstddef>

extern "C" {

bool can_fold_for_crc32() { return __builtin_cpu_supports("pclmul") != 0; }

// Writes the 64 bytes that leave the same remainder as `count` blocks of 64 bytes do.
__attribute__((target("pclmul"))) void fold_for_crc32(const __m128i* data, size_t count,
                                                      __m128i* folded) {
  // x^(512 - 32) and x^(512 + 32) modulo the polynomial, with their bits reflected.
  const __m128i factors = _mm_set_epi64x(0x1c6e41596, 0x154442bd4);
  __m128i lanes[] = {_mm_xor_si128(_mm_loadu_si128(data), _mm_cvtsi32_si128(-1)),
                     _mm_loadu_si128(data + 1), _mm_loadu_si128(data + 2),
                     _mm_loadu_si128(data + 3)};
  for (const __m128i *next = data + 4, *end = data + 4 * count; next < end;) {
#pragma GCC unroll 4
    for (__m128i& lane : lanes) {
      const __m128i moved = _mm_xor_si128(_mm_clmulepi64_si128(lane, factors, 0x00),
                                          _mm_clmulepi64_si128(lane, factors, 0x11));
      lane = _mm_xor_si128(moved, _mm_loadu_si128(next++));
    }
  }
  for (const __m128i& lane : lanes) {
    _mm_storeu_si128(folded++, lane);
  }
}

}  // extern "C"
#endif
