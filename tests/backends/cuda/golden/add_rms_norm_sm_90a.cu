#include "tile.cuh"

TW_KERNEL(128, 0)
reduction_kernel(f16* params0, const f16* params1, const f16* params2, const f16* params3) {
  auto* const into0_reduced_parts_shared = tw::shared<float>(0);
  const int block = tw::block_index();
  const int thread = tw::thread_index();
  tw::admit_next_kernel();
  tw::await_previous_kernel();
  alignas(16) f16 chunks[8];
  alignas(16) f16 chunks_1[8];
  alignas(16) f16 columns[8];
  alignas(16) float pairs010[8];
  alignas(16) float into0_reduced_parts[1];
  alignas(16) float into0_reduced[1];
  alignas(16) float into0[1];
  const int tile = block;
  const int place1 = tile;
  #pragma unroll
  for (int k = 0; k < 1; ++k) {
    tw::load_vector<8>(chunks, &params1[place1 * 1024 + thread * 8]);
  }
  #pragma unroll
  for (int k_1 = 0; k_1 < 1; ++k_1) {
    tw::load_vector<8>(chunks_1, &params2[place1 * 1024 + thread * 8]);
  }
  #pragma unroll
  for (int k_2 = 0; k_2 < 1; ++k_2) {
    tw::load_vector<8>(columns, &params3[thread * 8]);
  }
  #pragma unroll
  for (int r = 0; r < 8; ++r) {
    const float value = (float(chunks[r]) + float(chunks_1[r])) * (float(chunks[r]) + float(chunks_1[r]));
    pairs010[r] = value;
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
  alignas(16) f16 value_1[8];
  #pragma unroll
  for (int lane = 0; lane < 8; ++lane) {
    value_1[lane] = f16((float(chunks[lane]) + float(chunks_1[lane])) * tw::coarse::rsqrt(into0[0] * 0.0009765625f + 9.999999974752427e-07f) * float(columns[lane]));
  }
  tw::store_vector<8>(&params0[place1 * 1024 + thread * 8], value_1);
}
