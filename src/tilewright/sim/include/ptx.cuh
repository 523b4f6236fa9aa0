// The host twin of the GPU's "ptx.cuh", which documents each wrapper. Here they only forward to the simulator's core,
// so that a kernel builds quickly. No system header is included, since kernels keep the user's own names.
#pragma once
#include "poison.h"

// Rounding to a narrow float drops a NaN's payload, so in-flight values are caught on the way in.
namespace tw {
template <class To, class From> inline __attribute__((always_inline)) To bitcast(From from);
template <> inline __attribute__((always_inline)) unsigned bitcast<unsigned, float>(float from);
}  // namespace tw

#include "calls.h"

// Registers live on the stack, and a wgmma may use them after their scope has ended. So no two arrays share a place.
#define TW_KERNEL(threads, min_blocks) __attribute__((optimize("stack-reuse=none"))) static void
#define TW_PARAMETER const
#define TW_LINE int line = __builtin_LINE()

namespace tw {

namespace sim {

static const Calls* core;

// Gives the caller's line to a variadic wrapper, which can have no default argument.
template <class T> struct Located {
  T value;
  int line;
  Located(T value, TW_LINE) : value(value), line(line) {}
};

constexpr Element element(const f16*) { return Element::F16; }
constexpr Element element(const bf16*) { return Element::BF16; }
constexpr Element element(const float*) { return Element::TF32; }
constexpr Element element(const i8*) { return Element::I8; }
constexpr Element element(const e4m3*) { return Element::E4M3; }
constexpr Element element(const e5m2*) { return Element::E5M2; }
template <class T> constexpr Element ELEMENT = element((const T*)nullptr);

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

// The forms that the tensor cores have (PTX ISA, "Matrix Data-types").
template <class D, class A, class B> constexpr bool MULTIPLIES =
    SAME<A, i8> || SAME<B, i8> ? SAME<A, B> && SAME<D, int>
                               : SAME<D, float> && (SAME<A, B> || sizeof(A) + sizeof(B) == 2);

// A kernel's parameter, which converts to whatever type the kernel declares.
struct Parameter {
  void* value;
  template <class T> operator T() const { return *(T*)value; }
};

// Stands for an accumulator wherever the kernel indexes one. An element in flight may be neither read nor written.
template <class Array> struct Watched {
  Array& array;
  int line;
  TW_INLINE auto& operator[](i64 index) const {
    auto& element = array[index];
    if (sizeof element == 4 && *(const u32*)&element == IN_FLIGHT) core->touch_accumulator(&element, line);
    return element;
  }
};
template <class Array> TW_INLINE Watched<Array> watched(Array& array, TW_LINE) { return {array, line}; }

inline float flushed(float x) { return abs(x) < 0x1p-126f ? copysign(0.0f, x) : x; }

}  // namespace sim

template <> TW_INLINE u32 bitcast<u32, float>(float from) {
  const u32 bits = *(const u32*)&from;
  if ((bits & ~(sim::QUIET | sim::SIGN)) == sim::IN_FLIGHT) sim::core->used_in_flight();
  return bits;
}

// ---- Threads ----

inline int thread_index(TW_LINE) { return sim::core->thread_index(line); }
inline int block_index() { return sim::core->block_index(); }
inline int block_count() { return sim::core->block_count(); }
inline int cluster_size() { return sim::core->cluster_size(); }

inline void sync_block(TW_LINE) { sim::core->sync_block(line); }
inline void sync_named(int id, int threads, TW_LINE) { sim::core->sync_named(id, threads, true, line); }
inline void arrive_named(int id, int threads, TW_LINE) { sim::core->sync_named(id, threads, false, line); }
inline void sync_warp(TW_LINE) { sim::core->sync_warp(line); }

inline u32 shuffle_bits(u32 value, int lane, TW_LINE) { return sim::core->shuffle(value, lane, false, line); }
inline u32 shuffle_xor_bits(u32 value, int mask, TW_LINE) { return sim::core->shuffle(value, mask, true, line); }
inline bool all_lanes(bool value, TW_LINE) { return sim::core->all_lanes(value, line); }
inline bool elect_one(TW_LINE) { return sim::core->elect_one(line); }

inline void sync_among(u32 lanes, TW_LINE) { sim::core->sync_among(lanes, line); }
inline u32 shuffle_bits_among(u32 lanes, u32 value, int lane, TW_LINE) {
  return sim::core->shuffle_among(lanes, value, lane, line);
}
inline u32 ballot_among(u32 lanes, bool value, TW_LINE) { return sim::core->ballot_among(lanes, value, line); }

template <int COUNT> void shrink_registers(TW_LINE) { sim::core->set_registers(COUNT, false, line); }
template <int COUNT> void grow_registers(TW_LINE) { sim::core->set_registers(COUNT, true, line); }

inline void await_previous_kernel() { sim::core->await_previous_kernel(); }
inline void admit_next_kernel() {}

template <class... Values> void print(const char* pattern, Values... values) { sim::core->print(pattern, values...); }
inline void fail(const char* message, TW_LINE) { sim::core->fail(message, line); }
inline void trap(const char* message, TW_LINE) { fail(message, line); }

// ---- Global and shared memory ----

template <class T> T* shared(int offset, TW_LINE) { return (T*)sim::core->shared(offset, line); }
inline u32 shared_address(const void* pointer) { return u32(u64(pointer)); }

template <class T> T load(const T* from, TW_LINE) { return *(const T*)sim::core->load(from, sizeof(T), line); }
template <class T> void store(T* to, T value, TW_LINE) { sim::core->store(to, &value, sizeof(T), line); }

template <int BYTES> constexpr bool IS_WORD = BYTES == 2 || BYTES == 4 || BYTES == 8 || BYTES == 16;
template <int COUNT, class T> void load_vector(T* registers, const T* from, TW_LINE) {
  static_assert(IS_WORD<COUNT * sizeof(T)>);
  __builtin_memcpy(registers, sim::core->load(from, COUNT * sizeof(T), line), COUNT * sizeof(T));
}
template <class T> T load_if(const T* from, bool exists, TW_LINE) { return exists ? load(from, line) : T(0.0f); }
template <int COUNT, class T> void load_vector_if(T* registers, const T* from, bool exists, TW_LINE) {
  if (exists) load_vector<COUNT>(registers, from, line);
  else __builtin_memset(registers, 0, COUNT * sizeof(T));
}
template <int COUNT, class T> void store_vector(T* to, const T* registers, TW_LINE) {
  static_assert(IS_WORD<COUNT * sizeof(T)>);
  sim::core->store(to, registers, COUNT * sizeof(T), line);
}

// No other thread runs between the core's check and the update.
template <class T> T atomic_add(T* to, T value, TW_LINE) {
  T& place = *(T*)sim::core->atomic(to, sizeof(T), line);
  const T old = place;
  if constexpr (sim::SAME<T, f16>) place = f16(float(old) + float(value));
  else place = old + value;
  return old;
}
template <int COUNT, class T> void add_vector(T* to, const T* registers, TW_LINE) {
  static_assert(IS_WORD<COUNT * sizeof(T)>);
  T* places = (T*)sim::core->atomic(to, COUNT * sizeof(T), line);
  for (int k = 0; k < COUNT; ++k) places[k] = T(float(places[k]) + float(registers[k]));
}
template <class T> T compare_and_swap(T* to, T expected, T value, TW_LINE) {
  T& place = *(T*)sim::core->atomic(to, sizeof(T), line);
  const T old = place;
  if (old == expected) place = value;
  return old;
}
inline void fence_device() {}
inline u64 poll(const u64* from, TW_LINE) { return sim::core->yield(), load(from, line); }

template <int BYTES> void copy_async(void* to, const void* from, bool exists, TW_LINE) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  sim::core->copy_async(to, from, BYTES, exists, line);
}
inline void copy_async_commit(TW_LINE) { sim::core->copy_async_commit(line); }
template <int PENDING> void copy_async_wait(TW_LINE) { sim::core->copy_async_wait(PENDING, line); }

