#include "tile.cuh"

TW_KERNEL(384, 1)
gemm_kernel(TW_PARAMETER tw::TensorMap C_map, TW_PARAMETER tw::TensorMap A_map, TW_PARAMETER tw::TensorMap B_map) {
  auto* const b = tw::shared<f16>(0);
  auto* const a = tw::shared<f16>(131072);
  auto* const C_subtiles = tw::shared<f16>(196608);
  auto* const a_full = tw::shared<u64>(229376);
  auto* const a_empty = tw::shared<u64>(229408);
  const int block = tw::block_index();
  const int block_count = tw::block_count();
  const int block_warp = tw::warp_index();
  if (block_warp == 8 && tw::elect_one()) {
    tw::tma_prefetch_map(C_map);
    tw::tma_prefetch_map(A_map);
    tw::tma_prefetch_map(B_map);
    #pragma unroll
    for (int stage = 0; stage < 4; ++stage) {
      tw::barrier_init(&a_full[stage], 1);
      tw::barrier_init(&a_empty[stage], 8);
    }
    tw::barrier_init_fence();
  }
  tw::sync_block();
  tw::admit_next_kernel();
  tw::await_previous_kernel();
  if (8 <= block_warp) {
    tw::shrink_registers<24>();
    if (block_warp == 8 && tw::elect_one()) {
      u32 a_step = 4294967295u;
      int a_stage;
      const int rounds = tw::quotient(block_count - block + 511, block_count);
      for (int round = 0; round < rounds; ++round) {
        const int tile = block + round * block_count;
        const int in_plane = tile;
        const int raster_group_start = (in_plane >> 7) * 8;
        const int in_raster_group = (in_plane & 127);
        const int column = (in_raster_group >> 3);
        const int row = raster_group_start + (in_raster_group & 7);
        #pragma unroll 1
        for (int k = 0; k < 64; ++k) {
          a_step = a_step + 1u;
          a_stage = int(a_step % 4u);
          tw::barrier_wait(&a_empty[a_stage], (int(a_step / 4u % 2u) ^ 1));
          tw::barrier_expect(&a_full[a_stage], 49152);
          tw::tma_load(&a[a_stage * 8192], A_map, &a_full[a_stage], k * 64, row * 128);
          tw::tma_load(&b[a_stage * 16384], B_map, &a_full[a_stage], column * 256, k * 64);
          tw::tma_load(&b[a_stage * 16384 + 4096], B_map, &a_full[a_stage], column * 256 + 64, k * 64);
          tw::tma_load(&b[a_stage * 16384 + 8192], B_map, &a_full[a_stage], column * 256 + 128, k * 64);
          tw::tma_load(&b[a_stage * 16384 + 12288], B_map, &a_full[a_stage], column * 256 + 192, k * 64);
        }
      }
    }
  } else {
    const int warp = block_warp;
    const int thread = tw::thread_index();
    tw::grow_registers<240>();
    alignas(16) float c[128];
    u32 a_step = 4294967295u;
    int a_stage;
    const int rounds = tw::quotient(block_count - block + 511, block_count);
    for (int round = 0; round < rounds; ++round) {
      const int tile = block + round * block_count;
      const int in_plane = tile;
      const int raster_group_start = (in_plane >> 7) * 8;
      const int in_raster_group = (in_plane & 127);
      const int column = (in_raster_group >> 3);
      const int row = raster_group_start + (in_raster_group & 7);
      #pragma unroll
      for (int r = 0; r < 128; ++r) {
        c[r] = 0.0f;
      }
      tw::wgmma_wait<0>();
      tw::pin<128>(c);
      #pragma unroll 1
      for (int k = 0; k < 64; ++k) {
        a_step = a_step + 1u;
        a_stage = int(a_step % 4u);
        tw::barrier_wait(&a_full[a_stage], int(a_step / 4u % 2u));
        const u64 a_descriptor = tw::descriptor<128, 16, 1024>(&a[a_stage * 8192 + (warp >> 2) * 4096]);
        const u64 b_descriptor = tw::descriptor<128, 8192, 1024>(&b[a_stage * 16384]);
        tw::pin<128>(c);
        tw::wgmma_fence();
        #pragma unroll
        for (int k_1 = 0; k_1 < 4; ++k_1) {
          tw::wgmma<256, f16, f16, false, true>(c, tw::advance(a_descriptor, k_1 * 32), tw::advance(b_descriptor, k_1 * 2048), true);
        }
        tw::wgmma_commit();
        tw::wgmma_wait<1>();
        if (0 < k) {
          tw::barrier_arrive(&a_empty[int((a_step - 1u) % 4u)], (thread & 31) == 0);
        }
      }
      tw::wgmma_wait<0>();
      tw::pin<128>(c);
      tw::barrier_arrive(&a_empty[a_stage], (thread & 31) == 0);
      #pragma unroll
      for (int subtile = 0; subtile < 4; ++subtile) {
        const int slot = warp * 2 + (subtile & 1);
        tw::tma_store_wait<1>();
        tw::sync_warp();
        #pragma unroll
        for (int r_1 = 0; r_1 < 2; ++r_1) {
          alignas(16) f16 C_subtiles_part[16];
          #pragma unroll
          for (int chunk = 0; chunk < 8; ++chunk) {
            #pragma unroll
            for (int lane = 0; lane < 2; ++lane) {
              C_subtiles_part[chunk * 2 + lane] = f16(c[lane + subtile * 32 + r_1 * 16 + chunk * 2]);
            }
          }
          #pragma unroll
          for (int matrices = 0; matrices < 2; ++matrices) {
            tw::store_matrices<4, false>(&C_subtiles[slot * 1024 + (thread & 15) * 64 + ((r_1 * 4 + matrices * 2 + ((thread >> 4) & 1)) ^ (thread & 7)) * 8], &C_subtiles_part[matrices * 8]);
          }
        }
        tw::fence_async_proxy();
        tw::sync_warp();
        if (tw::elect_one()) {
          tw::tma_store(C_map, &C_subtiles[slot * 1024], column * 256 + subtile * 64, row * 128 + warp * 16);
          tw::tma_store_commit();
        }
      }
    }
    tw::tma_store_wait<0>();
  }
}
