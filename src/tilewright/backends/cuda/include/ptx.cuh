// Every way in which a kernel touches memory, other threads or the hardware. It needs no CUDA header.
// The simulator replaces this file, and no other. Section names are those of the PTX ISA.
#pragma once
#include "scalars.h"

#define TW_KERNEL(threads, min_blocks) extern "C" __global__ void __launch_bounds__(threads, min_blocks)
#define TW_PARAMETER const __grid_constant__

namespace tw {

// ---- Threads ----

TW_INLINE int thread_index() { return threadIdx.x; }
TW_INLINE int block_index() { return blockIdx.x; }
TW_INLINE int block_count() { return gridDim.x; }

// "bar": barrier `id` (0 to 15) completes when `threads` have arrived. sync_block is barrier 0, for all threads.
TW_INLINE void sync_block() { __syncthreads(); }
TW_INLINE void sync_named(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
TW_INLINE void arrive_named(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
TW_INLINE void sync_warp() { __syncwarp(); }

// "shfl.sync", "vote.sync" and "elect.sync", each for a full warp.
TW_INLINE u32 shuffle_bits(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
TW_INLINE u32 shuffle_xor_bits(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
TW_INLINE bool all_lanes(bool value) { return __all_sync(~0u, value); }
TW_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// "bar.warp.sync", "shfl.sync" and "vote.sync.ballot", for the `lanes` that a mask names. Each of those that has not
// exited must make the same call with the same mask.
TW_INLINE void sync_among(u32 lanes) { __syncwarp(lanes); }
TW_INLINE u32 shuffle_bits_among(u32 lanes, u32 value, int lane) { return __shfl_sync(lanes, value, lane); }
TW_INLINE u32 ballot_among(u32 lanes, bool value) { return __ballot_sync(lanes, value) & lanes; }

// "setmaxnreg": every thread of a warpgroup executes it.
template <int COUNT> TW_INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> TW_INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// "griddepcontrol". Both do nothing in an ordinary launch.
TW_INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
TW_INLINE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

template <class... Values> TW_INLINE void print(const char* pattern, Values... values) { printf(pattern, values...); }
// What CUDA's assert() expands to. The driver prints the message, and reports a device-side assertion.
TW_INLINE void fail(const char* message) { __assertfail(message, "tilewright", 0, "kernel", 1); }
// "trap". It prints nothing, and so makes no call, which would serialise all the kernel's wgmmas.
TW_INLINE void trap(const char*) { __trap(); }

// ---- Global and shared memory ----

// The block's shared memory, which is aligned to 1024 bytes.
template <class T> TW_INLINE T* shared(int offset) {
  extern __shared__ __align__(1024) char shared_memory[];
  return (T*)(shared_memory + offset);
}
TW_INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

template <class T> TW_INLINE T load(const T* from) { return *from; }
template <class T> TW_INLINE void store(T* to, T value) { *to = value; }

// Floats stay floats: an accumulator that is also used as integers gets copied, which serialises wgmma.
template <int BYTES, class T> struct Word;
template <class T> struct Word<2, T> { using Type = u16; };
template <class T> struct Word<4, T> { using Type = u32; };
template <class T> struct Word<8, T> { using Type = uint2; };
template <class T> struct Word<16, T> { using Type = uint4; };
template <> struct Word<8, float> { using Type = float2; };
template <> struct Word<16, float> { using Type = float4; };

// One access of COUNT elements: 2, 4, 8 or 16 bytes, to which both pointers are aligned.
template <int COUNT, class T> TW_INLINE void load_vector(T* registers, const T* from) {
  using Bits = typename Word<COUNT * sizeof(T), T>::Type;
  *(Bits*)registers = *(const Bits*)from;
}
// These give zeros where they do not load. The address is worked out either way, so neighbouring loads share that work.
template <class T> TW_INLINE T load_if(const T* from, bool exists) { return exists ? *from : T(0.0f); }
template <int COUNT, class T> TW_INLINE void load_vector_if(T* registers, const T* from, bool exists) {
  using Bits = typename Word<COUNT * sizeof(T), T>::Type;
  Bits bits = {};
  if (exists) bits = *(const Bits*)from;
  *(Bits*)registers = bits;
}
template <int COUNT, class T> TW_INLINE void store_vector(T* to, const T* registers) {
  using Bits = typename Word<COUNT * sizeof(T), T>::Type;
  if constexpr (COUNT * sizeof(T) == 16 && sizeof(T) < 4) {
    // NVRTC takes such a copy apart, and does not always put it together again.
    if (const u32* const words = (const u32*)registers; __isGlobal(to)) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                   ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
      return;
    }
  }
  *(Bits*)to = *(const Bits*)registers;
}

// "atom", relaxed, for the whole GPU. Each returns the old value. tile.cuh builds the other atomics from these.
// atomic_add takes int, u32, u64, float and double; compare_and_swap takes unsigned types.
template <class T> TW_INLINE T atomic_add(T* to, T value) { return atomicAdd(to, value); }
template <class T> TW_INLINE T compare_and_swap(T* to, T expected, T value) { return atomicCAS(to, expected, value); }
TW_INLINE u8 compare_and_swap(u8* to, u8 expected, u8 value) {  // By way of the aligned word around it.
  const int shift = u64(to) % 4 * 8;
  u32* const word = (u32*)(to - shift / 8);
  for (u32 guess = u32(expected) << shift;;) {
    const u32 seen = atomicCAS(word, guess, guess ^ u32(expected ^ value) << shift);
    if (seen == guess || u8(seen >> shift) != expected) return u8(seen >> shift);
    guess = seen;
  }
}
TW_INLINE f16 atomic_add(f16* to, f16 value) {
  asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(value.bits) : "l"(to) : "memory");
  return value;
}
// "red": adds 2 or 4 floats, or 2, 4 or 8 narrow ones, to an aligned vector in global memory. Each element is atomic.
template <int COUNT> TW_INLINE void add_vector(float* to, const float* r) {
  if constexpr (COUNT == 2) asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(r[0]), "f"(r[1]) : "memory");
  else asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(r[0]), "f"(r[1]), "f"(r[2]), "f"(r[3]) : "memory");
}
#define TW_ADD_PAIRS(T)                                                                                                              \
  template <int COUNT> TW_INLINE void add_vector(T* to, const T* registers) {                                                        \
    const u32* r = (const u32*)registers;                                                                                            \
    if constexpr (COUNT == 2) asm volatile("red.global.add.noftz." #T "x2 [%0], %1;" ::"l"(to), "r"(r[0]) : "memory");               \
    else if constexpr (COUNT == 4)                                                                                                   \
      asm volatile("red.global.add.noftz.v2." #T "x2 [%0], {%1, %2};" ::"l"(to), "r"(r[0]), "r"(r[1]) : "memory");                   \
    else asm volatile("red.global.add.noftz.v4." #T "x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory"); \
  }
TW_ADD_PAIRS(f16)
TW_ADD_PAIRS(bf16)
#undef TW_ADD_PAIRS
TW_INLINE void fence_device() { __threadfence(); }
// "ld.acquire", for the whole GPU: one look at a location that another block is expected to change.
TW_INLINE u64 poll(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// "cp.async": BYTES is 4, 8 or 16. Where `exists` is false it writes zeros and reads nothing.
template <int BYTES> TW_INLINE void copy_async(void* to, const void* from, bool exists) {
  const u32 address = shared_address(to), count = exists ? BYTES : 0;
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(count) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(count), "n"(BYTES) : "memory");
}
TW_INLINE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> TW_INLINE void copy_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// "ldmatrix" and "stmatrix": COUNT (2 or 4) matrices of 8 rows of 16 bytes, one 32-bit register each.
// Lane l gives the address of row l % 8 of matrix l / 8; that of a lane past the last matrix is ignored.
#define TW_LOAD_MATRICES(modifier)                                                                           \
  if (COUNT == 4)                                                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"              \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");    \
  else                                                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0, %1}, [%2];"                      \
                 : "=r"(r[0]), "=r"(r[1]) : "r"(shared_address(row)) : "memory");
#define TW_STORE_MATRICES(modifier)                                                                          \
  if (COUNT == 4)                                                                                            \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1, %2, %3, %4};"              \
                 ::"r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");         \
  else                                                                                                       \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 [%0], {%1, %2};"                      \
                 ::"r"(shared_address(row)), "r"(r[0]), "r"(r[1]) : "memory");