template <int COUNT, bool TRANSPOSE> void load_matrices(void* registers, const void* row, TW_LINE) {
  static_assert(COUNT == 2 || COUNT == 4);
  sim::core->load_matrices(registers, row, COUNT, TRANSPOSE, line);
}
template <int COUNT, bool TRANSPOSE> void store_matrices(void* row, const void* registers, TW_LINE) {
  static_assert(COUNT == 2 || COUNT == 4);
  sim::core->store_matrices(row, registers, COUNT, TRANSPOSE, line);
}

// ---- mma.sync ----

inline float round_to_tf32(float value) { return isfinite(value) ? bitcast<float>((bitcast<u32>(value) + 0x1000) & ~0x1fffu) : value; }
inline float multiply_toward_zero(float a, float b) {
  const double exact = double(a) * b;
  const float nearest = float(exact);
  return __builtin_fabs(nearest) > __builtin_fabs(exact) ? bitcast<float>(bitcast<u32>(nearest) - 1) : nearest;
}

template <class D, class A, class B> void mma(D* d, const A* a, const B* b, TW_LINE) {
  static_assert(sim::MULTIPLIES<D, A, B>);
  sim::core->mma(d, a, b, nullptr, sim::ELEMENT<A>, sim::ELEMENT<B>, line);
}
template <class D, class A, class B> void mma_sparse(D* d, const A* a, const B* b, const u32* metadata, TW_LINE) {
  static_assert(sim::MULTIPLIES<D, A, B>);
  sim::core->mma(d, a, b, metadata, sim::ELEMENT<A>, sim::ELEMENT<B>, line);
}

