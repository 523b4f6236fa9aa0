#include "tile.cuh"

TW_KERNEL(128, 0)
reduction_kernel(f16* params0, const f16* params1, const f16* params2, const f16* params3) {
  auto* const into0_reduced_parts_shared = tw::shared<float>(0);
  const int block = tw::block_index();
  const int thread = tw::thread_index();
  tw::admit_next_kernel();
  tw::await_previous_kernel();
  alignas(16) f16 tile[8];
  alignas(16) f16 tile_1[8];
  alignas(16) f16 tile_2[8];
  alignas(16) float pairs010[8];
  alignas(16) float into0_reduced_parts[1];
  alignas(16) float into0_reduced[1];
  alignas(16) float into0[1];
  const int tile_3 = block;
  const int tile_4 = tile_3;
  tw::load_vector<8>(tile, &params1[tile_4 * 1024 + thread * 8]);
  tw::load_vector<8>(tile_1, &params2[tile_4 * 1024 + thread * 8]);
  tw::load_vector<8>(tile_2, &params3[thread * 8]);
  #pragma unroll
  for (int r = 0; r < 8; ++r) {
    pairs010[r] = (float(tile[r]) + float(tile_1[r])) * (float(tile[r]) + float(tile_1[r]));
  }
  alignas(16) float into0_reduced_parts_chains[1];
  into0_reduced_parts_chains[0] = 0.0f;
  #pragma unroll
  for (int r_1 = 0; r_1 < 8; ++r_1) {
    into0_reduced_parts_chains[0] = 0 < r_1 && r_1 < 1 ? pairs010[r_1] : into0_reduced_parts_chains[0] + pairs010[r_1];
  }
  into0_reduced_parts[0] = into0_reduced_parts_chains[0];
  const float other = tw::shuffle_xor(into0_reduced_parts[0], 1);
  into0_reduced_parts[0] = into0_reduced_parts[0] + other;
  const float other_1 = tw::shuffle_xor(into0_reduced_parts[0], 2);
  into0_reduced_parts[0] = into0_reduced_parts[0] + other_1;
  const float other_2 = tw::shuffle_xor(into0_reduced_parts[0], 4);
  into0_reduced_parts[0] = into0_reduced_parts[0] + other_2;
  const float other_3 = tw::shuffle_xor(into0_reduced_parts[0], 8);
  into0_reduced_parts[0] = into0_reduced_parts[0] + other_3;
  const float other_4 = tw::shuffle_xor(into0_reduced_parts[0], 16);
  into0_reduced_parts[0] = into0_reduced_parts[0] + other_4;
  if ((thread & 31) == 0) {
    tw::store(&into0_reduced_parts_shared[(thread >> 5)], into0_reduced_parts[0]);
  }
  tw::sync_block();
  into0_reduced[0] = tw::load(into0_reduced_parts_shared);
  #pragma unroll
  for (int part = 0; part < 3; ++part) {
    into0_reduced[0] = into0_reduced[0] + tw::load(&into0_reduced_parts_shared[part + 1]);
  }
  into0[0] = into0_reduced[0];
  for (int step = 0; step < 1; ++step) {
    tw::sync_block();
    alignas(16) float value[8];
    #pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      value[lane] = (float(tile[lane]) + float(tile_1[lane])) * tw::coarse::rsqrt(into0[0] * 0.0009765625f + 9.999999974752427e-07f) * float(tile_2[lane]);
    }
    alignas(16) f16 params0_part[8];
    #pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      params0_part[lane] = f16(value[lane]);
    }
    tw::store_vector<8>(&params0[tile_4 * 1024 + thread * 8], params0_part);
  }
}
