#include "warp_mma.h"

namespace tw::sim {

WarpMma warp_mma;

int bytes_of(Element type) { return type == Element::TF32 ? 4 : type == Element::F16 || type == Element::BF16 ? 2 : 1; }

static float value_of(Element type, u32 bits) {
  switch (type) {
    case Element::F16: return decode_f16(bits);
    case Element::BF16: return decode_bf16(bits);
    case Element::E4M3: return decode_e4m3(bits);
    case Element::E5M2: return decode_e5m2(bits);
    default: return i8(bits);
  }
}

static const float* table_of(Element type) {
  static List<float> tables[6];
  List<float>& table = tables[int(type)];
  while (table.size < 1u << 8 * bytes_of(type)) table.push(value_of(type, table.size));
  return table.items;
}

void decode(Element type, const void* from, int bytes, float* to, int step) {
  if (type == Element::TF32) {  // The hardware drops the low 13 bits, without rounding.
    for (int i = 0; i < bytes / 4; ++i) to[i * step] = bitcast<float>(((const u32*)from)[i] & ~0x1fffu);
  } else if (const float* table = table_of(type); bytes_of(type) == 2) {
    for (int i = 0; i < bytes / 2; ++i) to[i * step] = table[((const u16*)from)[i]];
  } else {
    for (int i = 0; i < bytes; ++i) to[i * step] = table[((const u8*)from)[i]];
  }
}

int WarpMma::k_extent() const { return 32 / bytes_of(a_type); }

void WarpMma::set_a(int lane, const void* registers) {
  for (int j = 0; j < 4; ++j)
    decode(a_type, (const u8*)registers + 4 * j, 4, &a[lane / 4 + j % 2 * 8][(j / 2 * 4 + lane % 4) * k_extent() / 8],
           1);
}

void WarpMma::set_b(int lane, const void* registers) {
  for (int j = 0; j < (sparse ? 4 : 2); ++j)
    decode(b_type, (const u8*)registers + 4 * j, 4, &b[(j * 4 + lane % 4) * k_extent() / 8][lane / 4], 256);
}

// PTX ISA, "Sparse matrix storage", with the sparsity selector 0.
int WarpMma::place(int row, int k) const {
  if (!sparse) return k;
  const int group = a_type == Element::TF32 ? k : k / 2, quad = row % 8 * 4;
  const u32 bits = bytes_of(a_type) == 1 ? metadata[quad + group / 8 * 2 + row / 8] >> group % 8 * 4
                                         : metadata[quad + group / 4] >> (row / 8 * 16 + group % 4 * 4);
  const int nibble = bits & 15;
  if (a_type == Element::TF32 ? nibble != 4 && nibble != 14 : nibble % 4 == nibble / 4)
    TW_FAULT("illegal instruction: the sparse metadata of row %d has the undefined nibble %d", row, nibble);
  return a_type == Element::TF32 ? 2 * group + nibble / 8 : 4 * group + (nibble >> k % 2 * 2) % 4;
}

// A sum of 32 products of bytes is exact in float, so integers need no path of their own.
void WarpMma::multiply() {
  typedef float Eight __attribute__((vector_size(32), aligned(4)));
  const int steps = k_extent();
  for (int row = 0; row < 16; row += 2) {
    const float* terms[32][2];
    for (int k = 0; k < steps; ++k) terms[k][0] = b[place(row, k)], terms[k][1] = b[place(row + 1, k)];
    for (int column = 0; column < n; column += 8) {
      Eight upper = {}, lower = {};
      for (int k = 0; k < steps; ++k) {
        upper += a[row][k] * *(const Eight*)&terms[k][0][column];
        lower += a[row + 1][k] * *(const Eight*)&terms[k][1][column];
      }
      *(Eight*)&d[row][column] = upper, *(Eight*)&d[row + 1][column] = lower;
    }
  }
}

}  // namespace tw::sim
