// The float functions that models call in their inner loops, without calls or branches, so that those loops vectorise.
// Most polynomials are minimax fits. Each function is within 3 ulps, and treats infinities and NaN as libm does.
#pragma once
#include "scalars.h"

namespace tw::inlined {

TW_INLINE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return tw::fma(a, b, c);
#else
  return a * b + c;
#endif
}

// The coefficients start with the constant term.
TW_INLINE float polynomial(float, float last) { return last; }
template <class... Rest> TW_INLINE float polynomial(float x, float first, Rest... rest) {
  return multiply_add(polynomial(x, rest...), x, first);
}

// Adding this rounds a small float to a whole number, and leaves that number in the low bits of the sum.
constexpr float ROUNDER = 0x1.8p23f;

// value * 2^n for `rounded` = n + ROUNDER, in two steps, since 2^n itself may be no normal float.
TW_INLINE float scaled(float value, float rounded) {
  const int n = bitcast<int>(rounded) - bitcast<int>(ROUNDER), half = n >> 1;
  return value * bitcast<float>(u32(half + 127) << 23) * bitcast<float>(u32(n - half + 127) << 23);
}

// `value` where `keep`, else 0. A mask keeps the compiler from branching around the arithmetic that follows.
TW_INLINE float kept(bool keep, float value) { return bitcast<float>(bitcast<int>(value) & -int(keep)); }

// What underflows, such as a masked logit, is computed at 0 instead: arithmetic on subnormals is slow.
TW_INLINE float exp2(float x) {
  const bool in_range = !(tw::abs(x) > 160.0f);
  const float bounded = kept(in_range, x), rounded = bounded + ROUNDER, r = bounded - (rounded - ROUNDER);
  const float power =
      polynomial(r, 1.0f, 0.6931472f, 0.24022648f, 0.055503596f, 0.009618499f, 0.001339097f, 0.0001532931f);
  return kept(in_range, scaled(power, rounded)) + kept(x > 160.0f, infinity());
}

TW_INLINE float exp(float x) {
  const bool in_range = !(tw::abs(x) > 110.0f);
  const float bounded = kept(in_range, x), rounded = multiply_add(bounded, 1.442695f, ROUNDER), n = rounded - ROUNDER;
  const float r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, bounded));  // ln 2, in two parts.
  const float power = polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.16666521f, 0.041668266f, 0.008368676f, 0.0013820742f);
  return kept(in_range, scaled(power, rounded)) + kept(x > 110.0f, infinity());
}

// x is (1 + f) 2^n, with 1 + f within a factor of sqrt(2) of 1. Then log(1 + f) is 2 atanh(s), for s = f / (2 + f).
TW_INLINE float log(float x) {
  const bool is_subnormal = x < 0x1p-126f;
  const int bits = bitcast<int>(x + kept(is_subnormal, x) * 0x1.fffffep23f) & 0x7fffffff, n = (bits - 0x3f3504f3) >> 23;
  const float f = bitcast<float>(bits - n * (1 << 23)) - 1.0f, s = f / (2.0f + f), square = s * s;
  const float excess = square * polynomial(square, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f);
  const float found = multiply_add(float(n - 24 * is_subnormal), 0.6931472f, multiply_add(s, excess - f, f));
  return found + kept(x == infinity(), infinity()) + kept(x == 0.0f, -infinity()) + kept(!(x >= 0.0f), nan());
}

TW_INLINE float sigmoid(float x) {
  const float small = exp(-tw::abs(x));
  return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}

TW_INLINE float tanh(float x) {
  const float size = tw::abs(x), square = x * x;
  const float excess = square * polynomial(square, -0.33333284f, 0.13331486f, -0.053743172f, 0.020649709f, -0.005716203f);
  const float near = multiply_add(excess, size, size), far = 1.0f - 2.0f / (exp(2.0f * size) + 1.0f);
  return copysign(size < 0.625f ? near : far, x);
}

TW_INLINE float erf(float x) {
  const float size = tw::abs(x);
  const float excess =
      polynomial(x * x, 0.12837917f, -0.3761263f, 0.11283618f, -0.026855126f, 0.005190734f, -0.00080307614f, 7.920368e-05f);
  const float log2_of_erfc = polynomial(size - 1.0f, -2.6684167f, -3.8072214f, -1.2164017f, -0.059698775f, 0.013946043f,
                                        -0.002376722f, 0.0001954792f);
  const float near = multiply_add(excess, size, size), far = 1.0f - kept(!(size > 4.0f), exp2(log2_of_erfc));
  return copysign(size < 1.0f ? near : far, x);
}

}  // namespace tw::inlined
