// What a generated program needs: its arguments, atomics, and a grid of blocks shared among threads.
#pragma once
#include "rows.h"
#include "vector_math.h"

// Stands before a loop whose iterations touch different elements.
#ifdef __clang__
#define TW_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define TW_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace tw {

union Argument {
  void* pointer;
  i64 integer;
  double real;
};

extern "C" int fflush(void*);
template <class... Values> void print(const char* pattern, Values... values) {
  __builtin_printf(pattern, values...);
  fflush(nullptr);
}

// Replaces an element by `change` of it, and returns the old value.
template <class T, class Change> TW_INLINE T update(T* element, Change change) {
  const T old = *element;
  *element = change(old);
  return old;
}
template <class Bits, class T, class Change> TW_INLINE T update_atomically(T* element, Change change) {
  Bits old = __atomic_load_n((Bits*)element, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n((Bits*)element, &old, bitcast<Bits>(change(bitcast<T>(old))), true,
                                      __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {}
  return bitcast<T>(old);
}

// An instance of `multiply` in gemm.h.
using Gemm = void (*)(int m, int n, int k, const void* a, i64 a_row_stride, i64 a_column_stride,
                      const void* b, i64 b_row_stride, i64 b_column_stride,
                      void* c, i64 c_row_stride, i64 c_column_stride, bool accumulate, bool overlaps, void* workspace);

// An OpenMP thread team. `run` is its GOMP_parallel, which every such runtime exports.
struct Team {
  void (*run)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
  int threads;
};

constexpr int OUT_OF_MEMORY = -1;

struct Grid {
  i64 x, y, z;
};

using BlockFunction = int (*)(void* context, char* arena, i64 x, i64 y, i64 z);

// Runs `block` for each point of the grid, with `bytes` at `arena` that are the calling thread's own.
// A block returns 0 or a fault. The first fault ends the launch and is returned. Under `least` blocks use one thread.
static __attribute__((noinline)) int launch(Team team, Grid grid, i64 least, i64 bytes, BlockFunction block, void* context) {
  if (grid.x <= 0 || grid.y <= 0 || grid.z <= 0) return 0;
  const i64 count = grid.x * grid.y * grid.z, share = count / (16 * team.threads) + 1;
  i64 next = 0;
  int fault = 0;
  auto work = [&] {
    void* memory = __builtin_malloc(bytes + 64);
    char* arena = (char*)((u64(memory) + 63) & -64);
    int mine = memory ? 0 : OUT_OF_MEMORY;
    while (!mine && !__atomic_load_n(&fault, __ATOMIC_RELAXED)) {
      const i64 first = __atomic_fetch_add(&next, share, __ATOMIC_RELAXED);
      if (first >= count) break;
      for (i64 i = first; i < min(first + share, count) && !mine; ++i)
        mine = block(context, arena, i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    }
    int none = 0;
    __atomic_compare_exchange_n(&fault, &none, mine, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    __builtin_free(memory);
  };
  void (*volatile start)(void*) = [](void* data) { (*(decltype(work)*)data)(); };  // Volatile, so it is compiled once.
  // The whole team or none of it: OpenMP ends the threads that a smaller team leaves out.
  if (team.run && team.threads > 1 && count >= least) team.run(start, &work, team.threads, 0);
  else start(&work);
  return fault;
}

template <class Block> TW_INLINE int launch(Team team, Grid grid, i64 least, i64 bytes, Block block) {
  const BlockFunction call = [](void* self, char* arena, i64 x, i64 y, i64 z) { return (*(Block*)self)(arena, x, y, z); };
  return launch(team, grid, least, bytes, call, &block);
}

}  // namespace tw
