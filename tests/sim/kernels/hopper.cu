// Kernels for the wrappers of TMA and wgmma.
#include "ptx.cuh"

constexpr int BARRIER_AT = 65536;

TW_INLINE u64* expecting(int bytes) {
  u64* const barrier = tw::shared<u64>(BARRIER_AT);
  if (tw::thread_index() == 0) {
    tw::barrier_init(barrier, 1), tw::barrier_init_fence();
    tw::barrier_add_bytes(barrier, 16), tw::barrier_expect(barrier, bytes - 16);  // Only the second arrives.
  }
  tw::sync_cluster();
  return barrier;
}

TW_INLINE void dump(u64* barrier, u8* image, int bytes) {
  tw::barrier_wait(barrier, 0);
  for (int i = tw::thread_index(); i < bytes; i += 32) tw::store(image + i, tw::load(tw::shared<u8>(i)));
}

// Each lane copies 16 bytes that other lanes then read.
TW_KERNEL(32, 1) signalled_copies(const u8* x, u8* image) {
  u64* const barrier = tw::shared<u64>(BARRIER_AT);
  const int lane = tw::thread_index();
  if (lane == 0) tw::barrier_init(barrier, 32), tw::barrier_init_fence();
  tw::sync_block();
  tw::copy_async<16>(tw::shared<u8>(16 * lane), x + 16 * (31 - lane), true);
  tw::barrier_arrive_after_copies(barrier);
  dump(barrier, image, 512);
}

TW_KERNEL(32, 1) load_box(TW_PARAMETER tw::TensorMap map, u8* image, int bytes, int rank, int a, int b, int c, int d, int e) {
  u64* const barrier = expecting(bytes);
  u8* const box = tw::shared<u8>(0);
  if (tw::elect_one()) {
    tw::tma_prefetch_map(map);
    if (rank == 1) tw::tma_load(box, map, barrier, a);
    tw::hurry(barrier + 1, rank == 2);
    tw::pause(barrier + 1, 100);
    if (rank == 2) tw::tma_load_evict_first(box, map, barrier, a, b);
    if (rank == 3) tw::tma_load(box, map, barrier, a, b, c);
    if (rank == 4) tw::tma_load(box, map, barrier, a, b, c, d);
    if (rank == 5) tw::tma_load(box, map, barrier, a, b, c, d, e);
  }
  dump(barrier, image, bytes);
}

TW_KERNEL(32, 1) load_pixels(TW_PARAMETER tw::TensorMap map, u8* image, int bytes, int c, int x, int y, int n, int tap_x, int tap_y) {
  u64* const barrier = expecting(bytes);
  if (tw::elect_one()) tw::tma_im2col(tw::shared<u8>(0), map, barrier, c, x, y, n, tap_x, tap_y);
  dump(barrier, image, bytes);
}

// Each block of a cluster of four loads 8 rows of 32 bytes, for itself and for the block two ranks away.
TW_KERNEL(32, 1) multicast(TW_PARAMETER tw::TensorMap map, u8* image) {
  u64* const barrier = expecting(512);
  const int block = tw::block_index(), rank = block % 4;
  if (tw::elect_one()) tw::tma_multicast(tw::shared<u8>(rank / 2 * 256), map, barrier, 5 << rank % 2, 0, 8 * block);
  dump(barrier, image + 512 * block, 512);
  tw::sync_cluster();
}

TW_KERNEL(32, 1) store_box(TW_PARAMETER tw::TensorMap map, const u8* image, int bytes, int x, int y) {
  for (int i = tw::thread_index(); i < bytes; i += 32) tw::store(tw::shared<u8>(i), tw::load(image + i));
  tw::fence_async_proxy();
  tw::sync_warp();
  if (tw::elect_one()) tw::tma_store(map, tw::shared<u8>(0), x, y), tw::tma_store_commit(), tw::tma_store_wait<0>();
}

