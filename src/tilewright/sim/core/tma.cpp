// "cp.async.bulk.tensor". A load lands only when no thread can run without it.
#include "machine.h"

namespace tw::sim {

static const Map& checked_map(const Transfer& transfer) {
  const Map& map = *(const Map*)transfer.map;
  const char* name = launch->tensors[map.tensor].name;
  if (transfer.rank != map.rank || transfer.im2col != bool(map.im2col))
    TW_FAULT("illegal instruction: a %d-dimensional %s access of `%s`, whose map is %lld-dimensional and %s",
             transfer.rank, transfer.im2col ? "im2col" : "tiled", name, map.rank, map.im2col ? "im2col" : "tiled");
  if (transfer.at[0] * map.element_bytes % 16)
    TW_FAULT("misaligned: a TMA box starts at column %d of `%s`, which is no multiple of 16 bytes", transfer.at[0],
             name);
  for (int axis = 0; transfer.im2col && axis < map.rank - 2; ++axis) {
    const i64 at = transfer.at[axis + 1], last = map.sizes[axis + 1] - 1 + map.upper[axis];
    if (at < map.lower[axis] || at > last || u32(transfer.tap[axis]) >> 16 / (map.rank - 2))
      TW_FAULT("illegal instruction: an im2col load of `%s` starts at %c = %lld, tap %d; corners allow %lld to %lld",
               name, "xyz"[axis], at, transfer.tap[axis], map.lower[axis], last);
  }
  return map;
}

// Moves `at` to the next row of a box. In im2col mode that is the next pixel, on across rows and images.
static void advance(const Map& map, const Transfer& transfer, i64* at) {
  for (int axis = 1; axis < map.rank; ++axis) {
    if (!map.im2col) {
      if (++at[axis] < transfer.at[axis] + map.box[axis]) return;
      at[axis] = transfer.at[axis];
    } else if (axis < map.rank - 1) {
      if ((at[axis] += map.steps[axis - 1]) < map.sizes[axis] + map.upper[axis - 1]) return;
      at[axis] = map.lower[axis - 1];
    } else {
      ++at[axis];
    }
  }
}

// Sixteen bytes of a box: where they lie in shared memory and in the tensor, and how many of them the tensor has.
struct Chunk {
  Place place;
  i64 offset;
  int count;
};

static const List<Chunk>& chunks_of(const Map& map, const Transfer& transfer, const char* what) {
  static List<Chunk> chunks;
  chunks.size = 0;
  const Place start = shared_place(transfer.shared, 128, what);
  i64 at[5], rows = 1;
  for (int axis = 0; axis < map.rank; ++axis) at[axis] = transfer.at[axis], rows *= axis ? map.box[axis] : 1;
  check_bounds(start, rows * map.box[0] * map.element_bytes, what);
  for (; rows--; advance(map, transfer, at)) {
    i64 row = 0;
    bool inside = true;
    for (int axis = 1; axis < map.rank; ++axis) {
      const i64 index = at[axis] + (map.im2col && axis < map.rank - 1 ? transfer.tap[axis - 1] : 0);
      inside &= index >= 0 && index < map.sizes[axis];
      row += index * map.strides[axis];
    }
    for (i64 byte = at[0] * map.element_bytes; byte < (at[0] + map.box[0]) * map.element_bytes; byte += 16) {
      const i64 count = inside && byte >= 0 ? max<i64>(0, min<i64>(16, map.sizes[0] * map.element_bytes - byte)) : 0;
      const i64 offset = swizzled(start.offset + 16 * chunks.size, map.swizzle);
      chunks.push({{start.block, offset, start.region}, row + byte, int(count)});
    }
  }
  return chunks;
}

// ---- Loads ----

// CU_TENSOR_MAP_DATA_TYPE_TFLOAT32: finite values go to the nearest with 10 bits of mantissa, and ties to even.
static void round_to_tf32(u32* words, int count) {
  for (u32* word = words; word < words + count; ++word)
    if (isfinite(bitcast<float>(*word))) *word = (*word + 0xfff + (*word >> 13 & 1)) & ~0x1fffu;
}

static void begin_load(const Map& map, const List<Chunk>& chunks, Place barrier_place) {
  const Tensor& tensor = launch->tensors[map.tensor];
  Mbarrier& barrier = mbarrier_at(barrier_place);
  if (!barrier.fenced)
    fault_at(self->line, text("barrier_init_fence must follow its initialisation at @%d@", barrier.init_line),
             "missing proxy fence: a TMA load signals the mbarrier at %s", name_of(barrier_place));
  TmaLoad& load = *cluster->loads.push(new TmaLoad{&barrier, begin_operation(), self->line, bool(map.tf32)});
  load.copies.reserve(chunks.size);
  for (Chunk chunk : chunks) {
    chunk.place.block = barrier_place.block;
    const u8* const from = chunk.count ? global_bytes(tensor, chunk.offset, chunk.count, "reads") : (const u8*)"";
    load.copies.push({write_shared(*self, chunk.place, 16, Kind::TMA_LOAD, load.operation), from, u8(chunk.count), 16});
  }
}

void tma_load(const Transfer& transfer, int line) {
  enter(line);
  const Map& map = checked_map(transfer);
  const List<Chunk>& chunks = chunks_of(map, transfer, "a TMA load");
  Place barrier = shared_place(transfer.barrier, 8, "an mbarrier");
  if (!transfer.multicast) return begin_load(map, chunks, barrier);
  for (u32 ranks = u16(transfer.blocks); ranks; ranks &= ranks - 1) {
    barrier.block = &running_block(__builtin_ctz(ranks), "multicasts to a buffer");
    begin_load(map, chunks, barrier);
  }
}

bool complete_a_load() {
  List<TmaLoad*>& loads = cluster->loads;
  const u32 start = random_below(loads.size);
  for (unsigned step = 0; step < loads.size; ++step) {
    const unsigned i = (start + step) % loads.size;
    TmaLoad* const load = loads[i];
    if (!load->barrier->waiters.size) continue;
    for (const Copy& copy : load->copies) {
      copy.land();
      if (load->tf32) round_to_tf32((u32*)copy.to, 4);
    }
    cluster->completions[load->operation] = {cluster->now, load->barrier->agent};
    complete_bytes(*load->barrier, 16 * load->copies.size);
    loads.remove_unordered(i);
    delete load;
    return true;
  }
  return false;
}

void check_loads_landed(const Block& block) {
  for (const TmaLoad* load : cluster->loads)
    if (load->barrier->place.block == &block)
      fault_at(load->line, text("it signals the mbarrier at %s", name_of(load->barrier->place)),
               "missing wait: block %d exits while a TMA load into it is in flight", block.index);
}

// ---- Stores. No wrapper waits for their writes, so nothing in the cluster may count on those. ----

// For each tensor that TMA stores to, and each 16 bytes of it: 1 + the index of its late write, or 0.
static List<u32*> late_write_tables;

void forget_late_writes() {
  for (u32* table : late_write_tables) free(table);
  late_write_tables.size = 0, late_write_tables.resize(launch->tensor_count);
}

const LateWrite* late_write_at(const Tensor& tensor, i64 offset) {
  const u32* const table = late_write_tables[&tensor - launch->tensors];
  return table && table[offset / 16] ? &cluster->late_writes[table[offset / 16] - 1] : nullptr;
}

void land_late_writes() {
  for (const LateWrite& write : cluster->late_writes) memcpy(write.to, write.bytes, 16), *write.index = 0;
}

// The hardware clips rows exactly, but writes the whole of the 16 bytes in which a row ends.
static void store_chunk(const Map& map, const Chunk& chunk, u32 operation) {
  const Tensor& tensor = launch->tensors[map.tensor];
  const char* verb = chunk.count == 16 ? "writes" : "writes, since a TMA store clips columns only to 16 bytes,";
  u8* const to = tensor_bytes(tensor, chunk.offset, 16, verb);
  const u8* const from = read_shared(*self, chunk.place, chunk.count, Kind::TMA_STORE, operation);
  const LateWrite* const earlier = late_write_at(tensor, chunk.offset);
  if (earlier && !memcmp(earlier->bytes, from, 16)) return;  // Stores of one value may land in any order.
  global_bytes(tensor, chunk.offset, 16, verb);
  u32*& table = late_write_tables[map.tensor];
  if (!table) table = (u32*)calloc(tensor.bytes / 16 + 1, sizeof(u32));
  memcpy(cluster->late_writes.push({to, table + chunk.offset / 16, self->line}).bytes, from, 16);
  table[chunk.offset / 16] = cluster->late_writes.size;
}

// Additions commute, so these land at once.
static void add_chunk(const Map& map, const Chunk& chunk, u32 operation) {
  float* const to = (float*)global_bytes(launch->tensors[map.tensor], chunk.offset, 16, "updates");
  const float* const from = (const float*)read_shared(*self, chunk.place, 16, Kind::TMA_STORE, operation);
  for (int k = 0; k < 4; ++k) to[k] += from[k];
}

void tma_store(const Transfer& transfer, bool adds, int line) {
  enter(line);
  const Map& map = checked_map(transfer);
  for (int axis = 0; axis < map.rank; ++axis)
    if (transfer.at[axis] < 0)
      TW_FAULT("illegal instruction: a TMA store to `%s` starts at the negative coordinate %d",
               launch->tensors[map.tensor].name, transfer.at[axis]);
  self->store_line = self->line;
  const u32 operation = self->store_groups.current();
  for (const Chunk& chunk : chunks_of(map, transfer, "a TMA store"))
    if (chunk.count) (adds ? add_chunk : store_chunk)(map, chunk, operation);
}

void tma_store_commit(int line) { enter(line), self->store_groups.commit(); }
void tma_store_wait(int pending, int line) { enter(line), self->store_groups.retire(pending, self->agent); }

}  // namespace tw::sim
