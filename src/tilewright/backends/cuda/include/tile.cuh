// What generated kernels use besides the wrappers of ptx.cuh. This file is portable, so the simulator runs it too.
#pragma once
#include "ptx.cuh"

#ifdef __CUDACC_RTC__
#define TW_OUTLINED __device__ __noinline__
#else
#define TW_OUTLINED inline
#endif

namespace tw {

// The shuffle tells ptxas that the value, and all that derives from it, is the same across the warp.
TW_INLINE int warp_index() { return shuffle_bits(thread_index() / 32, 0); }

// `&&` without its branches, which NVRTC would multiply along a run of loads that have tests in common.
template <class... Tests> TW_INLINE bool all(Tests... tests) { return (tests & ...); }

// Sets two 16-bit registers at once.
TW_INLINE void set_word(void* registers, u32 word) { *(u32*)registers = word; }

// A shuffle from a lane to itself hides from ptxas, too, that the arrays are equal. The whole warp must call this.
template <int WORDS> TW_INLINE void copy_words(void* to, const void* from) {
#pragma unroll
  for (int i = 0; i < WORDS; ++i) ((u32*)to)[i] = shuffle_bits(((const u32*)from)[i], thread_index() % 32);
}

template <int COUNT> TW_INLINE void widen(float* to, const e4m3* from) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 2) {
    const u32 pair = decode_e4m3_pair(*(const u16*)(from + i));
    to[i] = decode_f16(pair), to[i + 1] = decode_f16(pair >> 16);
  }
}

// Passes each 32-bit word of a value through `exchange`.
template <class T, class Exchange> TW_INLINE T by_words(T value, Exchange exchange) {
  if constexpr (sizeof(T) == 8) {
    const u64 bits = bitcast<u64>(value), high = exchange(u32(bits >> 32));
    return bitcast<T>(high << 32 | exchange(u32(bits)));
  } else if constexpr (sizeof(T) == 4) {
    return bitcast<T>(exchange(bitcast<u32>(value)));
  } else {
    return T(exchange(u32(value)));
  }
}
template <class T> TW_INLINE T shuffle(T value, int lane) { return by_words(value, [=](u32 word) { return shuffle_bits(word, lane); }); }
template <class T> TW_INLINE T shuffle_xor(T value, int mask) { return by_words(value, [=](u32 word) { return shuffle_xor_bits(word, mask); }); }
template <class T> TW_INLINE T shuffle_among(u32 lanes, T value, int lane) {
  return by_words(value, [=](u32 word) { return shuffle_bits_among(lanes, word, lane); });
}

// ---- wgmma's matrix descriptors (PTX ISA, "Matrix Descriptor Format"). Sizes are in bytes. ----

template <int SPAN, int LEADING, int STRIDE> TW_INLINE u64 descriptor(const void* start) {
  constexpr u64 MODE = SPAN == 128 ? 1 : SPAN == 64 ? 2 : SPAN == 32 ? 3 : 0;
  return MODE << 62 | u64(STRIDE >> 4) << 32 | (LEADING >> 4 << 16 | (shared_address(start) & 0x3FFFF) >> 4);
}
TW_INLINE u64 unhoisted(u64 descriptor) {
  u32 low = u32(descriptor);
  pin<1>(&low);
  return descriptor >> 32 << 32 | low;
}
TW_INLINE u64 advance(u64 descriptor, int bytes) { return descriptor >> 32 << 32 | (u32(descriptor) + (bytes >> 4)); }

// ---- Atomics. Each returns the old value. ----

template <class T> TW_INLINE T widened(T value) { return value; }
TW_INLINE float widened(f16 value) { return float(value); }
TW_INLINE float widened(bf16 value) { return float(value); }

template <class Bits, class T, class Update> TW_INLINE T atomic_update_as(T* to, Update update) {
  for (Bits guess = 0, seen;; guess = seen) {
    seen = compare_and_swap((Bits*)to, guess, bitcast<Bits>(T(update(widened(bitcast<T>(guess))))));
    if (seen == guess) return bitcast<T>(seen);
  }
}
template <class T, class Update> TW_INLINE T atomic_update(T* to, Update update) {
  if constexpr (sizeof(T) == 8) return atomic_update_as<u64>(to, update);
  else if constexpr (sizeof(T) == 4) return atomic_update_as<u32>(to, update);
  else if constexpr (sizeof(T) == 2) return atomic_update_as<u16>(to, update);
  else return atomic_update_as<u8>(to, update);
}