template <int COUNT, bool TRANSPOSE> TW_INLINE void load_matrices(void* registers, const void* row) {
  u32* r = (u32*)registers;
  if constexpr (TRANSPOSE) { TW_LOAD_MATRICES(".trans") } else { TW_LOAD_MATRICES("") }
}
template <int COUNT, bool TRANSPOSE> TW_INLINE void store_matrices(void* row, const void* registers) {
  const u32* r = (const u32*)registers;
  if constexpr (TRANSPOSE) { TW_STORE_MATRICES(".trans") } else { TW_STORE_MATRICES("") }
}

// ---- mma.sync ----

// "cvt": to the nearest TF32 value, with ties away from zero.
TW_INLINE float round_to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bitcast<float>(bits);
}
// A product that is rounded toward zero, so it never overflows to infinity.
TW_INLINE float multiply_toward_zero(float a, float b) { float product; asm("mul.rz.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b)); return product; }

// d += a @ b on a 16 x 8 tile with 32 bytes along K. `d` has four values, `a` four registers and `b` two.
// float operands are truncated to TF32.
#define TW_MMA(D, A, B, constraint, shape)                                                                   \
  TW_INLINE void mma(D* d, const A* a_values, const B* b_values) {                                           \
    const u32 *a = (const u32*)a_values, *b = (const u32*)b_values;                                          \
    asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                 \
  }
#ifdef TW_WITHOUT_BF16  // Turing's instructions take 16 bytes along K, and for integers only 8 rows.
TW_INLINE void mma(float* d, const f16* a_values, const f16* b_values) {
  const u32 *a = (const u32*)a_values, *b = (const u32*)b_values;
  _Pragma("unroll") for (int k = 0; k < 2; ++k)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
}
TW_INLINE void mma(int* d, const i8* a_values, const i8* b_values) {
  const u32 *a = (const u32*)a_values, *b = (const u32*)b_values;
  _Pragma("unroll") for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]));
}
#else
TW_MMA(float, f16, f16, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
TW_MMA(int, i8, i8, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
#endif
TW_MMA(float, bf16, bf16, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
TW_MMA(float, float, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
TW_MMA(float, e4m3, e4m3, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
TW_MMA(float, e4m3, e5m2, "+f", "m16n8k32.row.col.f32.e4m3.e5m2.f32")
TW_MMA(float, e5m2, e4m3, "+f", "m16n8k32.row.col.f32.e5m2.e4m3.f32")
TW_MMA(float, e5m2, e5m2, "+f", "m16n8k32.row.col.f32.e5m2.e5m2.f32")

// "mma.sp": `a` has the kept half of a 2:4 sparse tile, so `b` has four registers. The sparsity selector is 0.
#define TW_MMA_SPARSE(D, A, B, constraint, shape)                                                            \
  TW_INLINE void mma_sparse(D* d, const A* a_values, const B* b_values, const u32* metadata) {               \
    const u32 *a = (const u32*)a_values, *b = (const u32*)b_values;                                          \
    asm("mma.sp.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;" \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(*metadata)); \
  }
TW_MMA_SPARSE(float, f16, f16, "+f", "m16n8k32.row.col.f32.f16.f16.f32")
TW_MMA_SPARSE(float, bf16, bf16, "+f", "m16n8k32.row.col.f32.bf16.bf16.f32")
TW_MMA_SPARSE(float, float, float, "+f", "m16n8k16.row.col.f32.tf32.tf32.f32")
TW_MMA_SPARSE(int, i8, i8, "+r", "m16n8k64.row.col.s32.s8.s8.s32")
TW_MMA_SPARSE(float, e4m3, e4m3, "+f", "m16n8k64.row.col.f32.e4m3.e4m3.f32")
TW_MMA_SPARSE(float, e4m3, e5m2, "+f", "m16n8k64.row.col.f32.e4m3.e5m2.f32")
TW_MMA_SPARSE(float, e5m2, e4m3, "+f", "m16n8k64.row.col.f32.e5m2.e4m3.f32")
TW_MMA_SPARSE(float, e5m2, e5m2, "+f", "m16n8k64.row.col.f32.e5m2.e5m2.f32")

// The dense "mma" for double, of which `a` has two values and `b` one. Before Hopper the instruction has only 8 rows.
TW_INLINE void mma(double* d, const double* a, const double* b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3]) : "d"(a[0]), "d"(a[1]), "d"(b[0]));
#else
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d[2 * half]), "+d"(d[2 * half + 1]) : "d"(a[half]), "d"(b[0]));
#endif
}

