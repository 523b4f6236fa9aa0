// Kernels for the wrappers that need neither TMA nor wgmma.
#include "ptx.cuh"

TW_KERNEL(40, 1) positions(int* out, int base, float scale) {
  tw::admit_next_kernel();
  tw::await_previous_kernel();
  const int thread = tw::thread_index(), block = tw::block_index();
  tw::store(out + block * 40 + thread, base + int(scale * tw::block_count()) + 100 * block + thread);
}

TW_KERNEL(80, 1) lanes(const u32* x, u32* out) {
  const int thread = tw::thread_index();
  const u32 value = tw::load(x + thread);
  tw::store(out + thread, tw::shuffle_bits(value, (thread * 3 + 1) % 16));
  tw::store(out + 80 + thread, tw::shuffle_xor_bits(value, 5));
  tw::store(out + 160 + thread, u32(tw::all_lanes(thread != 37)));
  if (thread < 64) tw::store(out + 240 + thread, u32(tw::elect_one()));
  const u32 alike = thread % 2 ? 0xaaaaaaaa : 0x55555555;
  tw::sync_among(alike);
  tw::store(out + 320 + thread, tw::shuffle_bits_among(alike, value, thread ^ 2));
  if (thread % 32 < 3) tw::store(out + 400 + thread, tw::ballot_among(7, thread % 32 != 1));
}

// Warp 0 reverses its values within the warp and hands them to warp 1; then the block reverses everything.
TW_KERNEL(96, 1) barriers(const int* x, int* out) {
  int* const cells = tw::shared<int>(0);
  const int thread = tw::thread_index();
  int value = tw::load(x + thread);
  if (thread < 32) {
    tw::store(cells + thread, value);
    tw::sync_warp();
    tw::store(cells + 32 + thread, tw::load(cells + 31 - thread));
    tw::arrive_named(3, 64);
  } else if (thread < 64) {
    tw::sync_named(3, 64);
    value += tw::load(cells + thread);
  }
  tw::store(cells + 64 + thread, value);
  tw::sync_block();
  tw::store(out + thread, tw::load(cells + 159 - thread));
}

template <int COUNT> TW_INLINE void reverse_vectors(const u8* x, u8* out) {
  u8* const cells = tw::shared<u8>(32 * COUNT);
  const int lane = tw::thread_index();
  alignas(16) u8 registers[COUNT];
  tw::load_vector<COUNT>(registers, x + lane * COUNT);
  tw::store_vector<COUNT>(cells + lane * COUNT, registers);
  tw::sync_warp();
  tw::load_vector<COUNT>(registers, cells + (31 - lane) * COUNT);
  tw::store_vector<COUNT>(out + lane * COUNT, registers);
}
// Only the first `count` lanes have anything to load.
TW_KERNEL(32, 1) masked_loads(const int* x, int* out, int count) {
  const int lane = tw::thread_index();
  alignas(16) int registers[4] = {1, 2, 3, 4};
  tw::load_vector_if<4>(registers, x + lane * 4, lane < count);
  tw::store_vector<4>(out + lane * 4, registers);
  tw::store(out + 128 + lane, tw::load_if(x + lane * 4, lane < count));
}
TW_KERNEL(32, 1) vectors(const u8* x, u8* out) {
  reverse_vectors<2>(x, out), reverse_vectors<4>(x, out + 512);
  reverse_vectors<8>(x, out + 1024), reverse_vectors<16>(x, out + 1536);
}

TW_KERNEL(64, 1) atomics(int* ints, u64* longs, float* floats, double* doubles, f16* halves, int* tickets) {
  int* const count = tw::shared<int>(0);
  const int thread = tw::thread_index();
  if (thread == 0) tw::store(count, 0);
  tw::sync_block();
  tw::store(tickets + tw::block_index() * 64 + thread, tw::atomic_add(count, 1));
  tw::atomic_add(ints, -thread), tw::atomic_add((u32*)ints + 1, u32(thread)), tw::atomic_add(longs, u64(thread) << 32);
  tw::atomic_add(floats, 0.5f * thread), tw::atomic_add(doubles, 0.25 * thread), tw::atomic_add(halves + 1, f16(0.5f));
  tw::fence_device();
  for (u32 old = 0, seen; (seen = tw::compare_and_swap((u32*)ints + 2, old, old + 3)) != old;) old = seen;
  // 128 threads add up to 0x3c00, which is 1.0.
  for (u16 old = 0, seen; (seen = tw::compare_and_swap((u16*)halves + 2, old, u16(old + 120))) != old;) old = seen;
  for (u64 old = 0, seen; (seen = tw::compare_and_swap(longs + 1, old, old + (1ULL << 33))) != old;) old = seen;
}