// PTX ISA, "Matrix Fragments for mma.m16n8k4": lane 4 * g + k has rows g and g + 8 of A, and column g of B, at k.
inline void mma(double* d, const double* a, const double* b, TW_LINE) {
  const auto from = [=](double value, int lane) {
    const u64 bits = bitcast<u64>(value), high = shuffle_bits(u32(bits >> 32), lane, line);
    return bitcast<double>(high << 32 | shuffle_bits(u32(bits), lane, line));
  };
  const int lane = thread_index(line) % 32;
  for (int k = 0; k < 4; ++k) {
    const double rows[] = {from(a[0], lane / 4 * 4 + k), from(a[1], lane / 4 * 4 + k)};
    const double columns[] = {from(b[0], lane % 4 * 8 + k), from(b[0], lane % 4 * 8 + 4 + k)};
    for (int i = 0; i < 4; ++i) d[i] = __builtin_fma(rows[i / 2], columns[i % 2], d[i]);
  }
}

// ---- Hardware approximations. These are as exact as the host's library, and flush where the hardware does. ----

inline float approx_exp2(float x) { return sim::flushed(exp2(x)); }
inline float approx_tanh(float x) { return tanh(x); }
inline float approx_sqrt(float x) { return sqrt(x); }
inline float approx_rsqrt(float x) { return rsqrt(x); }
inline float approx_reciprocal(float x) { return sim::flushed(1.0f / sim::flushed(x)); }
inline float approx_divide(float a, float b) { return a / b; }

// ---- Clusters ----

inline void cluster_arrive(TW_LINE) { sim::core->cluster_arrive(true, line); }
inline void cluster_arrive_relaxed(TW_LINE) { sim::core->cluster_arrive(false, line); }
inline void cluster_wait(TW_LINE) { sim::core->cluster_wait(line); }
inline void sync_cluster(TW_LINE) { cluster_arrive(line), cluster_wait(line); }
inline u32 address_in_block(const void* pointer, int rank, TW_LINE) {
  return sim::core->address_in_block(pointer, rank, line);
}
inline void store_in_block(void* to, int rank, const void* registers, TW_LINE) {
  sim::core->store_in_block(to, rank, registers, 16, line);
}
template <class T> void store_element_in_block(T* to, int rank, T value, TW_LINE) {
  sim::core->store_in_block(to, rank, &value, sizeof(T), line);
}

// ---- mbarrier ----

inline void barrier_init(u64* barrier, int arrivals, TW_LINE) { sim::core->barrier_init(barrier, arrivals, line); }
inline void barrier_init_fence(TW_LINE) { sim::core->barrier_init_fence(line); }
inline void barrier_arrive(u64* barrier, bool arrives = true, TW_LINE) {
  if (arrives) sim::core->barrier_arrive(barrier, 0, line);
}
// Waiting at once is one of its executions. The simulator knows proxy fences only on the writer's side.
inline void barrier_arrive_after_copies(u64* barrier, TW_LINE) {
  sim::core->copy_async_commit(line);
  sim::core->copy_async_wait(0, line);
  sim::core->fence_async_proxy(line);
  sim::core->barrier_arrive(barrier, 0, line);
}
inline void barrier_arrive_in_block(u64* barrier, int rank, bool arrives = true, TW_LINE) {
  if (arrives) sim::core->barrier_arrive_in_block(barrier, rank, line);
}
inline void barrier_expect(u64* barrier, int bytes, TW_LINE) { sim::core->barrier_arrive(barrier, bytes, line); }
inline void barrier_add_bytes(u64* barrier, int bytes, TW_LINE) { sim::core->barrier_add_bytes(barrier, bytes, line); }
inline void barrier_wait(u64* barrier, int parity, TW_LINE) { sim::core->barrier_wait(barrier, parity, line); }
inline void hurry(u64*, bool) {}
inline void pause(const u64*, int) {}
inline void cluster_barrier_arrive(u64* barrier, int rank, TW_LINE) { barrier_arrive_in_block(barrier, rank, true, line); }
inline void cluster_barrier_wait(u64* barrier, int parity, TW_LINE) { barrier_wait(barrier, parity, line); }