// ---- Hardware approximations ----

TW_INLINE float approx_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
TW_INLINE float approx_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
TW_INLINE float approx_sqrt(float x) { asm("sqrt.approx.f32 %0, %0;" : "+f"(x)); return x; }
TW_INLINE float approx_rsqrt(float x) { asm("rsqrt.approx.f32 %0, %0;" : "+f"(x)); return x; }
TW_INLINE float approx_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
TW_INLINE float approx_divide(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

// ---- Clusters ----

TW_INLINE int cluster_size() {
  int blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

// "barrier.cluster": waits for every thread of the cluster that has not exited, and publishes earlier stores.
TW_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// Its two halves, which each thread takes in turn.
TW_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
TW_INLINE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
TW_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// "mapa": the same place in the shared memory of block `rank` of the cluster.
TW_INLINE u32 address_in_block(const void* pointer, int rank) {
  u32 address = shared_address(pointer);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
// Stores 16 aligned bytes at `to` in block `rank`.
TW_INLINE void store_in_block(void* to, int rank, const void* registers) {
  const u32* r = (const u32*)registers;
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(address_in_block(to, rank)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}
TW_INLINE void store_in_block(void* to, int rank, const float* r) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"r"(address_in_block(to, rank)), "f"(r[0]), "f"(r[1]), "f"(r[2]), "f"(r[3]) : "memory");
}
template <class T> TW_INLINE void store_element_in_block(T* to, int rank, T value) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(to) : "r"(rank));
  *to = value;
}

