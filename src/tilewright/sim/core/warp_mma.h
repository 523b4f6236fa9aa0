// The arithmetic that mma.sync and wgmma share: one warp's 16 rows, by N columns, by 32 bytes of A along K.
// A sparse A stands for twice as many.
// Layouts are from the PTX ISA, "Matrix Fragments for mma.m16n8k16" and its siblings, restated in bytes.
#pragma once
#include "machine.h"

namespace tw::sim {

struct WarpMma {
  Element a_type, b_type;
  int n;
  bool sparse;
  u32 metadata[32];  // Each lane's.
  float a[16][32], b[64][256], d[16][256];

  int k_extent() const;
  // Takes the four registers of A, or the two or four of B, that `lane` holds.
  void set_a(int lane, const void* registers);
  void set_b(int lane, const void* registers);
  // The row of B that element (row, k) of A multiplies.
  int place(int row, int k) const;
  void multiply();
  // Returns `sum`, which is register `i` of the accumulator of `lane`, plus its element of the product.
  u32 accumulate(int lane, int i, u32 sum) const {
    const float term = d[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
    return a_type == Element::I8 ? sum + int(term) : bitcast<u32>(bitcast<float>(sum) + term);
  }
};

extern WarpMma warp_mma;

int bytes_of(Element type);
// Converts `bytes` of elements, and writes them `step` floats apart.
void decode(Element type, const void* from, int bytes, float* to, int step);

}  // namespace tw::sim
