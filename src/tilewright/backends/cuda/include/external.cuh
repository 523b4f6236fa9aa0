// The names that a program's imported C++ expects from CUDA's headers: the types, and arithmetic on the 16-bit floats.
#pragma once
#include "rounding.h"

#ifndef __CUDACC_RTC__
#define __device__
#define __host__
#define __forceinline__ inline
#endif

using int8_t = i8;
using int16_t = i16;
using int32_t = int;
using int64_t = i64;
using uint8_t = u8;
using uint16_t = u16;
using uint32_t = u32;
using uint64_t = u64;
using uint = u32;
using half = f16;
using half_t = f16;
using __half = f16;
using bfloat16_t = bf16;
using __nv_bfloat16 = bf16;
struct alignas(4) half2 { f16 x, y; };
struct alignas(4) __nv_bfloat162 { bf16 x, y; };
using __half2 = half2;
using nv_bfloat16 = bf16;
using nv_bfloat162 = __nv_bfloat162;

// Each function is a template, so that a program's own definition of it wins.
#define TW_FUNCTION template <int = 0> TW_INLINE

// Beside a number of a built-in type, a 16-bit float counts as a float.
#define TW_MIXED(T, op)                                                                                         \
  template <class N, class = char[!__is_class(N)]> TW_INLINE auto operator op(T a, N b) { return float(a) op b; } \
  template <class N, class = char[!__is_class(N)]> TW_INLINE auto operator op(N a, T b) { return a op float(b); }

#define TW_ARITHMETIC(T, Pair, op, name)                                                   \
  TW_MIXED(T, op)                                                                          \
  TW_FUNCTION T operator op(T a, T b) { return T(float(a) op float(b)); }                  \
  TW_FUNCTION Pair operator op(Pair a, Pair b) { return {a.x op b.x, a.y op b.y}; }        \
  TW_FUNCTION T& operator op##=(T& a, T b) { return a = a op b; }                          \
  TW_FUNCTION Pair& operator op##=(Pair& a, Pair b) { return a = a op b; }                 \
  TW_FUNCTION T __h##name(T a, T b) { return a op b; }                                     \
  TW_FUNCTION Pair __h##name##2(Pair a, Pair b) { return a op b; }
#define TW_COMPARISON(T, op) TW_MIXED(T, op) TW_FUNCTION bool operator op(T a, T b) { return float(a) op float(b); }

#define TW_NARROW(T, Pair, name)                                                                              \
  TW_ARITHMETIC(T, Pair, +, add) TW_ARITHMETIC(T, Pair, -, sub)                                               \
  TW_ARITHMETIC(T, Pair, *, mul) TW_ARITHMETIC(T, Pair, /, div)                                               \
  TW_COMPARISON(T, <) TW_COMPARISON(T, <=) TW_COMPARISON(T, >) TW_COMPARISON(T, >=)                           \
  TW_COMPARISON(T, ==) TW_COMPARISON(T, !=)                                                                   \
  TW_FUNCTION T operator-(T a) { return T(-float(a)); }                                                       \
  TW_FUNCTION T __hfma(T a, T b, T c) { return tw::ieee::fmaf<tw::ieee::NEAREST>(a, b, c); }                  \
  TW_FUNCTION Pair __hfma2(Pair a, Pair b, Pair c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  TW_FUNCTION float __##name##2float(T a) { return float(a); }                                                \
  TW_FUNCTION T __float2##name(float a) { return T(a); }                                                      \
  TW_FUNCTION T __float2##name##_rn(float a) { return T(a); }                                                 \
  TW_FUNCTION u16 __##name##_as_ushort(T a) { return a.bits; }                                                \
  TW_FUNCTION T __ushort_as_##name(u16 a) { return tw::bitcast<T>(a); }                                       \
  TW_FUNCTION Pair __##name##2##name##2(T a) { return {a, a}; }                                               \
  TW_FUNCTION Pair __halves2##name##2(T a, T b) { return {a, b}; }                                            \
  TW_FUNCTION Pair make_##name##2(T a, T b) { return {a, b}; }                                                \
  TW_FUNCTION Pair __floats2##name##2_rn(float a, float b) { return {T(a), T(b)}; }                           \
  TW_FUNCTION Pair __float2##name##2_rn(float a) { return {T(a), T(a)}; }                                     \
  TW_FUNCTION T __low2##name(Pair a) { return a.x; }                                                          \
  TW_FUNCTION T __high2##name(Pair a) { return a.y; }                                                         \
  TW_FUNCTION float __low2float(Pair a) { return float(a.x); }                                                \
  TW_FUNCTION float __high2float(Pair a) { return float(a.y); }                                               \
  TW_FUNCTION u32 __pack_half2(T a, T b) { return u32(b.bits) << 16 | a.bits; }
TW_NARROW(f16, half2, half)
TW_NARROW(bf16, __nv_bfloat162, bfloat16)
TW_FUNCTION f16 __int2half_rn(int a) { return f16(float(a)); }

#undef TW_NARROW
#undef TW_COMPARISON
#undef TW_ARITHMETIC
#undef TW_MIXED
#undef TW_FUNCTION
