// Addresses, and the ordinary accesses and cp.async that use them.
//
// A kernel's pointers are not the host's. The top 16 bits name a tensor or an allocation, and the rest is a signed
// offset. So an index that strays into a neighbouring buffer is still caught, and is blamed on the right one.
#include "machine.h"

namespace tw::sim {

constexpr u64 SHARED_TAG = 0x8000, ZERO_OFFSET = 1ull << 47;
constexpr u32 MOST_REPEATED_READS = 1 << 24;

static u64 tagged(u64 tag, i64 offset) { return (tag << 48) + ZERO_OFFSET + offset; }
static u64 tag_of(const void* pointer) { return u64(pointer) >> 48; }
static i64 offset_of(const void* pointer) { return i64(u64(pointer) - tagged(tag_of(pointer), 0)); }
static bool is_shared(const void* pointer) {
  const u64 region = tag_of(pointer) - SHARED_TAG;
  return region < u64(launch->allocation_count) || region == ANYWHERE;
}

// ---- Global memory ----

void assign_addresses() {
  for (int i = 0; i < launch->tensor_count; ++i)  // The low bits keep the tensor's alignment.
    launch->tensors[i].address = tagged(i + 1, u64(launch->tensors[i].data) % 256);
}

void await_previous_kernel() { self->block->awaited_previous_kernel = true; }

static bool is_element(const Tensor& tensor, i64 offset) {
  for (int axis = 0; axis < tensor.rank; offset %= tensor.strides[axis++])
    if (offset / tensor.strides[axis] >= tensor.sizes[axis]) return false;
  return offset < tensor.element_bytes;
}

u8* tensor_bytes(const Tensor& tensor, i64 offset, int bytes, const char* verb) {
  const i64 size = tensor.element_bytes;
  if (offset < 0 || offset + bytes > tensor.bytes)
    TW_FAULT("out of bounds: %s %s element %lld of `%s`, which spans %lld", name_of(*self), verb,
             floor_div(offset < 0 ? offset : max(offset, tensor.bytes), size), tensor.name, tensor.bytes / size);
  for (i64 at = offset; tensor.rank && at < offset + bytes; at += size)
    if (!is_element(tensor, at))
      TW_FAULT("out of bounds: %s %s offset %lld of `%s`, which lies between the elements of that view", name_of(*self),
               verb, at / size, tensor.name);
  if (launch->dependent && !tensor.is_constant && !self->block->awaited_previous_kernel)
    TW_FAULT("missing wait: %s %s `%s` before await_previous_kernel", name_of(*self), verb, tensor.name);
  return tensor.data + offset;
}

u8* global_bytes(const Tensor& tensor, i64 offset, int bytes, const char* verb) {
  u8* const result = tensor_bytes(tensor, offset, bytes, verb);
  if (const LateWrite* write = late_write_at(tensor, offset))
    fault_at(self->line, text("that store is issued at @%d@, and only the kernel's end completes it", write->line),
             "missing wait: %s %s element %lld of `%s` while a TMA store may be in flight there", name_of(*self), verb,
             offset / tensor.element_bytes, tensor.name);
  return result;
}

// An address that the program was given as a number is the host's own, and only its tensor's declared shape bounds it.
static u8* raw_pointer(const void* pointer, int bytes, const char* verb) {
  if (u64(pointer) & (bytes - 1))
    TW_FAULT("misaligned: %s %s %d bytes at %p, an address that is no multiple of %d", name_of(*self), verb, bytes,
             pointer, bytes);
  if (launch->dependent && !self->block->awaited_previous_kernel)
    TW_FAULT("missing wait: %s %s address %p before await_previous_kernel", name_of(*self), verb, pointer);
  return (u8*)pointer;
}

static u8* global_pointer(const void* pointer, int bytes, const char* verb) {
  if (tag_of(pointer) == 0) return raw_pointer(pointer, bytes, verb);
  if (tag_of(pointer) - 1 >= u64(launch->tensor_count))
    TW_FAULT("out of bounds: %s %s an address that belongs to no tensor", name_of(*self), verb);
  const Tensor& tensor = launch->tensors[tag_of(pointer) - 1];
  const i64 offset = u64(pointer) - tensor.address;
  if (u64(pointer) & (bytes - 1))
    TW_FAULT("misaligned: %s %s %d bytes at byte %lld of `%s`, an address that is no multiple of %d", name_of(*self),
             verb, bytes, offset, tensor.name, bytes);
  return global_bytes(tensor, offset, bytes, verb);
}

// ---- Shared memory ----

static bool contains(const Allocation& allocation, i64 offset, int bytes) {
  return offset >= allocation.offset && offset + bytes <= allocation.offset + allocation.bytes;
}

static u16 region_containing(i64 offset, int bytes) {
  for (int i = 0; i < launch->allocation_count; ++i)
    if (contains(launch->allocations[i], offset, bytes)) return i;
  return ANYWHERE;
}

void* shared(int offset, int line) {
  u16 region = ANYWHERE;
  for (int i = 0; i < launch->allocation_count; ++i)
    if (launch->allocations[i].line == line && contains(launch->allocations[i], offset, 0))
      if (region == ANYWHERE || launch->allocations[i].offset == offset) region = i;
  return (void*)tagged(SHARED_TAG + region, SHARED_BASE + offset);
}

// A descriptor does not say which of the buffers that share a place it means. The last to be written is the best guess.
const char* name_of(Place place) {
  u16 region = place.region;
  if (region == ANYWHERE && u64(place.offset) < u64(launch->shared_bytes)) {
    for (const Access& write : place.block->shadow[place.offset / GRANULE].writes) region = write.region;
    if (region == ANYWHERE) region = region_containing(place.offset, 1);
  }
  const char* block = cluster->size == 1 ? "" : text(" in block %d", place.block->index);
  if (region == ANYWHERE) return text("byte %lld of shared memory%s", place.offset, block);
  const Allocation& allocation = launch->allocations[region];
  return text("byte %lld of `%s`%s", place.offset - allocation.offset, allocation.name, block);
}

Place shared_place(const void* pointer, int alignment, const char* what) {
  if (!is_shared(pointer)) TW_FAULT("out of bounds: %s by %s needs an address in shared memory", what, name_of(*self));
  const Place place{self->block, offset_of(pointer) - SHARED_BASE, u16(tag_of(pointer) - SHARED_TAG)};
  if (place.offset & (alignment - 1))
    TW_FAULT("misaligned: %s by %s at %s needs an address that is a multiple of %d", what, name_of(*self),
             name_of(place), alignment);
  return place;
}

void check_bounds(Place place, int bytes, const char* what) {
  if (place.region != ANYWHERE && !contains(launch->allocations[place.region], place.offset, bytes))
    TW_FAULT("out of bounds: %s by %s reaches %s, which has %lld bytes", what, name_of(*self),
             name_of(place + (place.offset < launch->allocations[place.region].offset ? 0 : bytes - 1)),
             launch->allocations[place.region].bytes);
  if (place.offset < 0 || place.offset + bytes > launch->shared_bytes)
    TW_FAULT("out of bounds: %s by %s reaches %s, but the block has %lld bytes", what, name_of(*self), name_of(place),
             launch->shared_bytes);
  if (place.region == ANYWHERE && launch->allocation_count && region_containing(place.offset, bytes) == ANYWHERE)
    TW_FAULT("out of bounds: %s by %s reaches %s, where there is no buffer", what, name_of(*self), name_of(place));
}

// ---- Loads, stores and atomics ----

// Blocks run one cluster at a time, so a loop that polls for another cluster's work, or for nobody's, would never end.
static void watch_for_spinning(const void* pointer) {
  if (pointer != self->last_read) self->last_read = pointer, cluster->repeated_reads = 0;
  else if (++cluster->repeated_reads > MOST_REPEATED_READS)
    fault_at(self->line, "the blocks of a grid are independent: one may not wait for another",
             "deadlock: %s keeps reading a location that no running thread changes", name_of(*self));
}

const void* load(const void* from, int bytes, int line) {
  enter(line);
  watch_for_spinning(from);
  if (is_shared(from)) return read_shared(*self, shared_place(from, bytes, "a load"), bytes, Kind::LOAD);
  return self->fiber.holds(from) ? from : global_pointer(from, bytes, "reads");
}

void store(void* to, const void* value, int bytes, int line) {
  enter(line);
  cluster->repeated_reads = 0;
  check_not_in_flight(value, bytes);
  if (is_shared(to)) store_shared(*self, shared_place(to, bytes, "a store"), value, bytes);
  else memcpy(self->fiber.holds(to) ? to : global_pointer(to, bytes, "writes"), value, bytes);
}

// An atomic counts as polling if the thread finds the value that it found the last time.
void* atomic(void* to, int bytes, int line) {
  enter(line);
  u8* const place = is_shared(to) ? write_shared(*self, shared_place(to, bytes, "an atomic"), bytes, Kind::ATOMIC)
                    : self->fiber.holds(to) ? (u8*)to : global_pointer(to, bytes, "updates");
  u64 value = 0;
  memcpy(&value, place, bytes < 8 ? bytes : 8);  // A vector may have more.
  watch_for_spinning((const u8*)to + value * 0x9e3779b97f4a7c15);
  return place;
}

// ---- Other blocks of the cluster ----

static Block& block_of_rank(int rank) {
  if (rank < 0 || rank >= cluster->size)
    TW_FAULT("out of bounds: %s names block %d of a cluster of %d", name_of(*self), rank, cluster->size);
  return cluster->blocks[rank];
}

constexpr const char* STAY = "a block must outlive what its neighbours send to it; end with a cluster barrier";

Block& running_block(int rank, const char* what) {
  Block& block = block_of_rank(rank);
  if (&block == self->block) return block;
  if (!block.alive)
    fault_at(self->line, STAY, "missing wait: %s %s in block %d, which has exited", name_of(*self), what, block.index);
  bool has_started = false;
  for (int i = 0; i < launch->threads && !has_started; ++i) has_started = knows(*self, {1, block.threads[i].agent});
  if (!has_started)
    fault_at(self->line, "a cluster barrier must come first",
             "missing wait: %s %s in block %d, which may not have started", name_of(*self), what, block.index);
  return block;
}

Block& visit(int rank, const char* what) {
  Block& block = running_block(rank, what);
  if (&block == self->block) return block;
  block.visits.resize(cluster->thread_count);
  block.visits[self->agent] = {{cluster->now, self->agent}, self->line};
  return block;
}

void check_visits(const Block& block) {
  for (const Visit& visit : block.visits)
    if (visit.stamp.time && !block.exits.sum.seen.covers(visit.stamp))
      fault_at(visit.line, STAY, "missing wait: block %d exits while %s may still signal it or write to it",
               block.index, name_of_agent(visit.stamp.agent));
}

u32 address_in_block(const void* pointer, int rank, int line) {
  enter(line);
  return block_of_rank(rank).rank << 24 | (SHARED_BASE + shared_place(pointer, 1, "mapa").offset);
}

void store_in_block(void* to, int rank, const void* value, int bytes, int line) {
  enter(line);
  check_not_in_flight(value, bytes);
  Place place = shared_place(to, bytes, "a store");
  place.block = &visit(rank, "stores");
  store_shared(*self, place, value, bytes);
}

// ---- cp.async. A copy lands only when a wait demands it. ----

void copy_async(void* to, const void* from, int bytes, bool exists, int line) {
  enter(line);
  const u32 operation = self->copy_groups.current();
  const u8* const source = exists ? global_pointer(from, bytes, "reads") : (const u8*)"";
  u8* const target = write_shared(*self, shared_place(to, bytes, "a cp.async"), bytes, Kind::COPY_ASYNC, operation);
  self->copies.push({target, source, u8(exists ? bytes : 0), u8(bytes), operation});
}

void copy_async_commit(int line) { enter(line), self->copy_groups.commit(); }

void copy_async_wait(int pending, int line) {
  enter(line);
  const u32 last = self->copy_groups.retire(pending, self->agent);
  unsigned landed = 0;
  while (landed < self->copies.size && self->copies[landed].operation <= last) self->copies[landed++].land();
  self->copies.drop_front(landed);
}

}  // namespace tw::sim
