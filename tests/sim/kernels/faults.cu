// Each kernel is right when `planted` is 0, and commits one fault for each other value.
// form: 8 f16 f16 1 0 0
#include "ptx.cuh"

// out = x reversed, twice, through one buffer.
TW_KERNEL(64, 1) reverse(const int* x, int* out, int planted) {
  int* const tile = tw::shared<int>(0);
  int* const spare = tw::shared<int>(256);
  int* const later = tw::shared<int>(0);
  const int thread = tw::thread_index();
  tw::store(spare + thread, 0);
  for (int round = 0; round < 2; ++round) {
    if (planted != 1 || thread != 7) tw::store(tile + thread, tw::load(x + thread) + round);
    if (planted != 2 || round == 0) tw::sync_block();
    tw::store(out + thread, tw::load(tile + 63 - thread + (planted == 3)) - round);
    if (planted != 4) tw::sync_block();
  }
  if (planted == 5) tw::load(later + thread);
  if (planted == 6) tw::store(later + thread / 2, thread);
  if (planted == 7) tw::store(tw::shared<int>(512), 1);
  alignas(16) int vector[4];
  if (planted == 8) tw::load_vector<4>(vector, tile + 2);
}

// Lanes swap values through shared memory. A shuffle makes them meet, but orders no memory.
TW_KERNEL(32, 1) swap(const int* x, int* out, int planted) {
  int* const tile = tw::shared<int>(0);
  const int lane = tw::thread_index();
  tw::store(tile + lane, tw::load(x + lane));
  if (planted) tw::shuffle_xor_bits(0, 1);
  else tw::sync_warp();
  tw::store(out + lane, tw::load(tile + (lane ^ 1)));
}

// Warp 1 fills a buffer three times for warp 0, whose first lane frees it.
TW_KERNEL(64, 1) hand_over(const int* x, int* out, int planted) {
  int* const tile = tw::shared<int>(0);
  u64* const barriers = tw::shared<u64>(256);
  const int thread = tw::thread_index(), lane = thread % 32;
  if (thread == 0 && planted != 2) tw::barrier_init(barriers, 32), tw::barrier_init(barriers + 1, 1);
  tw::sync_block();
  int sum = 0;
  for (int step = 0; step < 3; ++step) {
    if (thread >= 32) {
      tw::barrier_wait(barriers + 1, planted == 3 ? step & 1 : ~step & 1);
      tw::store(tile + lane, tw::load(x + lane) + step);
      tw::barrier_arrive(barriers);
    } else {
      tw::barrier_wait(barriers, step & 1);
      sum += tw::load(tile + 31 - lane);
      if (planted == 1) tw::all_lanes(true);
      else tw::sync_warp();
      if (lane == 0) tw::barrier_arrive(barriers + 1);
    }
  }
  if (thread < 32) tw::store(out + lane, sum);
}

// Every thread stores one value, and each byte of a word has its own writer. Then all add to the value.
TW_KERNEL(64, 1) benign(const int* x, int* out, int planted) {
  int* const tile = tw::shared<int>(0);
  const int thread = tw::thread_index();
  tw::store(tile, 5);
  const int first = tw::load(tile);
  tw::store((u8*)(tile + 1) + thread, u8(thread));
  tw::sync_block();
  tw::atomic_add(tile, 1);
  if (planted != 1) tw::sync_block();
  tw::store(out + thread, first + tw::load(tile) + tw::load((u8*)(tile + 1) + 63 - thread));
}

TW_KERNEL(64, 1) prefetch(const int* x, int* out, int planted) {
  int* const tile = tw::shared<int>(0);
  const int thread = tw::thread_index();
  tw::copy_async<4>(tile + thread, x + thread, true);
  if (planted != 1) tw::copy_async_commit();
  tw::copy_async<4>(tile + 64 + thread, x + 64 + thread, planted == 2);
  if (planted != 1) tw::copy_async_commit();
  if (planted == 3) tw::copy_async_wait<2>();
  else tw::copy_async_wait<1>();
  if (planted != 4) tw::sync_block();
  else tw::all_lanes(true);
  tw::store(out + thread, tw::load(tile + (thread ^ 1)));
}

