// It is compiled with the kernels' options, and so knows which instructions they may use.
#include "../config.h"

#ifdef __x86_64__
#define NEED(feature) if (!__builtin_cpu_supports(feature)) return feature;

extern "C" __attribute__((target("arch=x86-64"))) const char* TW_PUBLIC(missing_feature)() {
  __builtin_cpu_init();
#ifdef __SSE4_2__
  NEED("sse4.2")
#endif
#ifdef __AVX__
  NEED("avx")
#endif
#ifdef __AVX2__
  NEED("avx2")
#endif
#ifdef __BMI2__
  NEED("bmi2")
#endif
#ifdef __FMA__
  NEED("fma")
#endif
#ifdef __FMA4__
  NEED("fma4")
#endif
#ifdef __AVX512F__
  NEED("avx512f")
#endif
#ifdef __AVX512BW__
  NEED("avx512bw")
#endif
#ifdef __AVX512VBMI2__
  NEED("avx512vbmi2")
#endif
#ifdef __AVX512VNNI__
  NEED("avx512vnni")
#endif
#ifdef __AVX512BF16__
  NEED("avx512bf16")
#endif
#if defined(__AVX512FP16__) && !defined(__clang__)
  NEED("avx512fp16")
#endif
#if defined(__AVXVNNI__) && !defined(__clang__)
  NEED("avxvnni")
#endif
  return nullptr;
}
#else
extern "C" const char* TW_PUBLIC(missing_feature)() { return nullptr; }
#endif
