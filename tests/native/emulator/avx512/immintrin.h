// Portable implementations of the AVX-512 intrinsics that csrc/softmax uses, so that its bf16 code runs on any CPU.
#pragma once

#include <cstdint>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256bh __attribute__((vector_size(32)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef __m256bh __m256i;

inline __m512i _mm512_cvtepu16_epi32(__m256i halves) { return __builtin_convertvector(halves, __m512i); }

// VCVTNEPS2BF16 rounds to the nearest, ties to even. It flushes subnormals to zero, and propagates NaN.
inline __m256bh _mm512_cvtneps_pbh(__m512 values) {
  __m256bh halves{};
  for (int i = 0; i < 16; ++i) {
    const float value = values[i];
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if ((bits & 0x7f800000) == 0) bits &= 0x80000000;
    halves[i] = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return halves;
}

// VDPBF16PS adds the products of each lane's two halves to its sum, the upper half first.
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  sums += __m512(__m512i(a) & 0xffff0000) * __m512(__m512i(b) & 0xffff0000);
  return sums + __m512(__m512i(a) << 16) * __m512(__m512i(b) << 16);
}