TW_KERNEL(32, 1) gather(const int* x, int* out, int index, int width) {
  alignas(16) int values[4];
  if (width == 4) tw::load_vector<4>(values, x + index);
  else values[0] = tw::load(x + index);
  tw::store(out + tw::thread_index(), values[0]);
}

TW_KERNEL(64, 1) diverge(const int* x, int* out, int planted) {
  const int thread = tw::thread_index();
  if (planted == 1 && thread >= 32) return;
  if (planted == 2 && thread == 40) return;
  if (planted == 3 && thread % 2) tw::sync_block();
  else tw::sync_block();
  if (planted == 4 && thread % 2) tw::sync_warp();
  tw::store(out + thread, int(tw::shuffle_xor_bits(thread, 1)));
  tw::sync_named(planted == 5 ? thread / 32 + 1 : 1, planted == 6 && thread < 32 ? 96 : 64);
  if (planted == 7) tw::arrive_named(2, 128), tw::arrive_named(2, 128);
  while (planted == 8 && tw::load(x) >= 0) {}
}

// One warp spins until the other has set a flag.
TW_KERNEL(64, 1) spin(int* flag) {
  if (tw::thread_index() == 0) while (tw::atomic_add(flag, 0) == 0) {}
  if (tw::thread_index() == 63) tw::atomic_add(flag, 1);
}

TW_KERNEL(32, 1) arithmetic(const int* x, int* out, int planted) {
  const int lane = tw::thread_index(), zero = tw::load(x), least = -2147483647 - 1 + zero;
  int values[4] = {};
  values[lane % 4 + (planted == 1)] = lane / zero + i64(lane) % i64(zero) + u32(lane) / u32(values[0]) + least / (zero - 1);
  if (planted == 2) out[lane] = 0;
  while (planted == 3) values[0] += lane;
  tw::store(out + lane, lane);
}

// out = ones(64, 16) @ ones(16, 8) + 1, with A in registers.
TW_KERNEL(128, 1) registers(const int* x, int* out, int planted) {
  f16* const tile = tw::shared<f16>(0);
  const int thread = tw::thread_index();
  const u64 b = 8ULL << 32 | 8 << 16 | tw::shared_address(tile) >> 4;
  tw::store(tile + thread, f16(1.0f));
  if (planted != 1 && planted != 10) tw::fence_async_proxy();
  tw::sync_block();
  if (planted == 10) tw::fence_async_proxy();  // The reader's side of the barrier is as good.
  alignas(16) f16 a[8];
  float sums[4];
  for (int i = 0; i < 8; ++i) a[i] = f16(1.0f), sums[i / 2] = 1;
  tw::wgmma_fence();
  if (planted == 2) sums[1] = 0;
  if (planted == 3) a[1] = f16(2.0f);
  if (planted != 4 || thread < 96) tw::wgmma_from_registers<8, f16, f16, false>(sums, a, b + 64 * (planted == 11), true);
  tw::wgmma_commit();
  if (planted == 5) sums[2] *= 2;
  if (planted == 6) a[7] = f16(0.0f);
  if (planted == 7) tw::store((float*)out + thread, 2 * sums[0]);
  if (planted == 8) tw::store(tile + thread, f16(3.0f));
  if (planted == 9) return;
  if (planted == 12) tw::store((float*)out + thread, tw::max(sums[0], 0.0f));
  tw::wgmma_wait<0>();
  tw::store(out + thread, int(sums[3]));
}

// Registers stay in use by a wgmma after their scope has ended, so the next scope must get others.
TW_KERNEL(128, 1) scopes(const int* x, int* out, int planted) {
  f16* const tile = tw::shared<f16>(0);
  const int thread = tw::thread_index();
  tw::store(tile + thread, f16(1.0f)), tw::fence_async_proxy(), tw::sync_block();
  float sums[4];
  {
    alignas(16) f16 a[64];
    for (int i = 0; i < 64; ++i) a[i] = f16(1.0f);
    tw::wgmma_fence();
    tw::wgmma_from_registers<8, f16, f16, false>(sums, a, 8ULL << 32 | 8 << 16 | tw::shared_address(tile) >> 4, false);
    tw::wgmma_commit();
  }
  {
    alignas(16) int others[32];
    for (int i = 0; i < 32; ++i) others[i] = i;
    tw::wgmma_wait<0>();
    tw::store(out + thread, int(sums[0]) + others[1]);
  }
}
