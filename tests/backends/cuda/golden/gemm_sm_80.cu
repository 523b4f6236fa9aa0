#include "tile.cuh"

TW_KERNEL(256, 0)
gemm_kernel(const f16* A, const f16* B, f16* C) {
  auto* const b = tw::shared<f16>(0);
  auto* const a = tw::shared<f16>(98304);
  const int block = tw::block_index();
  const int thread = tw::thread_index();
  alignas(16) float c[128];
  alignas(16) f16 a_step_held[32];
  alignas(16) f16 b_step_held[32];
  alignas(16) f16 a_step[32];
  alignas(16) f16 b_step[32];
  const int tile = block;
  const int column = (tile & 15);
  const int row = (tile >> 4);
  #pragma unroll
  for (int r = 0; r < 128; ++r) {
    c[r] = 0.0f;
  }
  for (int first = 0; first < 2; ++first) {
    #pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      tw::copy_async<16>(&a[first * 8192 + (thread >> 3) * 64 + chunk * 2048 + ((thread & 7) ^ ((thread >> 3) & 7)) * 8], &A[row * 524288 + (thread >> 3) * 4096 + chunk * 131072 + first * 64 + (thread & 7) * 8], true);
    }
    #pragma unroll
    for (int chunk_1 = 0; chunk_1 < 8; ++chunk_1) {
      tw::copy_async<16>(&b[first * 16384 + (thread >> 5) * 64 + chunk_1 * 512 + ((thread >> 3) & 3) * 4096 + ((thread & 7) ^ (thread >> 5)) * 8], &B[first * 262144 + (thread >> 5) * 4096 + chunk_1 * 32768 + column * 256 + (thread & 31) * 8], true);
    }
    tw::copy_async_commit();
  }
  #pragma unroll
  for (int r_1 = 0; r_1 < 32; ++r_1) {
    a_step_held[r_1] = f16(0.0f);
  }
  #pragma unroll
  for (int r_2 = 0; r_2 < 32; ++r_2) {
    b_step_held[r_2] = f16(0.0f);
  }
  #pragma unroll 1
  for (int k = 0; k < 64; ++k) {
    tw::copy_async_wait<1>();
    tw::sync_block();
    #pragma unroll
    for (int k_1 = 0; k_1 < 4; ++k_1) {
      #pragma unroll
      for (int r_3 = 0; r_3 < 2; ++r_3) {
        #pragma unroll
        for (int matrices = 0; matrices < 2; ++matrices) {
          tw::load_matrices<4, false>(&a_step[r_3 * 16 + matrices * 8], &a[k % 3 * 8192 + ((thread >> 5) & 1) * 1024 + (thread & 15) * 64 + r_3 * 4096 + matrices * 2048 + ((((thread >> 4) & 1) + k_1 * 2) ^ (thread & 7)) * 8]);
        }
      }
      #pragma unroll
      for (int r_4 = 0; r_4 < 2; ++r_4) {
        #pragma unroll
        for (int matrices_1 = 0; matrices_1 < 2; ++matrices_1) {
          tw::load_matrices<4, true>(&b_step[r_4 * 16 + matrices_1 * 8], &b[k % 3 * 16384 + (thread & 15) * 64 + k_1 * 1024 + (thread >> 6) * 4096 + ((r_4 * 4 + matrices_1 * 2 + ((thread >> 4) & 1)) ^ (thread & 7)) * 8]);
        }
      }
      #pragma unroll
      for (int m = 0; m < 4; ++m) {
        #pragma unroll
        for (int n = 0; n < 8; ++n) {
          tw::mma(&c[n * 4 + m * 32], &a_step_held[m * 8], &b_step_held[n * 4]);
        }
      }
      #pragma unroll
      for (int r_5 = 0; r_5 < 32; ++r_5) {
        a_step_held[r_5] = a_step[r_5];
      }
      #pragma unroll
      for (int r_6 = 0; r_6 < 32; ++r_6) {
        b_step_held[r_6] = b_step[r_6];
      }
      if (k_1 == 0) {
        #pragma unroll
        for (int chunk_2 = 0; chunk_2 < 4; ++chunk_2) {
          tw::copy_async<16>(&a[(k + 2) % 3 * 8192 + (thread >> 3) * 64 + chunk_2 * 2048 + ((thread & 7) ^ ((thread >> 3) & 7)) * 8], &A[row * 524288 + (thread >> 3) * 4096 + chunk_2 * 131072 + k * 64 + (thread & 7) * 8 + 128], k < 62);
        }
      }
      if (k_1 == 2) {
        #pragma unroll
        for (int chunk_3 = 0; chunk_3 < 8; ++chunk_3) {
          tw::copy_async<16>(&b[(k + 2) % 3 * 16384 + (thread >> 5) * 64 + chunk_3 * 512 + ((thread >> 3) & 3) * 4096 + ((thread & 7) ^ (thread >> 5)) * 8], &B[k * 262144 + (thread >> 5) * 4096 + chunk_3 * 32768 + column * 256 + (thread & 31) * 8 + 524288], k < 62);
        }
      }
    }
    tw::copy_async_commit();
  }
  #pragma unroll
  for (int m_1 = 0; m_1 < 4; ++m_1) {
    #pragma unroll
    for (int n_1 = 0; n_1 < 8; ++n_1) {
      tw::mma(&c[n_1 * 4 + m_1 * 32], &a_step_held[m_1 * 8], &b_step_held[n_1 * 4]);
    }
  }
  tw::copy_async_wait<0>();
  #pragma unroll
  for (int r_7 = 0; r_7 < 8; ++r_7) {
    alignas(16) f16 C_part[16];
    #pragma unroll
    for (int chunk_4 = 0; chunk_4 < 8; ++chunk_4) {
      #pragma unroll
      for (int lane = 0; lane < 2; ++lane) {
        C_part[chunk_4 * 2 + lane] = f16(c[lane + chunk_4 * 2 + r_7 * 16]);
      }
    }
    #pragma unroll
    for (int chunk_4 = 0; chunk_4 < 8; ++chunk_4) {
      tw::store_vector<2>(&C[row * 524288 + ((thread >> 2) & 7) * 4096 + ((thread >> 5) & 1) * 65536 + (chunk_4 & 1) * 32768 + (r_7 >> 1) * 131072 + column * 256 + (thread & 3) * 2 + (thread >> 6) * 64 + (r_7 & 1) * 32 + (chunk_4 >> 1) * 8], &C_part[chunk_4 * 2]);
    }
  }
}