template <int COUNT, class T> TW_INLINE void add_counts(T* to) {
  alignas(16) T terms[COUNT];
  for (int k = 0; k < COUNT; ++k) terms[k] = T(float(k + 1));
  tw::add_vector<COUNT>(to, terms);
}

TW_KERNEL(32, 1) vector_atomics(float* floats, f16* halves, bf16* brains) {
  add_counts<2>(floats), add_counts<4>(floats + 8);
  add_counts<2>(halves), add_counts<4>(halves + 8), add_counts<8>(halves + 16);
  add_counts<2>(brains), add_counts<4>(brains + 8), add_counts<8>(brains + 16);
}

template <int BYTES> TW_INLINE void copy_rows(int* cells, const int* x) {
  const int lane = tw::thread_index();
  tw::copy_async<BYTES>(cells + lane * BYTES / 4, x + lane * BYTES / 4, lane % 3 != 0);
  tw::copy_async_commit();
}
TW_KERNEL(32, 1) copies(const int* x, int* out) {
  int* const cells = tw::shared<int>(0);
  const int lane = tw::thread_index();
  copy_rows<16>(cells, x), copy_rows<8>(cells + 128, x), copy_rows<4>(cells + 192, x);
  tw::copy_async_wait<1>();
  tw::sync_warp();
  for (int i = lane; i < 192; i += 32) tw::store(out + i, tw::load(cells + i));
  tw::copy_async_wait<0>();
  tw::store(out + 192 + lane, tw::load(cells + 192 + lane));
}

// `x` is COUNT matrices. `fragments` gets each lane's registers, and `back` what storing them untransposed gives.
template <int COUNT, bool LOAD_TRANSPOSED, bool STORE_TRANSPOSED>
TW_INLINE void move_matrices(const i16* x, i16* fragments, i16* back) {
  i16 *const in = tw::shared<i16>(0), *const out = tw::shared<i16>(512);
  const int lane = tw::thread_index();
  for (int i = lane; i < 64 * COUNT; i += 32) tw::store(in + i, tw::load(x + i));
  tw::sync_warp();
  alignas(16) i16 registers[2 * COUNT];
  tw::load_matrices<COUNT, LOAD_TRANSPOSED>(registers, in + 8 * lane);
  tw::store_vector<2 * COUNT>(fragments + 2 * COUNT * lane, registers);
  tw::store_matrices<COUNT, STORE_TRANSPOSED>(out + 8 * lane, registers);
  tw::sync_warp();
  for (int i = lane; i < 64 * COUNT; i += 32) tw::store(back + i, tw::load(out + i));
}

// c += a @ b.T, where the rows of `a` (16) and of `b` (8) have 32 bytes.
template <class D, class A, class B> TW_INLINE void multiply(const A* a, const B* b, D* c) {
  const int group = tw::thread_index() / 4, member = tw::thread_index() % 4;
  alignas(16) u32 a_words[4], b_words[2];
  alignas(16) D sums[4];
  for (int j = 0; j < 4; ++j) a_words[j] = tw::load((const u32*)a + (group + j % 2 * 8) * 8 + j / 2 * 4 + member);
  for (int j = 0; j < 2; ++j) b_words[j] = tw::load((const u32*)b + group * 8 + j * 4 + member);
  for (int j = 0; j < 2; ++j) tw::load_vector<2>(sums + 2 * j, c + (group + 8 * j) * 8 + 2 * member);
  tw::mma(sums, (const A*)a_words, (const B*)b_words);
  for (int j = 0; j < 2; ++j) tw::store_vector<2>(c + (group + 8 * j) * 8 + 2 * member, sums + 2 * j);
}

// The same with a sparse `a`, for rows of `b` that have 64 bytes. Each lane has a word of `metadata`.
template <class D, class A, class B> TW_INLINE void multiply_sparse(const A* a, const B* b, const u32* metadata, D* c) {
  const int lane = tw::thread_index(), group = lane / 4, member = lane % 4;
  alignas(16) u32 a_words[4], b_words[4], word = tw::load(metadata + lane);
  alignas(16) D sums[4] = {};
  for (int j = 0; j < 4; ++j) a_words[j] = tw::load((const u32*)a + (group + j % 2 * 8) * 8 + j / 2 * 4 + member);
  for (int j = 0; j < 4; ++j) b_words[j] = tw::load((const u32*)b + group * 16 + j * 4 + member);
  tw::mma_sparse(sums, (const A*)a_words, (const B*)b_words, &word);
  for (int j = 0; j < 2; ++j) tw::store_vector<2>(c + (group + 8 * j) * 8 + 2 * member, sums + 2 * j);
}