TW_KERNEL(32, 1) add_box(TW_PARAMETER tw::TensorMap map, const float* image, int x, int y) {
  for (int i = tw::thread_index(); i < 16 * 32; i += 32) tw::store(tw::shared<float>(4 * i), tw::load(image + i));
  tw::fence_async_proxy();
  tw::sync_warp();
  if (tw::elect_one()) tw::tma_add(map, tw::shared<float>(0), x, y), tw::tma_store_commit(), tw::tma_store_wait<0>();
}

TW_KERNEL(32, 1) store_and_read(TW_PARAMETER tw::TensorMap map, int* out, int index) {
  tw::store(tw::shared<int>(4 * tw::thread_index()), 1);
  tw::fence_async_proxy();
  tw::sync_warp();
  if (tw::elect_one()) tw::tma_store(map, tw::shared<int>(0), 0), tw::tma_store_commit(), tw::tma_store_wait<0>();
  tw::sync_block();
  tw::load(out + index);
}

// Four steps of a 64 x N GEMM. `image` is the contents of shared memory, and `descriptors` has those of A and B for
// each step, counted from the start of shared memory. `a` has rows of 128 bytes. `c` is added if `accumulate` is set.
// A sparse GEMM has two steps, with a word of `metadata` for each thread in each.
template <int N, class D, class A, class B, bool IN_REGISTERS, bool A_MN_MAJOR, bool B_MN_MAJOR, bool SPARSE = false>
TW_INLINE void multiply(const u32* image, const u64* descriptors, const u32* a, const u32* metadata, D* c, int accumulate) {
  const int thread = tw::thread_index(), row = thread / 32 * 16 + thread % 32 / 4, member = thread % 4;
  for (int i = 4 * thread; i < 16384; i += 512) tw::copy_async<16>(tw::shared<u32>(4 * i), image + i, true);
  tw::copy_async_commit(), tw::copy_async_wait<0>(), tw::fence_async_proxy(), tw::sync_block();
  D sums[N / 2];
  u32 words[16], places[] = {tw::load(metadata + thread), tw::load(metadata + 128 + thread)};
  u64 steps[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) steps[i] = tw::load(descriptors + i) + (tw::shared_address(tw::shared<u8>(0)) >> 4);
#pragma unroll
  for (int i = 0; i < N / 2; ++i) sums[i] = tw::load(c + (row + i / 2 % 2 * 8) * N + i / 4 * 8 + 2 * member + i % 2);
#pragma unroll
  for (int j = 0; j < 16; ++j) words[j] = tw::load(a + (row + j % 2 * 8) * 32 + j / 2 * 4 + member);
  if constexpr (D(0.5f) != D(0))
    if (!accumulate) tw::discard<N / 2>(sums);
  tw::pin<N / 2>(sums), tw::pin<16>(words), tw::pin<2>(places);
  tw::wgmma_fence();
#pragma unroll
  for (int k = 0; k < (SPARSE ? 2 : 4); ++k) {
    if constexpr (SPARSE && IN_REGISTERS)
      tw::wgmma_sparse_from_registers<N, A, B, B_MN_MAJOR>(sums, (const A*)(words + 4 * k), steps[4 + 2 * k], places + k, k > 0 || accumulate);
    else if constexpr (SPARSE)
      tw::wgmma_sparse<N, A, B, A_MN_MAJOR, B_MN_MAJOR>(sums, steps[k], steps[4 + 2 * k], places + k, k > 0 || accumulate);
    else if constexpr (IN_REGISTERS)
      tw::wgmma_from_registers<N, A, B, B_MN_MAJOR>(sums, (const A*)(words + 4 * k), steps[4 + k], k > 0 || accumulate);
    else
      tw::wgmma<N, A, B, A_MN_MAJOR, B_MN_MAJOR>(sums, steps[k], steps[4 + k], k > 0 || accumulate);
  }
  tw::wgmma_commit();
  tw::wgmma_wait<0>();
  tw::pin<N / 2>(sums);
#pragma unroll
  for (int i = 0; i < N / 2; ++i) tw::store(c + (row + i / 2 % 2 * 8) * N + i / 4 * 8 + 2 * member + i % 2, sums[i]);
}
