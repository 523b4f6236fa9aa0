// c = a @ b.T: persistent and warp-specialised, in clusters of two that share B by multicast. Tiles are 128 x 64 x 64.
// `planted` names a fault to commit, or is NONE.
// form: 64 f16 f16 0 0 0
#include "ptx.cuh"

enum {
  NONE, SKIP_FULL_WAIT, SKIP_EMPTY_WAIT, RELEASE_EARLY, EXPECT_TOO_MUCH, EXPECT_TOO_LITTLE, SKIP_INIT_FENCE,
  SKIP_FIRST_BARRIER, SKIP_LAST_BARRIER, SKIP_PROXY_FENCE, SKIP_SUBTILE_WAIT, SKIP_LAST_STORE_WAIT, SKIP_WGMMA_WAIT,
  SKIP_WGMMA_FENCE, GROW_TOO_MUCH, SKIP_WARP_SYNC,
};
constexpr int STAGES = 2;

TW_INLINE u64 descriptor(const f16* tile) { return 1ULL << 62 | 64ULL << 32 | 1 << 16 | tw::shared_address(tile) >> 4; }

TW_KERNEL(384, 1) gemm(TW_PARAMETER tw::TensorMap a, TW_PARAMETER tw::TensorMap b, TW_PARAMETER tw::TensorMap c,
                       int m, int n, int k, int planted) {
  f16* const a_tiles = tw::shared<f16>(0);
  f16* const b_tiles = tw::shared<f16>(32768);
  f16* const subtiles = tw::shared<f16>(49152);
  u64* const full = tw::shared<u64>(65536);
  u64* const empty = tw::shared<u64>(65552);
  const int warp = tw::thread_index() / 32, lane = tw::thread_index() % 32, rank = tw::block_index() % 2;
  const int columns = (n + 63) / 64, tiles = (m + 255) / 256 * columns, steps = (k + 63) / 64;
  if (warp == 0 && tw::elect_one()) {
    for (int i = 0; i < STAGES; ++i) tw::barrier_init(full + i, 1), tw::barrier_init(empty + i, 16);
    if (planted != SKIP_INIT_FENCE) tw::barrier_init_fence();
  }
  if (planted != SKIP_FIRST_BARRIER) tw::sync_cluster();

  int step = 0;
  if (warp < 4) {
    tw::shrink_registers<40>();
    if (warp == 0 && tw::elect_one())
      for (int tile = tw::block_index() / 2; tile < tiles; tile += tw::block_count() / 2)
        for (int i = 0; i < steps; ++i, ++step) {
          const int stage = step % STAGES, row = tile / columns * 256 + rank * 128, column = tile % columns * 64;
          if (planted == SKIP_EMPTY_WAIT) tw::barrier_wait(full + stage, (step / STAGES & 1) ^ 1);
          else tw::barrier_wait(empty + stage, (step / STAGES & 1) ^ 1);
          tw::barrier_expect(full + stage, 24576 + 16 * (planted == EXPECT_TOO_MUCH) - 4096 * (planted == EXPECT_TOO_LITTLE));
          tw::tma_load(a_tiles + stage * 8192, a, full + stage, 64 * i, row);
          tw::tma_multicast(b_tiles + stage * 4096 + rank * 2048, b, full + stage, 3, 64 * i, column + rank * 32);
        }
  } else {
#ifndef __CUDACC_RTC__
    if (planted == GROW_TOO_MUCH) tw::grow_registers<240>();
    else
#endif
      tw::grow_registers<232>();
    for (int tile = tw::block_index() / 2; tile < tiles; tile += tw::block_count() / 2) {
      float sums[32];
      for (int i = 0; i < steps; ++i, ++step) {
        const int stage = step % STAGES;
        const u64 a_tile = descriptor(a_tiles + stage * 8192 + (warp / 4 - 1) * 4096), b_tile = descriptor(b_tiles + stage * 4096);
        if (planted != SKIP_FULL_WAIT || step == 0) tw::barrier_wait(full + stage, step / STAGES & 1);
        if (planted != SKIP_WGMMA_FENCE) tw::wgmma_fence();
#pragma unroll
        for (int j = 0; j < 4; ++j) tw::wgmma<64, f16, f16, false, false>(sums, a_tile + 2 * j, b_tile + 2 * j, i + j > 0);
        tw::wgmma_commit();
        tw::wgmma_wait<1>();
        if (planted == RELEASE_EARLY && lane < 2) tw::barrier_arrive_in_block(empty + stage, lane);
        if (planted != RELEASE_EARLY && i > 0 && lane < 2) tw::barrier_arrive_in_block(empty + (step - 1) % STAGES, lane);
      }
      if (planted != SKIP_WGMMA_WAIT) tw::wgmma_wait<0>();
      tw::pin<32>(sums);
      if (planted != RELEASE_EARLY && lane < 2) tw::barrier_arrive_in_block(empty + (step - 1) % STAGES, lane);

      f16* const subtile = subtiles + (warp - 4) * 1024;
      if (planted != SKIP_SUBTILE_WAIT) tw::tma_store_wait<0>();
      tw::sync_warp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        alignas(16) f16 values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = f16(sums[8 * i + j]);
        tw::store_matrices<4, false>(subtile + lane % 16 * 64 + ((2 * i + lane / 16) ^ lane % 8) * 8, values);
      }
      if (planted != SKIP_PROXY_FENCE) tw::fence_async_proxy();
      if (planted != SKIP_WARP_SYNC) tw::sync_warp();
      if (tw::elect_one()) {
        tw::tma_store(c, subtile, tile % columns * 64, tile / columns * 256 + rank * 128 + (warp - 4) * 16);
        tw::tma_store_commit();
      }
    }
    if (planted != SKIP_LAST_STORE_WAIT) tw::tma_store_wait<0>();
  }
  if (planted != SKIP_LAST_BARRIER) tw::sync_cluster();
}
