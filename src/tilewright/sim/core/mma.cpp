// "ldmatrix", "stmatrix", "mma.sync" and "mma.sp".
#include "warp_mma.h"

namespace tw::sim {

struct Matrices {
  u16* registers;
  Place row;
  int count;
  bool transpose;
};

// Element `column` of `row` of a matrix is half of a register of one lane.
static u16& half_register(Warp& warp, int matrix, int row, int column, bool transpose) {
  const int major = transpose ? column : row, minor = transpose ? row : column;
  return operands_of<Matrices>(warp.lanes[4 * major + minor / 2]).registers[2 * matrix + minor % 2];
}

static void meet_with_matrices(const Collective& collective, const void* registers, const void* row, int count,
                               bool transpose, int line) {
  enter(line);
  Matrices matrices{(u16*)registers, {}, count, transpose};
  if (self->lane < 8 * count) matrices.row = shared_place(row, 16, collective.name);
  meet(collective, &matrices, line);
}

void load_matrices(void* registers, const void* row, int count, bool transpose, int line) {
  static const Collective LOAD{"an ldmatrix", Collective::FULL_WARP, [](Warp& warp) {
    const Matrices& call = operands_of<Matrices>(*self);
    for (int index = 0; index < 8 * call.count; ++index) {
      Thread& lane = warp.lanes[index];
      const u16* values = (const u16*)read_shared(lane, operands_of<Matrices>(lane).row, 16, Kind::LDMATRIX);
      for (int column = 0; column < 8; ++column)
        half_register(warp, index / 8, index % 8, column, call.transpose) = values[column];
    }
    return true;
  }};
  meet_with_matrices(LOAD, registers, row, count, transpose, line);
}

// A row counts as a store by the lane that gives its address.
void store_matrices(void* row, const void* registers, int count, bool transpose, int line) {
  static const Collective STORE{"an stmatrix", Collective::FULL_WARP, [](Warp& warp) {
    const Matrices& call = operands_of<Matrices>(*self);
    for (int index = 0; index < 8 * call.count; ++index) {
      u16 values[8];
      for (int column = 0; column < 8; ++column)
        values[column] = half_register(warp, index / 8, index % 8, column, call.transpose);
      store_shared(warp.lanes[index], operands_of<Matrices>(warp.lanes[index]).row, values, 16);
    }
    return true;
  }};
  meet_with_matrices(STORE, registers, row, count, transpose, line);
}

void mma(void* d, const void* a, const void* b, const u32* metadata, Element a_type, Element b_type, int line) {
  struct Fragments { u32* d; const void *a, *b; const u32* metadata; Element a_type, b_type; };
  static const Collective MMA{"mma.sync", Collective::FULL_WARP, [](Warp& warp) {
    const Fragments& call = operands_of<Fragments>(*self);
    warp_mma.a_type = call.a_type, warp_mma.b_type = call.b_type, warp_mma.n = 8, warp_mma.sparse = call.metadata;
    for (int lane = 0; lane < 32; ++lane) {
      const Fragments& mine = operands_of<Fragments>(warp.lanes[lane]);
      warp_mma.set_a(lane, mine.a), warp_mma.set_b(lane, mine.b);
      if (call.metadata) warp_mma.metadata[lane] = *mine.metadata;
    }
    warp_mma.multiply();
    for (int lane = 0; lane < 32; ++lane) {
      u32* const sums = operands_of<Fragments>(warp.lanes[lane]).d;
      for (int i = 0; i < 4; ++i) sums[i] = warp_mma.accumulate(lane, i, sums[i]);
    }
    return true;
  }};
  Fragments fragments{(u32*)d, a, b, metadata, a_type, b_type};
  meet(MMA, &fragments, line);
}

}  // namespace tw::sim