// ---- mbarrier ----

TW_INLINE void barrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
TW_INLINE void barrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// Both take their condition as a predicate: a branch just after a wgmma_wait can make ptxas serialise the wgmmas.
TW_INLINE void barrier_arrive(u64* barrier, bool arrives = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
               ::"r"(shared_address(barrier)), "r"(int(arrives)) : "memory");
}
// "cp.async.mbarrier.arrive": the thread arrives once its earlier cp.async copies have finished.
TW_INLINE void barrier_arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
TW_INLINE void barrier_arrive_in_block(u64* barrier, int rank, bool arrives = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}"
               ::"r"(address_in_block(barrier, rank)), "r"(int(arrives)) : "memory");
}
// Both make the phase wait for `bytes` more of TMA traffic. Only the first also arrives.
TW_INLINE void barrier_expect(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
TW_INLINE void barrier_add_bytes(u64* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
// Returns once the phase with this parity has completed. A new barrier passes parity 1.
TW_INLINE void barrier_wait(u64* barrier, int parity) {
  asm volatile("{.reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}
// Hints, which order nothing. `pause` lasts about so many cycles, unless a thread of the block `hurry`s it.
TW_INLINE void hurry(u64* word, bool now) { *(volatile u32*)word = now; }
TW_INLINE void pause(const u64* word, int cycles) {
  u32 start, now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(start));
  for (now = start; int(now - start) < cycles && !*(const volatile u32*)word;)
    asm volatile("nanosleep.u32 40; mov.u32 %0, %%clock;" : "=r"(now));
}
// These two also order the accesses of different blocks to shared and global memory.
TW_INLINE void cluster_barrier_arrive(u64* barrier, int rank) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(barrier, rank)) : "memory");
}
TW_INLINE void cluster_barrier_wait(u64* barrier, int parity) {
  asm volatile("{.reg .pred p; RETRY: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra RETRY;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// ---- TMA: "cp.async.bulk.tensor". One to five coordinates, in elements, innermost first; they may be negative. ----

struct alignas(64) TensorMap { u64 opaque[16]; };

// Expands `emit(rank, coordinates)` for the rank at hand. Operands %0 to %4 are the coordinates.
#define TW_BY_RANK(emit)                                        \
  const int at[5] = {coordinates...};                           \
  constexpr int RANK = sizeof...(coordinates);                  \
  if constexpr (RANK == 1) emit("1d", "{%0}");                  \
  if constexpr (RANK == 2) emit("2d", "{%0, %1}");              \
  if constexpr (RANK == 3) emit("3d", "{%0, %1, %2}");          \
  if constexpr (RANK == 4) emit("4d", "{%0, %1, %2, %3}");      \
  if constexpr (RANK == 5) emit("5d", "{%0, %1, %2, %3, %4}");
#define TW_COORDINATES "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
#define TW_TMA_INTO(space, rank) "cp.async.bulk.tensor." rank ".shared::" space ".global.mbarrier::complete_tx::bytes"
// On sm_120 a "cluster" destination needs a stack. "cta" needs PTX 8.6, which every compiler for Blackwell has.
#if __CUDA_ARCH__ >= 1000
#define TW_TMA_LOAD(rank) TW_TMA_INTO("cta", rank)
#else
#define TW_TMA_LOAD(rank) TW_TMA_INTO("cluster", rank)
#endif
#define TW_LOAD(rank, list)                                                                                  \
  asm volatile(TW_TMA_LOAD(rank) " [%5], [%6, " list "], [%7];"                                              \
               ::TW_COORDINATES, "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)) : "memory")
#define TW_HINTED_LOAD(rank, list)                                                                           \
  asm volatile(TW_TMA_LOAD(rank) ".L2::cache_hint [%5], [%6, " list "], [%7], %8;"                           \
               ::TW_COORDINATES, "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "l"(policy) : "memory")
#define TW_MULTICAST(rank, list)                                                                             \
  asm volatile(TW_TMA_INTO("cluster", rank) ".multicast::cluster [%5], [%6, " list "], [%7], %8;"            \
               ::TW_COORDINATES, "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "h"(u16(blocks)) : "memory")
#define TW_IM2COL(rank, list, taps)                                                                          \
  asm volatile(TW_TMA_LOAD(rank) ".im2col [%5], [%6, " list "], [%7], " taps ";"                             \
               ::TW_COORDINATES, "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)),           \
               "h"(u16(at[RANK])), "h"(u16(at[RANK + 1])), "h"(u16(at[RANK + 2])) : "memory")
#define TW_STORE(rank, list)                                                                                 \
  asm volatile("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%6, " list "], [%5];"           \
               ::TW_COORDINATES, "r"(shared_address(from)), "l"(&map) : "memory")
#define TW_ADD(rank, list)                                                                                   \
  asm volatile("cp.reduce.async.bulk.tensor." rank ".global.shared::cta.add.bulk_group [%6, " list "], [%5];" \
               ::TW_COORDINATES, "r"(shared_address(from)), "l"(&map) : "memory")

TW_INLINE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
template <class... Ints> TW_INLINE void tma_load(void* to, const TensorMap& map, u64* barrier, Ints... coordinates) {
  TW_BY_RANK(TW_LOAD)
}
// "createpolicy": L2 drops what this loads before any other line.
template <class... Ints>
TW_INLINE void tma_load_evict_first(void* to, const TensorMap& map, u64* barrier, Ints... coordinates) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  TW_BY_RANK(TW_HINTED_LOAD)
}
// Writes to the same place, and signals the same barrier, in each block whose rank is a bit of `blocks`.
template <class... Ints>
TW_INLINE void tma_multicast(void* to, const TensorMap& map, u64* barrier, int blocks, Ints... coordinates) {
  TW_BY_RANK(TW_MULTICAST)
}
// The coordinates of the first window's corner, from the channel to the image, and then the tap's offsets from W outwards.
template <class... Ints> TW_INLINE void tma_im2col(void* to, const TensorMap& map, u64* barrier, Ints... numbers) {
  const int at[8] = {numbers...};
  constexpr int RANK = sizeof...(numbers) / 2 + 1;
  if constexpr (RANK == 3) TW_IM2COL("3d", "{%0, %1, %2}", "{%8}");
  if constexpr (RANK == 4) TW_IM2COL("4d", "{%0, %1, %2, %3}", "{%8, %9}");
  if constexpr (RANK == 5) TW_IM2COL("5d", "{%0, %1, %2, %3, %4}", "{%8, %9, %10}");
}
template <class... Ints> TW_INLINE void tma_store(const TensorMap& map, const void* from, Ints... coordinates) {
  TW_BY_RANK(TW_STORE)
}
// "cp.reduce.async.bulk.tensor": a store that adds each float32 atomically. It joins the stores' groups.
template <class... Ints> TW_INLINE void tma_add(const TensorMap& map, const void* from, Ints... coordinates) {
  TW_BY_RANK(TW_ADD)
}
TW_INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once at most PENDING of this thread's groups of stores are still reading shared memory.
template <int PENDING> TW_INLINE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }
// "fence.proxy": orders this thread's ordinary accesses of shared memory before those of TMA and wgmma.
TW_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- wgmma ----

TW_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TW_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> TW_INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Emits nothing, but keeps the optimiser from moving arithmetic on WORDS registers past a fence or a wait.
template <int WORDS> TW_INLINE void pin(float* registers) {
  _Pragma("unroll") for (int i = 0; i < WORDS; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
// The same for an accumulator that the next wgmma overwrites. Its old values then take no registers meanwhile.
template <int WORDS> TW_INLINE void discard(float* registers) {
  _Pragma("unroll") for (int i = 0; i < WORDS; ++i) asm volatile("" : "=f"(registers[i])::"memory");
}
template <int WORDS> TW_INLINE void pin(void* registers) {
  _Pragma("unroll") for (int i = 0; i < WORDS; ++i) asm volatile("" : "+r"(((u32*)registers)[i])::"memory");
}

// d = a @ b + (accumulate ? d : 0) on a 64 x N tile with 32 bytes along K. `d` has N / 2 values: int for i8, else float.
// `b` is a matrix descriptor, and `a` is one too or points at four registers. float operands are truncated to TF32.
// An instruction lists every register, so "wgmma.cuh" is generated, with the forms that the kernel uses.
template <int N, class A, class B, bool A_MN_MAJOR, bool B_MN_MAJOR, class D>
TW_INLINE void wgmma(D* d, u64 a, u64 b, bool accumulate);
template <int N, class A, class B, bool B_MN_MAJOR, class D>
TW_INLINE void wgmma_from_registers(D* d, const A* a, u64 b, bool accumulate);
// The same with a 2:4 sparse A, as in `mma_sparse`: `b` has 64 bytes along K.
template <int N, class A, class B, bool A_MN_MAJOR, bool B_MN_MAJOR, class D>
TW_INLINE void wgmma_sparse(D* d, u64 a, u64 b, const u32* metadata, bool accumulate);
template <int N, class A, class B, bool B_MN_MAJOR, class D>
TW_INLINE void wgmma_sparse_from_registers(D* d, const A* a, u64 b, const u32* metadata, bool accumulate);
#include "wgmma.cuh"

}  // namespace tw