// ---- TMA ----

struct TensorMap { const void* description; };

inline void tma_prefetch_map(const TensorMap&) {}
template <class... Ints> void tma_load(sim::Located<void*> to, const TensorMap& map, u64* barrier, Ints... at) {
  sim::core->tma_load({map.description, to.value, barrier, false, false, 0, {}, sizeof...(at), {at...}}, to.line);
}
template <class... Ints>
void tma_load_evict_first(sim::Located<void*> to, const TensorMap& map, u64* barrier, Ints... at) {
  tma_load(to, map, barrier, at...);
}
template <class... Ints>
void tma_multicast(sim::Located<void*> to, const TensorMap& map, u64* barrier, int blocks, Ints... at) {
  sim::core->tma_load({map.description, to.value, barrier, true, false, blocks, {}, sizeof...(at), {at...}}, to.line);
}
template <class... Ints> void tma_im2col(sim::Located<void*> to, const TensorMap& map, u64* barrier, Ints... numbers) {
  const int at[8] = {numbers...}, rank = sizeof...(numbers) / 2 + 1;
  sim::core->tma_load({map.description, to.value, barrier, false, true, 0, {at[rank], at[rank + 1], at[rank + 2]}, rank,
                       {at[0], at[1], at[2], at[3], at[4]}}, to.line);
}
template <class... Ints> void tma_store(sim::Located<const TensorMap&> map, const void* from, Ints... at) {
  sim::core->tma_store({map.value.description, from, nullptr, false, false, 0, {}, sizeof...(at), {at...}}, false,
                       map.line);
}
template <class... Ints> void tma_add(sim::Located<const TensorMap&> map, const void* from, Ints... at) {
  sim::core->tma_store({map.value.description, from, nullptr, false, false, 0, {}, sizeof...(at), {at...}}, true,
                       map.line);
}
inline void tma_store_commit(TW_LINE) { sim::core->tma_store_commit(line); }
template <int PENDING> void tma_store_wait(TW_LINE) { sim::core->tma_store_wait(PENDING, line); }
inline void fence_async_proxy(TW_LINE) { sim::core->fence_async_proxy(line); }

// ---- wgmma ----

inline void wgmma_fence(TW_LINE) { sim::core->wgmma_fence(line); }
inline void wgmma_commit(TW_LINE) { sim::core->wgmma_commit(line); }
template <int PENDING> void wgmma_wait(TW_LINE) { sim::core->wgmma_wait(PENDING, line); }
template <int WORDS> void pin(void*) {}
template <int WORDS> void discard(float*) {}

template <int N, class A, class B, bool A_MN_MAJOR, bool B_MN_MAJOR, class D>
void wgmma(D* d, u64 a, u64 b, bool accumulate, TW_LINE) {
  static_assert(sim::MULTIPLIES<D, A, B>);
  sim::core->wgmma({N, sim::ELEMENT<A>, sim::ELEMENT<B>, A_MN_MAJOR, B_MN_MAJOR, accumulate, d, nullptr, a, b}, line);
}
template <int N, class A, class B, bool B_MN_MAJOR, class D>
void wgmma_from_registers(D* d, const A* a, u64 b, bool accumulate, TW_LINE) {
  static_assert(sim::MULTIPLIES<D, A, B>);
  sim::core->wgmma({N, sim::ELEMENT<A>, sim::ELEMENT<B>, false, B_MN_MAJOR, accumulate, d, a, 0, b}, line);
}
template <int N, class A, class B, bool A_MN_MAJOR, bool B_MN_MAJOR, class D>
void wgmma_sparse(D* d, u64 a, u64 b, const u32* metadata, bool accumulate, TW_LINE) {
  static_assert(sim::MULTIPLIES<D, A, B>);
  sim::core->wgmma({N, sim::ELEMENT<A>, sim::ELEMENT<B>, A_MN_MAJOR, B_MN_MAJOR, accumulate, d, nullptr, a, b, metadata}, line);
}
template <int N, class A, class B, bool B_MN_MAJOR, class D>
void wgmma_sparse_from_registers(D* d, const A* a, u64 b, const u32* metadata, bool accumulate, TW_LINE) {
  static_assert(sim::MULTIPLIES<D, A, B>);
  sim::core->wgmma({N, sim::ELEMENT<A>, sim::ELEMENT<B>, false, B_MN_MAJOR, accumulate, d, a, 0, b, metadata}, line);
}

}  // namespace tw

#undef TW_LINE
