// The scalar types and functions that generated code names. NVRTC, the cpu target and the simulator share this file.
// It includes no header, which keeps builds fast and the user's names free of macros.
#pragma once

#ifdef __CUDACC_RTC__
#define TW_INLINE __device__ __forceinline__
#define TW_BUILTIN(name) ::name
#else
#define TW_INLINE inline __attribute__((always_inline))
#define TW_BUILTIN(name) __builtin_##name
#endif

using i8 = signed char;
using i16 = short;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

namespace tw {

template <class To, class From> TW_INLINE To bitcast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  TW_BUILTIN(memcpy)(&to, &from, sizeof to);
  return to;
}

template <class T> TW_INLINE T* at_address(i64 address) { return (T*)address; }

TW_INLINE float nan() { return bitcast<float>(0x7fc00000); }
TW_INLINE float infinity() { return bitcast<float>(0x7f800000); }

// ---- Narrow floats ----

// Conversions in software. Every case is computed and one is selected, so that loops over them vectorise.
// Magnitudes are capped at the code CEILING, and codes from SPECIAL up are not finite.
template <int EXPONENT, int MANTISSA, int CEILING, int SPECIAL> struct Format {
  static constexpr int WIDTH = EXPONENT + MANTISSA, ALL_ONES = (1 << WIDTH) - 1;
  static constexpr int DROPPED = 23 - MANTISSA, REBIAS = 128 - (1 << (EXPONENT - 1));

  static TW_INLINE u32 encode(float value) {
    const u32 bits = bitcast<u32>(value);
    const int size = bits & 0x7fffffff;
    const int normal = (u32(size) - (REBIAS << 23) + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED;
    // The last place of this float is one subnormal step, so adding it rounds.
    constexpr int ROUNDER = (REBIAS + DROPPED + 1) << 23;
    const int subnormal = bitcast<int>(bitcast<float>(size) + bitcast<float>(ROUNDER)) - ROUNDER;
    const int code = size < (REBIAS + 1) << 23 ? subnormal : normal;
    const int capped = code < CEILING ? code : CEILING;
    return (size > 0x7f800000 ? ALL_ONES : capped) | bits >> 31 << WIDTH;
  }

  static TW_INLINE float decode(u32 bits) {
    const int code = bits & ALL_ONES;
    const int normal = (code << DROPPED) + (REBIAS << 23);
    const int subnormal = bitcast<int>(float(code) * bitcast<float>((REBIAS + 1 - MANTISSA) << 23));
    const int size = (code < 1 << MANTISSA ? subnormal : normal) | (code >= SPECIAL ? 0x7f800000 : 0);
    return bitcast<float>(size | bits >> WIDTH << 31);
  }
};
using FormatF16 = Format<5, 10, 0x7c00, 0x7c00>;
using FormatE4M3 = Format<4, 3, 0x7e, 0x7f>;
using FormatE5M2 = Format<5, 2, 0x7b, 0x7c>;

#ifdef __CUDACC_RTC__
TW_INLINE u16 encode_f16(float value) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); return bits; }
TW_INLINE float decode_f16(u16 bits) { float value; asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits)); return value; }
#else
TW_INLINE u16 encode_f16(float value) { return FormatF16::encode(value); }
TW_INLINE float decode_f16(u16 bits) { return FormatF16::decode(bits); }
#endif
#if defined(__CUDACC_RTC__) && !defined(TW_WITHOUT_BF16)
TW_INLINE u16 encode_bf16(float value) { u16 bits; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); return bits; }
#else
TW_INLINE u16 encode_bf16(float value) {
  const u32 bits = bitcast<u32>(value);
  return (value != value ? 0x7fffffff : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#endif
TW_INLINE float decode_bf16(u16 bits) { return bitcast<float>(u32(bits) << 16); }

#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 890
TW_INLINE u8 encode_e4m3(float value) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return pair;
}
TW_INLINE u8 saturated_e5m2(float value) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return pair;
}
TW_INLINE u32 decode_e4m3_pair(u16 bits) {  // To a pair of float16.
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bits));
  return pair;
}
TW_INLINE float decode_e4m3(u8 bits) { return decode_f16(decode_e4m3_pair(bits)); }
#else
TW_INLINE u8 encode_e4m3(float value) { return FormatE4M3::encode(value); }
TW_INLINE u8 saturated_e5m2(float value) { return FormatE5M2::encode(value); }
TW_INLINE float decode_e4m3(u8 bits) { return FormatE4M3::decode(bits); }
TW_INLINE u32 decode_e4m3_pair(u16 bits) { return encode_f16(decode_e4m3(bits)) | u32(encode_f16(decode_e4m3(bits >> 8))) << 16; }
#endif
// The code after the greatest finite one is infinity.
TW_INLINE u8 encode_e5m2(float value) { return saturated_e5m2(value) + (bitcast<u32>(value) << 1 == 0xff000000); }
TW_INLINE float decode_e5m2(u8 bits) { return decode_f16(bits << 8); }

}  // namespace tw

