#include "tile.cuh"

TW_KERNEL(384, 1)
attention_kernel(TW_PARAMETER tw::TensorMap Out_map, TW_PARAMETER tw::TensorMap Q_map, TW_PARAMETER tw::TensorMap K_map, TW_PARAMETER tw::TensorMap V_map) {
  auto* const q = tw::shared<f16>(0);
  auto* const k = tw::shared<f16>(65536);
  auto* const v = tw::shared<f16>(131072);
  auto* const Out_subtiles = tw::shared<f16>(196608);
  auto* const q_full = tw::shared<u64>(229376);
  auto* const q_empty = tw::shared<u64>(229392);
  auto* const k_full = tw::shared<u64>(229408);
  auto* const k_empty = tw::shared<u64>(229424);
  auto* const v_full = tw::shared<u64>(229440);
  auto* const v_empty = tw::shared<u64>(229456);
  const int block = tw::block_index();
  const int block_count = tw::block_count();
  const int block_warp = tw::warp_index();
  if (block_warp == 8 && tw::elect_one()) {
    tw::tma_prefetch_map(Out_map);
    tw::tma_prefetch_map(Q_map);
    tw::tma_prefetch_map(K_map);
    tw::tma_prefetch_map(V_map);
    #pragma unroll
    for (int stage = 0; stage < 2; ++stage) {
      tw::barrier_init(&q_full[stage], 1);
      tw::barrier_init(&q_empty[stage], 8);
    }
    #pragma unroll
    for (int stage_1 = 0; stage_1 < 2; ++stage_1) {
      tw::barrier_init(&k_full[stage_1], 1);
      tw::barrier_init(&k_empty[stage_1], 8);
    }
    #pragma unroll
    for (int stage_2 = 0; stage_2 < 2; ++stage_2) {
      tw::barrier_init(&v_full[stage_2], 1);
      tw::barrier_init(&v_empty[stage_2], 8);
    }
    tw::barrier_init_fence();
  }
  tw::sync_block();
  tw::admit_next_kernel();
  tw::await_previous_kernel();
  if (8 <= block_warp) {
    tw::shrink_registers<24>();
    if (block_warp == 8 && tw::elect_one()) {
      u32 q_step = 4294967295u;
      int q_stage;
      u32 k_step = 4294967295u;
      int k_stage;
      u32 v_step = 4294967295u;
      int v_stage;
      const int run = block_count < 2048 ? 2 : 1;
      const int rounds = int(u32(tw::quotient(int(u32(run + 2047) / u32(run)) + block_count - block - 1, block_count)) * run);
      for (int round = 0; round < rounds; ++round) {
        const int tile = (block + int(u32(round) / u32(run)) * block_count) * run + int(u32(round) % u32(run));
        const int paired_index = (tile & 31);
        const int row = (paired_index & 1) == 0 ? (paired_index >> 1) * -1 + 31 : (paired_index >> 1);
        const int h = ((tile >> 5) & 15);
        const int b = (tile >> 9);
        q_step = q_step + 1u;
        q_stage = int(q_step % 2u);
        tw::barrier_wait(&q_empty[q_stage], (int(q_step / 2u % 2u) ^ 1));
        tw::barrier_expect(&q_full[q_stage], 32768);
        tw::tma_load(&q[q_stage * 16384], Q_map, &q_full[q_stage], 0, row * 128, h, b);
        tw::tma_load(&q[q_stage * 16384 + 8192], Q_map, &q_full[q_stage], 64, row * 128, h, b);
        k_step = k_step + 1u;
        k_stage = int(k_step % 2u);
        tw::barrier_wait(&k_empty[k_stage], (int(k_step / 2u % 2u) ^ 1));
        tw::barrier_expect(&k_full[k_stage], 32768);
        tw::tma_load(&k[k_stage * 16384], K_map, &k_full[k_stage], 0, 0, h, b);
        tw::tma_load(&k[k_stage * 16384 + 8192], K_map, &k_full[k_stage], 64, 0, h, b);
        #pragma unroll 1
        for (int step = 0; step < row; ++step) {
          k_step = k_step + 1u;
          k_stage = int(k_step % 2u);
          tw::barrier_wait(&k_empty[k_stage], (int(k_step / 2u % 2u) ^ 1));
          tw::barrier_expect(&k_full[k_stage], 32768);
          tw::tma_load(&k[k_stage * 16384], K_map, &k_full[k_stage], 0, step * 128 + 128, h, b);
          tw::tma_load(&k[k_stage * 16384 + 8192], K_map, &k_full[k_stage], 64, step * 128 + 128, h, b);
          v_step = v_step + 1u;
          v_stage = int(v_step % 2u);
          tw::barrier_wait(&v_empty[v_stage], (int(v_step / 2u % 2u) ^ 1));
          tw::barrier_expect(&v_full[v_stage], 32768);
          tw::tma_load(&v[v_stage * 16384], V_map, &v_full[v_stage], 0, step * 128, h, b);
          tw::tma_load(&v[v_stage * 16384 + 8192], V_map, &v_full[v_stage], 64, step * 128, h, b);
        }
        v_step = v_step + 1u;
        v_stage = int(v_step % 2u);
        tw::barrier_wait(&v_empty[v_stage], (int(v_step / 2u % 2u) ^ 1));
        tw::barrier_expect(&v_full[v_stage], 32768);
        tw::tma_load(&v[v_stage * 16384], V_map, &v_full[v_stage], 0, row * 128, h, b);
        tw::tma_load(&v[v_stage * 16384 + 8192], V_map, &v_full[v_stage], 64, row * 128, h, b);
      }
    }
  } else {
    const int warp = block_warp;
    const int thread = tw::thread_index();
    tw::grow_registers<240>();
    if ((warp >> 2) == 1) {
      tw::arrive_named((((warp >> 2) + 1) & 1) + 3, 256);
    }
    alignas(16) float total[64];
    alignas(16) float row_sum[2];
    alignas(16) float row_max[2];
    alignas(16) float scores[64];
    alignas(16) float decay[2];
    alignas(16) float row_max_reduced[2];
    alignas(16) float row_sum_reduced[2];
    alignas(16) f16 weights[64];
    alignas(16) float row_max_reduced_1[2];
    alignas(16) float row_sum_reduced_1[2];
    u32 q_step = 4294967295u;
    int q_stage;
    u32 k_step = 4294967295u;
    int k_stage;
    u32 v_step = 4294967295u;
    int v_stage;
    const int run = block_count < 2048 ? 2 : 1;
    const int rounds = int(u32(tw::quotient(int(u32(run + 2047) / u32(run)) + block_count - block - 1, block_count)) * run);
    for (int round = 0; round < rounds; ++round) {
      const int tile = (block + int(u32(round) / u32(run)) * block_count) * run + int(u32(round) % u32(run));
      const int paired_index = (tile & 31);
      const int row = (paired_index & 1) == 0 ? (paired_index >> 1) * -1 + 31 : (paired_index >> 1);
      const int h = ((tile >> 5) & 15);
      const int b = (tile >> 9);
      #pragma unroll
      for (int r = 0; r < 64; ++r) {
        total[r] = 0.0f;
      }
      #pragma unroll
      for (int r_1 = 0; r_1 < 2; ++r_1) {
        row_sum[r_1] = 0.0f;
      }
      #pragma unroll
      for (int r_2 = 0; r_2 < 2; ++r_2) {
        row_max[r_2] = -tw::infinity();
      }
      q_step = q_step + 1u;
      q_stage = int(q_step % 2u);
      tw::barrier_wait(&q_full[q_stage], int(q_step / 2u % 2u));
      k_step = k_step + 1u;
      k_stage = int(k_step % 2u);
      tw::barrier_wait(&k_full[k_stage], int(k_step / 2u % 2u));
      const u64 q_descriptor = tw::descriptor<128, 16, 1024>(&q[q_stage * 16384 + (warp >> 2) * 4096]);
      const u64 k_descriptor = tw::descriptor<128, 16, 1024>(&k[k_stage * 16384]);
      tw::pin<64>(scores);
      tw::wgmma_fence();
      #pragma unroll
      for (int k_1 = 0; k_1 < 8; ++k_1) {
        tw::wgmma<128, f16, f16, false, false>(scores, tw::advance(q_descriptor, (k_1 >> 2) * 16384 + (k_1 & 3) * 32), tw::advance(k_descriptor, (k_1 >> 2) * 16384 + (k_1 & 3) * 32), 0 < k_1);
      }
      tw::wgmma_commit();
      tw::wgmma_wait<0>();
      tw::pin<64>(scores);
      tw::barrier_arrive(&k_empty[k_stage], (thread & 31) == 0);
      if (row < 1) {
        #pragma unroll
        for (int r_3 = 0; r_3 < 64; ++r_3) {
          scores[r_3] = (thread & 3) * 2 + (r_3 & 1) + (r_3 >> 2) * 8 - 1 < row * 128 + ((thread >> 2) & 7) + (thread >> 5) * 16 + ((r_3 >> 1) & 1) * 8 ? scores[r_3] : -tw::infinity();
        }
      }
      #pragma unroll
      for (int r_4 = 0; r_4 < 2; ++r_4) {
        decay[r_4] = row_max[r_4];
      }
      alignas(16) float row_max_reduced_chains[8];
      #pragma unroll
      for (int r_5 = 0; r_5 < 2; ++r_5) {
        row_max_reduced_chains[r_5 * 4] = -tw::infinity();
      }
      #pragma unroll
      for (int r_6 = 0; r_6 < 64; ++r_6) {
        row_max_reduced_chains[((r_6 >> 1) & 1) * 4 + ((r_6 >> 2) & 1) * 2 + (r_6 & 1)] = 0 < (r_6 & 1) + (r_6 >> 2) * 2 && (r_6 >> 2) < 2 ? scores[r_6] : tw::max(row_max_reduced_chains[((r_6 >> 1) & 1) * 4 + ((r_6 >> 2) & 1) * 2 + (r_6 & 1)], scores[r_6]);
      }
      #pragma unroll
      for (int r_7 = 0; r_7 < 2; ++r_7) {
        row_max_reduced[r_7] = tw::max(tw::max(row_max_reduced_chains[r_7 * 4], row_max_reduced_chains[r_7 * 4 + 1]), tw::max(row_max_reduced_chains[r_7 * 4 + 2], row_max_reduced_chains[r_7 * 4 + 3]));
      }
      #pragma unroll
      for (int r_8 = 0; r_8 < 2; ++r_8) {
        const float other = tw::shuffle_xor(row_max_reduced[r_8], 1);
        row_max_reduced[r_8] = tw::max(row_max_reduced[r_8], other);
        const float other_1 = tw::shuffle_xor(row_max_reduced[r_8], 2);
        row_max_reduced[r_8] = tw::max(row_max_reduced[r_8], other_1);
      }
      #pragma unroll
      for (int r_9 = 0; r_9 < 2; ++r_9) {
        row_max[r_9] = tw::max(row_max[r_9], row_max_reduced[r_9]);
      }
      #pragma unroll
      for (int r_10 = 0; r_10 < 2; ++r_10) {
        decay[r_10] = tw::exp2((decay[r_10] - row_max[r_10]) * 0.127517431974411f);
        row_sum[r_10] = row_sum[r_10] * decay[r_10];
      }
      #pragma unroll
      for (int r_11 = 0; r_11 < 64; ++r_11) {
        scores[r_11] = tw::exp2(scores[r_11] * 0.127517431974411f - row_max[((r_11 >> 1) & 1)] * 0.127517431974411f);
      }
      alignas(16) float row_sum_reduced_chains[8];
      #pragma unroll
      for (int r_12 = 0; r_12 < 2; ++r_12) {
        row_sum_reduced_chains[r_12 * 4] = 0.0f;
      }
      #pragma unroll
      for (int r_13 = 0; r_13 < 64; ++r_13) {
        row_sum_reduced_chains[((r_13 >> 1) & 1) * 4 + ((r_13 >> 2) & 1) * 2 + (r_13 & 1)] = 0 < (r_13 & 1) + (r_13 >> 2) * 2 && (r_13 >> 2) < 2 ? scores[r_13] : row_sum_reduced_chains[((r_13 >> 1) & 1) * 4 + ((r_13 >> 2) & 1) * 2 + (r_13 & 1)] + scores[r_13];
      }
      #pragma unroll
      for (int r_14 = 0; r_14 < 2; ++r_14) {
        row_sum_reduced[r_14] = row_sum_reduced_chains[r_14 * 4] + row_sum_reduced_chains[r_14 * 4 + 1] + (row_sum_reduced_chains[r_14 * 4 + 2] + row_sum_reduced_chains[r_14 * 4 + 3]);
      }
      #pragma unroll
      for (int r_15 = 0; r_15 < 2; ++r_15) {
        const float other_2 = tw::shuffle_xor(row_sum_reduced[r_15], 1);
        row_sum_reduced[r_15] = row_sum_reduced[r_15] + other_2;
        const float other_3 = tw::shuffle_xor(row_sum_reduced[r_15], 2);
        row_sum_reduced[r_15] = row_sum_reduced[r_15] + other_3;
      }
      #pragma unroll
      for (int r_16 = 0; r_16 < 2; ++r_16) {
        row_sum[r_16] = row_sum[r_16] + row_sum_reduced[r_16];
      }
      #pragma unroll
      for (int r_17 = 0; r_17 < 64; ++r_17) {
        total[r_17] = total[r_17] * decay[((r_17 >> 1) & 1)];
      }
      #pragma unroll
      for (int r_18 = 0; r_18 < 64; ++r_18) {
        weights[r_18] = f16(scores[r_18]);
      }
      #pragma unroll
      for (int r_19 = 0; r_19 < 2; ++r_19) {
        row_sum[r_19] = (thread & 3) == 0 ? row_sum[r_19] : 0.0f;
      }
      #pragma unroll 1
      for (int step = 0; step < row; ++step) {
        k_step = k_step + 1u;
        k_stage = int(k_step % 2u);
        tw::barrier_wait(&k_full[k_stage], int(k_step / 2u % 2u));
        tw::sync_named((warp >> 2) + 3, 256);
        const u64 q_descriptor_1 = tw::descriptor<128, 16, 1024>(&q[q_stage * 16384 + (warp >> 2) * 4096]);
        const u64 k_descriptor_1 = tw::descriptor<128, 16, 1024>(&k[k_stage * 16384]);
        tw::pin<64>(scores);
        tw::wgmma_fence();
        #pragma unroll
        for (int k_2 = 0; k_2 < 8; ++k_2) {
          tw::wgmma<128, f16, f16, false, false>(scores, tw::advance(q_descriptor_1, (k_2 >> 2) * 16384 + (k_2 & 3) * 32), tw::advance(k_descriptor_1, (k_2 >> 2) * 16384 + (k_2 & 3) * 32), 0 < k_2);
        }
        tw::wgmma_commit();
        v_step = v_step + 1u;
        v_stage = int(v_step % 2u);
        tw::barrier_wait(&v_full[v_stage], int(v_step / 2u % 2u));
        const u64 v_descriptor = tw::descriptor<128, 16384, 1024>(&v[v_stage * 16384]);
        tw::pin<64>(total);
        tw::pin<32>(weights);
        tw::wgmma_fence();
        #pragma unroll
        for (int k_3 = 0; k_3 < 8; ++k_3) {
          tw::wgmma_from_registers<128, f16, f16, true>(total, &weights[k_3 * 8], tw::advance(v_descriptor, k_3 * 2048), true);
        }
        tw::wgmma_commit();
        tw::arrive_named((((warp >> 2) + 1) & 1) + 3, 256);
        tw::wgmma_wait<1>();
        tw::pin<64>(scores);
        tw::barrier_arrive(&k_empty[k_stage], (thread & 31) == 0);
        if (row - 2 < step) {
          #pragma unroll
          for (int r_20 = 0; r_20 < 64; ++r_20) {
            scores[r_20] = step * 128 + (thread & 3) * 2 + (r_20 & 1) + (r_20 >> 2) * 8 + 127 < row * 128 + ((thread >> 2) & 7) + (thread >> 5) * 16 + ((r_20 >> 1) & 1) * 8 ? scores[r_20] : -tw::infinity();
          }
        }
        #pragma unroll
        for (int r_21 = 0; r_21 < 2; ++r_21) {
          decay[r_21] = row_max[r_21];
        }
        alignas(16) float row_max_reduced_chains_1[8];
        #pragma unroll
        for (int r_22 = 0; r_22 < 2; ++r_22) {
          row_max_reduced_chains_1[r_22 * 4] = -tw::infinity();
        }
        #pragma unroll
        for (int r_23 = 0; r_23 < 64; ++r_23) {
          row_max_reduced_chains_1[((r_23 >> 1) & 1) * 4 + ((r_23 >> 2) & 1) * 2 + (r_23 & 1)] = 0 < (r_23 & 1) + (r_23 >> 2) * 2 && (r_23 >> 2) < 2 ? scores[r_23] : tw::max(row_max_reduced_chains_1[((r_23 >> 1) & 1) * 4 + ((r_23 >> 2) & 1) * 2 + (r_23 & 1)], scores[r_23]);
        }
        #pragma unroll
        for (int r_24 = 0; r_24 < 2; ++r_24) {
          row_max_reduced_1[r_24] = tw::max(tw::max(row_max_reduced_chains_1[r_24 * 4], row_max_reduced_chains_1[r_24 * 4 + 1]), tw::max(row_max_reduced_chains_1[r_24 * 4 + 2], row_max_reduced_chains_1[r_24 * 4 + 3]));
        }
        #pragma unroll
        for (int r_25 = 0; r_25 < 2; ++r_25) {
          const float other_4 = tw::shuffle_xor(row_max_reduced_1[r_25], 1);
          row_max_reduced_1[r_25] = tw::max(row_max_reduced_1[r_25], other_4);
          const float other_5 = tw::shuffle_xor(row_max_reduced_1[r_25], 2);
          row_max_reduced_1[r_25] = tw::max(row_max_reduced_1[r_25], other_5);
        }
        #pragma unroll
        for (int r_26 = 0; r_26 < 2; ++r_26) {
          row_max[r_26] = tw::max(row_max[r_26], row_max_reduced_1[r_26]);
        }
        #pragma unroll
        for (int r_27 = 0; r_27 < 2; ++r_27) {
          decay[r_27] = tw::exp2((decay[r_27] - row_max[r_27]) * 0.127517431974411f);
          row_sum[r_27] = row_sum[r_27] * decay[r_27];
        }
        #pragma unroll
        for (int r_28 = 0; r_28 < 64; ++r_28) {
          scores[r_28] = tw::exp2(scores[r_28] * 0.127517431974411f - row_max[((r_28 >> 1) & 1)] * 0.127517431974411f);
        }
        alignas(16) float row_sum_reduced_chains_1[8];
        #pragma unroll
        for (int r_29 = 0; r_29 < 2; ++r_29) {
          row_sum_reduced_chains_1[r_29 * 4] = 0.0f;
        }
        #pragma unroll
        for (int r_30 = 0; r_30 < 64; ++r_30) {
          row_sum_reduced_chains_1[((r_30 >> 1) & 1) * 4 + ((r_30 >> 2) & 1) * 2 + (r_30 & 1)] = 0 < (r_30 & 1) + (r_30 >> 2) * 2 && (r_30 >> 2) < 2 ? scores[r_30] : row_sum_reduced_chains_1[((r_30 >> 1) & 1) * 4 + ((r_30 >> 2) & 1) * 2 + (r_30 & 1)] + scores[r_30];
        }
        #pragma unroll
        for (int r_31 = 0; r_31 < 2; ++r_31) {
          row_sum_reduced_1[r_31] = row_sum_reduced_chains_1[r_31 * 4] + row_sum_reduced_chains_1[r_31 * 4 + 1] + (row_sum_reduced_chains_1[r_31 * 4 + 2] + row_sum_reduced_chains_1[r_31 * 4 + 3]);
        }
        #pragma unroll
        for (int r_32 = 0; r_32 < 2; ++r_32) {
          row_sum[r_32] = row_sum[r_32] + row_sum_reduced_1[r_32];
        }
        tw::wgmma_wait<0>();
        tw::pin<64>(total);
        tw::barrier_arrive(&v_empty[v_stage], (thread & 31) == 0);
        #pragma unroll
        for (int r_33 = 0; r_33 < 64; ++r_33) {
          total[r_33] = total[r_33] * decay[((r_33 >> 1) & 1)];
        }
        #pragma unroll
        for (int r_34 = 0; r_34 < 64; ++r_34) {
          weights[r_34] = f16(scores[r_34]);
        }
      }
      #pragma unroll
      for (int r_35 = 0; r_35 < 2; ++r_35) {
        const float other_6 = tw::shuffle_xor(row_sum[r_35], 1);
        row_sum[r_35] = row_sum[r_35] + other_6;
        const float other_7 = tw::shuffle_xor(row_sum[r_35], 2);
        row_sum[r_35] = row_sum[r_35] + other_7;
      }
      tw::barrier_arrive(&q_empty[q_stage], (thread & 31) == 0);
      v_step = v_step + 1u;
      v_stage = int(v_step % 2u);
      tw::barrier_wait(&v_full[v_stage], int(v_step / 2u % 2u));
      const u64 v_descriptor_1 = tw::descriptor<128, 16384, 1024>(&v[v_stage * 16384]);
      tw::pin<64>(total);
      tw::pin<32>(weights);
      tw::wgmma_fence();
      #pragma unroll
      for (int k_4 = 0; k_4 < 8; ++k_4) {
        tw::wgmma_from_registers<128, f16, f16, true>(total, &weights[k_4 * 8], tw::advance(v_descriptor_1, k_4 * 2048), true);
      }
      tw::wgmma_commit();
      tw::wgmma_wait<0>();
      tw::pin<64>(total);
      tw::barrier_arrive(&v_empty[v_stage], (thread & 31) == 0);
      #pragma unroll
      for (int r_36 = 0; r_36 < 64; ++r_36) {
        total[r_36] = tw::coarse::divide(total[r_36], row_sum[((r_36 >> 1) & 1)]);
      }
      #pragma unroll
      for (int subtile = 0; subtile < 2; ++subtile) {
        const int slot = warp * 2 + subtile;
        tw::tma_store_wait<1>();
        tw::sync_warp();
        #pragma unroll
        for (int r_37 = 0; r_37 < 2; ++r_37) {
          alignas(16) f16 Out_subtiles_part[16];
          #pragma unroll
          for (int chunk = 0; chunk < 8; ++chunk) {
            #pragma unroll
            for (int lane = 0; lane < 2; ++lane) {
              Out_subtiles_part[chunk * 2 + lane] = f16(total[lane + subtile * 32 + r_37 * 16 + chunk * 2]);
            }
          }
          #pragma unroll
          for (int matrices = 0; matrices < 2; ++matrices) {
            tw::store_matrices<4, false>(&Out_subtiles[slot * 1024 + (thread & 15) * 64 + ((r_37 * 4 + matrices * 2 + ((thread >> 4) & 1)) ^ (thread & 7)) * 8], &Out_subtiles_part[matrices * 8]);
          }
        }
        tw::fence_async_proxy();
        tw::sync_warp();
        if (tw::elect_one()) {
          tw::tma_store(Out_map, &Out_subtiles[slot * 1024], subtile * 64, row * 128 + warp * 16, h, b);
          tw::tma_store_commit();
        }
      }
    }
    if ((warp >> 2) == 0) {
      tw::sync_named((warp >> 2) + 3, 256);
    }
    tw::tma_store_wait<0>();
  }
}