TW_KERNEL(32, 1) mma_of_doubles(const double* a, const double* b, double* c) {
  const int lane = tw::thread_index();
  const double rows[] = {tw::load(a + lane), tw::load(a + 32 + lane)}, column = tw::load(b + lane);
  double sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = tw::load(c + i / 2 * 64 + 2 * lane + i % 2);
  tw::mma(sums, rows, &column);
  for (int i = 0; i < 4; ++i) tw::store(c + i / 2 * 64 + 2 * lane + i % 2, sums[i]);
}

TW_KERNEL(32, 1) approximations(const float* x, float* out) {
  const int lane = tw::thread_index();
  const float value = tw::load(x + lane);
  const float results[] = {tw::approx_exp2(value),  tw::approx_tanh(value),       tw::approx_sqrt(value),
                           tw::approx_rsqrt(value), tw::approx_reciprocal(value), tw::approx_divide(3.0f, value),
                           tw::approx_exp2(-130.0f - value)};
  for (int i = 0; i < 7; ++i) tw::store(out + 32 * i + lane, results[i]);
}

TW_KERNEL(32, 1) to_tf32(float* x) {
  const int lane = tw::thread_index();
  tw::store(x + lane, tw::round_to_tf32(tw::load(x + lane)));
}

TW_KERNEL(32, 1) times_three_toward_zero(float* x) {
  const int lane = tw::thread_index();
  tw::store(x + lane, tw::multiply_toward_zero(tw::load(x + lane), 3.0f));
}

TW_KERNEL(32, 1) greet(int number, int limit) {
  if (tw::thread_index() == 5) tw::print("%lld is %g%%\n", i64(number), 0.5 * number);
  if (number > limit) tw::fail("100% too large");
}

// Each block sends a vector to the next, and tells it so through an mbarrier and a cluster barrier.
TW_KERNEL(32, 1) ring(const int* x, int* out) {
  int* const inbox = tw::shared<int>(0);
  u64* const barrier = tw::shared<u64>(512);
  const int lane = tw::thread_index(), block = tw::block_index(), next = (block + 1) % tw::cluster_size();
  if (lane == 0) tw::barrier_init(barrier, 2), tw::barrier_init_fence();
  tw::sync_cluster();
  alignas(16) int values[4];
  tw::load_vector<4>(values, x + block * 128 + lane * 4);
  tw::store_in_block(inbox + lane * 4, next, values);
  tw::barrier_wait(barrier, 1);
  tw::sync_cluster();
  tw::barrier_arrive_in_block(barrier, next, lane == 0), tw::barrier_arrive(barrier, lane == 9);
  tw::barrier_wait(barrier, 0);
  tw::load_vector<4>(values, inbox + lane * 4);
  values[0] += tw::address_in_block(inbox + lane, next) - tw::address_in_block(inbox, next);
  values[1] += tw::shared_address(inbox + lane) % 1024;
  tw::store_vector<4>(out + block * 128 + lane * 4, values);
}

// The same with single elements, and the barriers that order memory for a whole cluster.
TW_KERNEL(32, 1) element_ring(const i16* x, i16* out) {
  i16* const inbox = tw::shared<i16>(0);
  u64* const barrier = tw::shared<u64>(64);
  const int lane = tw::thread_index(), at = tw::block_index() * 32 + lane, next = (at / 32 + 1) % tw::cluster_size();
  if (lane == 0) tw::barrier_init(barrier, 32), tw::barrier_init_fence();
  tw::cluster_arrive(), tw::cluster_wait();
  tw::store_element_in_block(inbox + 31 - lane, next, tw::load(x + at));
  tw::cluster_barrier_arrive(barrier, next), tw::cluster_barrier_wait(barrier, 0);
  tw::cluster_arrive_relaxed();
  tw::store(out + at, tw::load(inbox + lane));
  tw::cluster_wait();
}

// Each block waits for its turn, last to first, and then appends its number to `digits`.
TW_KERNEL(1, 1) relay(u64* turn, u64* digits) {
  const u64 own = tw::block_count() - 1 - tw::block_index();
  for (u64 seen; (seen = tw::poll(turn)) != own;)
    if (seen > own) tw::trap("a turn was skipped");
  tw::store(digits, tw::load(digits) * 10 + tw::block_index());
  tw::fence_device(), tw::atomic_add(turn, u64(1));
}