// Storage only: arithmetic goes through float. They round to nearest even, and the 8-bit ones saturate,
// apart from an infinity in e5m2.
#ifndef TW_EXPLICIT  // Imported C++ expects conversions to be implicit, as CUDA's are.
#define TW_EXPLICIT explicit
#endif
#define TW_NARROW_FLOAT(Type, Bits)                                                  \
  struct Type {                                                                      \
    Bits bits;                                                                       \
    Type() = default;                                                                \
    TW_INLINE TW_EXPLICIT Type(float value) : bits(tw::encode_##Type(value)) {}      \
    TW_INLINE TW_EXPLICIT operator float() const { return tw::decode_##Type(bits); } \
  };
TW_NARROW_FLOAT(f16, u16)
TW_NARROW_FLOAT(bf16, u16)
TW_NARROW_FLOAT(e4m3, u8)
TW_NARROW_FLOAT(e5m2, u8)
#undef TW_NARROW_FLOAT

namespace tw {

// ---- Integers ----

template <class T> TW_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> TW_INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> TW_INLINE bool is_negative(T x) { return x != T(0) && !(x > T(0)); }

// The low bits, as a T. On an H100, "neg.s16" and "abs.s16" of -32768 acted as 32768 in the instructions that followed.
// So the empty statement keeps NVRTC from narrowing the arithmetic to 16 bits.
template <class T> TW_INLINE T wrapped(u64 bits) {
#ifdef __CUDACC_RTC__
  if constexpr (sizeof(T) == 2) {
    u32 word = bits;
    asm("" : "+r"(word));
    bits = word;
  }
#endif
  return T(bits);
}
template <class T> TW_INLINE T abs(T x) { return is_negative(x) ? wrapped<T>(0 - u64(x)) : x; }

// Shifts by any count. One outside the type's width shifts every bit out.
template <class T, class N> TW_INLINE T shift_left(T x, N count) { return u64(count) < 8 * sizeof(T) ? T(u64(x) << count) : T(0); }
template <class T> TW_INLINE T shift_right(T x, T count) { return u64(count) < 8 * sizeof(T) ? T(x >> count) : T(-is_negative(x)); }

// The least integer over -1 wraps. A GPU gives some value for a zero divisor, where a CPU would end the process.
template <class T> TW_INLINE T truncated_div(T a, T b) {
#ifndef __CUDACC_RTC__
  if (b == T(0)) return T(0);
#endif
  return is_negative(b) && b == T(-1) ? wrapped<T>(0 - u64(a)) : T(a / b);
}
template <class T> TW_INLINE T truncated_mod(T a, T b) {
#ifndef __CUDACC_RTC__
  if (b == T(0)) return T(0);
#endif
  return is_negative(b) && b == T(-1) ? T(0) : T(a % b);
}
template <class T> TW_INLINE T quotient(T a, T b) { return a / b; }  // Of positive numbers.
template <class T> TW_INLINE T floor_div(T a, T b) {
  const T quotient = truncated_div(a, b), rest = truncated_mod(a, b);
  return quotient - T(rest != T(0) && is_negative(rest) != is_negative(b));
}
template <class T> TW_INLINE T floor_mod(T a, T b) {
  const T rest = truncated_mod(a, b);
  return rest != T(0) && is_negative(rest) != is_negative(b) ? T(rest + b) : rest;
}

// It wraps. A negative power is 0, unless it is of 1 or -1.
template <class T> TW_INLINE T ipow(T base, T power) {
  if (is_negative(power)) return base == T(1) || base == T(-1) ? (power & 1 ? base : T(1)) : T(0);
  u64 result = 1;
  for (u64 square = base, bits = power; bits; bits >>= 1, square *= square) result *= bits & 1 ? square : 1;
  return T(result);
}

template <class T> TW_INLINE T gcd(T a, T b) {
  u64 x = is_negative(a) ? 0 - u64(a) : u64(a), y = is_negative(b) ? 0 - u64(b) : u64(b);
  while (y) {
    const u64 rest = x % y;
    x = y, y = rest;
  }
  return T(x);
}

// One of the four words of Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
// The C++ compiler runs the rounds once for calls that differ only in their word.
TW_INLINE u64 philox(u64 key, u64 counter, u64 subsequence, u64 word) {
  u32 a = counter, b = counter >> 32, c = subsequence, d = subsequence >> 32;
#ifdef __CUDACC_RTC__
#pragma unroll
#else
#pragma GCC unroll 10
#endif
  for (u32 round = 0; round < 10; ++round) {
    const u64 first = u64(a) * 0xD2511F53, second = u64(c) * 0xCD9E8D57;
    a = u32(second >> 32) ^ b ^ (u32(key) + round * 0x9E3779B9), b = second;
    c = u32(first >> 32) ^ d ^ (u32(key >> 32) + round * 0xBB67AE85), d = first;
  }
  return word & 2 ? (word & 1 ? d : c) : (word & 1 ? b : a);
}

template <class T> TW_INLINE u64 zero_extended(T x) { return u64(x) & ~0ULL >> (64 - 8 * sizeof(T)); }
#ifdef __CUDACC_RTC__
template <class T> TW_INLINE T popcount(T x) { return sizeof(T) == 8 ? __popcll(x) : __popc(zero_extended(x)); }
template <class T> TW_INLINE T clz(T x) {
  return sizeof(T) == 8 ? __clzll(x) : __clz(zero_extended(x)) - (32 - 8 * int(sizeof(T)));
}
#else
template <class T> TW_INLINE T popcount(T x) { return __builtin_popcountll(zero_extended(x)); }
template <class T> TW_INLINE T clz(T x) { return (x ? __builtin_clzll(zero_extended(x)) : 64) - (64 - 8 * int(sizeof(T))); }
#endif

// ---- float and double ----

#define TW_UNARY(name, libm)                                         \
  TW_INLINE float name(float x) { return TW_BUILTIN(libm##f)(x); }   \
  TW_INLINE double name(double x) { return TW_BUILTIN(libm)(x); }
#define TW_BINARY(name, libm)                                                    \
  TW_INLINE float name(float a, float b) { return TW_BUILTIN(libm##f)(a, b); }   \
  TW_INLINE double name(double a, double b) { return TW_BUILTIN(libm)(a, b); }

TW_UNARY(exp, exp) TW_UNARY(exp2, exp2) TW_UNARY(expm1, expm1) TW_UNARY(sqrt, sqrt)
TW_UNARY(log, log) TW_UNARY(log2, log2) TW_UNARY(log10, log10) TW_UNARY(log1p, log1p)
TW_UNARY(sin, sin) TW_UNARY(cos, cos) TW_UNARY(tan, tan) TW_UNARY(asin, asin) TW_UNARY(acos, acos) TW_UNARY(atan, atan)
TW_UNARY(sinh, sinh) TW_UNARY(cosh, cosh) TW_UNARY(tanh, tanh)
TW_UNARY(asinh, asinh) TW_UNARY(acosh, acosh) TW_UNARY(atanh, atanh) TW_UNARY(erf, erf) TW_UNARY(erfc, erfc)
TW_UNARY(floor, floor) TW_UNARY(ceil, ceil) TW_UNARY(trunc, trunc) TW_UNARY(round, round) TW_UNARY(nearbyint, rint)
TW_UNARY(abs, fabs) TW_UNARY(lgamma, lgamma) TW_UNARY(logb, logb)
TW_BINARY(pow, pow) TW_BINARY(atan2, atan2) TW_BINARY(fmod, fmod) TW_BINARY(hypot, hypot)
TW_BINARY(copysign, copysign) TW_BINARY(nextafter, nextafter)

// In min and max a NaN loses.
#ifdef __CUDACC_RTC__
TW_BINARY(min, fmin) TW_BINARY(max, fmax) TW_UNARY(exp10, exp10) TW_UNARY(rsqrt, rsqrt)
#else
TW_INLINE float min(float a, float b) { return (a < b) | (b != b) ? a : b; }
TW_INLINE float max(float a, float b) { return (a > b) | (b != b) ? a : b; }
TW_INLINE double min(double a, double b) { return (a < b) | (b != b) ? a : b; }
TW_INLINE double max(double a, double b) { return (a > b) | (b != b) ? a : b; }
template <class T> TW_INLINE T exp10(T x) { return pow(T(10), x); }
template <class T> TW_INLINE T rsqrt(T x) { return T(1) / sqrt(x); }
#endif
#undef TW_UNARY
#undef TW_BINARY

TW_INLINE float fma(float a, float b, float c) { return TW_BUILTIN(fmaf)(a, b, c); }
TW_INLINE double fma(double a, double b, double c) { return TW_BUILTIN(fma)(a, b, c); }

// word & mask | bits. Where both of those are constants, ptxas would make two instructions of it.
TW_INLINE u32 mask_or(u32 word, u32 mask, u32 bits) {
#ifdef __CUDACC_RTC__
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
#else
  return (word & mask) | bits;
#endif
}

// Each word is a pair of 16-bit floats.
template <class T> TW_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto one = [&](int bit) {
    const auto half = [&](u32 pair) { return float(bitcast<T>(u16(pair >> bit))); };
    return u32(T(fma(half(a), half(b), half(c))).bits) << bit;
  };
  return one(0) | one(16);
}
#ifdef __CUDACC_RTC__
#define TW_FMA_PAIRS(T)                                                              \
  template <> TW_INLINE u32 fma_pairs<T>(u32 a, u32 b, u32 c) {                      \
    asm("fma.rn." #T "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));               \
    return a;                                                                        \
  }
TW_FMA_PAIRS(f16)
#ifndef TW_WITHOUT_BF16
TW_FMA_PAIRS(bf16)
#endif
#undef TW_FMA_PAIRS
#endif
TW_INLINE float scale_by_power(float x, int power) { return TW_BUILTIN(ldexpf)(x, power); }
TW_INLINE double scale_by_power(double x, int power) { return TW_BUILTIN(ldexp)(x, power); }

template <class T> TW_INLINE bool isnan(T x) { return x != x; }
template <class T> TW_INLINE bool isinf(T x) { return abs(x) == T(infinity()); }
template <class T> TW_INLINE bool isfinite(T x) { return abs(x) < T(infinity()); }
template <class T> TW_INLINE T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }

// x * 2^power, which is exact for a whole power.
template <class T> TW_INLINE T ldexp(T x, T power) {
  const T bounded = min(max(power, T(-4096)), T(4096)), whole = trunc(bounded);
  return isnan(power) ? power : scale_by_power(x, int(whole)) * exp2(bounded - whole);
}

// The narrow floats: neighbours have consecutive codes.
template <class T> TW_INLINE T nextafter(T from, T toward) {
  const float a = float(from), b = float(toward);
  constexpr int SIGN = 1 << (8 * sizeof(T) - 1);
  if (isnan(a)) return from;
  if (isnan(b)) return toward;
  // Codes are compared, since a mode that flushes subnormals would take the least bfloat16 values for zero.
  const int here = from.bits & SIGN ? SIGN - from.bits : from.bits;
  const int there = toward.bits & SIGN ? SIGN - toward.bits : toward.bits;
  if (here == there) return toward;
  if (here == 0) from.bits = (toward.bits & SIGN) | 1;
  else from.bits += (here < there) == (here > 0) ? 1 : -1;
  return from;
}

}  // namespace tw
