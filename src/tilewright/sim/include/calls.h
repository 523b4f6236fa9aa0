// All that a kernel asks of the simulator's core. The core is built once, and hands each kernel this table.
#pragma once
#include "scalars.h"

namespace tw::sim {

enum class Element { F16, BF16, TF32, I8, E4M3, E5M2 };

// One wgmma. `a_registers` is null where `a` is a descriptor, and `metadata` where A is dense.
struct Wgmma {
  int n;
  Element a_type, b_type;
  bool a_mn_major, b_mn_major, accumulate;
  void* d;
  const void* a_registers;
  u64 a, b;
  const u32* metadata;
};

// The operands of a TMA instruction. `blocks` is a multicast's mask, and `tap` counts only in im2col mode.
struct Transfer {
  const void* map;
  const void* shared;
  const void* barrier;
  bool multicast, im2col;
  int blocks, tap[3], rank, at[5];
};

// `line` is always the line of the CUDA text from which the call came.
#define TW_CALLS(X)                                                                                    \
  X(int, thread_index, (int line))                                                                     \
  X(int, block_index, ())                                                                              \
  X(int, cluster_size, ())                                                                             \
  X(int, block_count, ())                                                                              \
  X(void, sync_block, (int line))                                                                      \
  X(void, sync_named, (int id, int threads, bool wait, int line))                                      \
  X(void, sync_warp, (int line))                                                                       \
  X(void, cluster_arrive, (bool releases, int line))                                                   \
  X(void, cluster_wait, (int line))                                                                    \
  X(void, yield, ())                                                                                   \
  X(u32, shuffle, (u32 value, int lane, bool relative, int line))                                      \
  X(bool, all_lanes, (bool value, int line))                                                           \
  X(void, sync_among, (u32 lanes, int line))                                                           \
  X(u32, shuffle_among, (u32 lanes, u32 value, int lane, int line))                                    \
  X(u32, ballot_among, (u32 lanes, bool value, int line))                                              \
  X(bool, elect_one, (int line))                                                                       \
  X(void, set_registers, (int count, bool grow, int line))                                             \
  X(void, await_previous_kernel, ())                                                                   \
  X(void, print, (const char* pattern, ...))                                                           \
  X(void, fail, (const char* message, int line))                                                       \
  X(void*, shared, (int offset, int line))                                                             \
  X(const void*, load, (const void* from, int bytes, int line))                                        \
  X(void, store, (void* to, const void* value, int bytes, int line))                                   \
  X(void*, atomic, (void* to, int bytes, int line))                                                    \
  X(u32, address_in_block, (const void* pointer, int rank, int line))                                  \
  X(void, store_in_block, (void* to, int rank, const void* value, int bytes, int line))                \
  X(void, copy_async, (void* to, const void* from, int bytes, bool exists, int line))                  \
  X(void, copy_async_commit, (int line))                                                               \
  X(void, copy_async_wait, (int pending, int line))                                                    \
  X(void, load_matrices, (void* registers, const void* row, int count, bool transpose, int line))      \
  X(void, store_matrices, (void* row, const void* registers, int count, bool transpose, int line))     \
  X(void, mma, (void* d, const void* a, const void* b, const u32* metadata, Element a_type,          \
                Element b_type, int line))                                                             \
  X(void, barrier_init, (void* barrier, int arrivals, int line))                                       \
  X(void, barrier_init_fence, (int line))                                                              \
  X(void, barrier_arrive, (void* barrier, int bytes, int line))                                        \
  X(void, barrier_arrive_in_block, (void* barrier, int rank, int line))                                \
  X(void, barrier_add_bytes, (void* barrier, int bytes, int line))                                     \
  X(void, barrier_wait, (void* barrier, int parity, int line))                                         \
  X(void, tma_load, (const Transfer& transfer, int line))                                              \
  X(void, tma_store, (const Transfer& transfer, bool adds, int line))                                  \
  X(void, tma_store_commit, (int line))                                                                \
  X(void, tma_store_wait, (int pending, int line))                                                     \
  X(void, fence_async_proxy, (int line))                                                               \
  X(void, wgmma_fence, (int line))                                                                     \
  X(void, wgmma, (const Wgmma& call, int line))                                                     \
  X(void, wgmma_commit, (int line))                                                                    \
  X(void, wgmma_wait, (int pending, int line))                                                         \
  X(void, touch_accumulator, (const void* word, int line))                                             \
  X(void, used_in_flight, ())

struct Calls {
#define TW_FIELD(Result, name, parameters) Result(*name) parameters;
  TW_CALLS(TW_FIELD)
#undef TW_FIELD
};

// Runs one thread of a kernel. Each of `parameters` points at a value.
using Entry = void (*)(const Calls* calls, void** parameters);

}  // namespace tw::sim