TW_INLINE i64 atomic_add(i64* to, i64 value) { return atomic_add((u64*)to, u64(value)); }
TW_INLINE bf16 atomic_add(bf16* to, bf16 value) { return atomic_update(to, [=](float old) { return old + float(value); }); }
template <class T> TW_INLINE T atomic_exchange(T* to, T value) { return atomic_update(to, [=](auto) { return widened(value); }); }
template <class T> TW_INLINE T atomic_max(T* to, T value) { return atomic_update(to, [=](auto old) { return tw::max(old, widened(value)); }); }
template <class T> TW_INLINE T atomic_min(T* to, T value) { return atomic_update(to, [=](auto old) { return tw::min(old, widened(value)); }); }
template <class T> TW_INLINE T atomic_and(T* to, T value) { return atomic_update(to, [=](T old) { return T(old & value); }); }
template <class T> TW_INLINE T atomic_or(T* to, T value) { return atomic_update(to, [=](T old) { return T(old | value); }); }
template <class T> TW_INLINE T atomic_xor(T* to, T value) { return atomic_update(to, [=](T old) { return T(old ^ value); }); }

// ---- Other blocks ----

// Copies 16 aligned bytes of this block's shared memory to `to` in block `rank` of the cluster.
template <class T> TW_INLINE void copy_to_block(T* to, int rank, const T* from) {
  alignas(16) u32 words[4];
  load_vector<4>(words, (const u32*)from);
  store_in_block(to, rank, words);
}

// A barrier for one thread of each block of a cooperative launch. `count` starts at 0. Its low bits count the arrivals
// at all barriers so far, and its high bits the blocks that have left, for which nobody need then wait in vain.
// `everyone` is the count that opens this barrier. Returns whether it opened.
constexpr u64 LEFT_GRID = 1ull << 48;
TW_INLINE void leave_grid(u64* count) { fence_device(), atomic_add(count, LEFT_GRID); }
TW_INLINE bool sync_grid(u64* count, u64 everyone) {
  fence_device(), atomic_add(count, u64(1));
  for (;;) {
    const u64 seen = poll(count);
    if (seen % LEFT_GRID >= everyone) return true;
    if (seen >= LEFT_GRID) return false;
  }
}

// ---- Functions for results that are rounded to 16 bits. Each has a relative error of 2^-11 at most. ----

namespace coarse {

TW_INLINE float tanh(float x) { return approx_tanh(x); }
TW_INLINE float sqrt(float x) { return approx_sqrt(x); }
TW_INLINE float rsqrt(float x) { return approx_rsqrt(x); }
TW_INLINE float divide(float a, float b) { return approx_divide(a, b); }
TW_INLINE float exp2(float x) { return approx_exp2(x); }
TW_INLINE float exp(float x) { return approx_exp2(x * 1.44269504f); }
TW_INLINE float sigmoid(float x) { return approx_reciprocal(1.0f + exp(-x)); }

// x modulo 2 pi, for a magnitude of 2^15 or more. With x = m * 2^e, the bits of 1 / (2 pi) down to place e give
// whole turns, and the next 64 give the fraction of a turn. Unlike the library's, it needs no stack.
TW_OUTLINED float within_one_turn(float x) {
  const u32 bits = bitcast<u32>(x);
  const int first = int(bits >> 23 & 255) - 150 + 64;  // Counted from 64 places before the binary point.
  const u64 a = 0x28be60db9391054aull, b = 0x7f09d5f47d4d3770ull, c = 0x36d8a5664f10e410ull;
  const u64 high = first < 64 ? 0 : first < 128 ? a : b, low = first < 64 ? a : first < 128 ? b : c;
  const u64 window = high << (first & 63) | low >> 1 >> (63 - (first & 63));
  const float angle = float(i64(window * ((bits & 0x7fffff) | 0x800000))) * 3.40612158e-19f;  // 2 pi / 2^64
  return (x < 0 ? -angle : angle) + (x - x);                                                  // Infinity gives NaN.
}

// sin(x + PHASE * pi / 2): takes off the nearest multiple of pi in two exact steps, then uses an odd polynomial.
template <int PHASE> TW_INLINE float wave(float x) {
  if (tw::abs(x) > 65536.0f) x = within_one_turn(x);
  constexpr float ROUNDER = 12582912.0f;  // Adding it leaves the nearest integer in the low bits.
  const float rounded = PHASE ? tw::fma(x, 0.318309886f, 0.5f) + ROUNDER : tw::fma(x, 0.318309886f, ROUNDER);
  const float turns = PHASE ? (rounded - ROUNDER) - 0.5f : rounded - ROUNDER;
  const float r = tw::fma(turns, 8.74227766e-8f, tw::fma(turns, -3.14159274f, x)), square = r * r;
  const float factor = tw::fma(square, tw::fma(square, tw::fma(square, -1.8492e-4f, 8.31238e-3f), -0.16665681f), 1.0f);
  return bitcast<float>(bitcast<u32>(r * factor) ^ bitcast<u32>(rounded) << 31);
}
TW_INLINE float sin(float x) { return wave<0>(x); }
TW_INLINE float cos(float x) { return wave<1>(x); }

}  // namespace coarse
}  // namespace tw
