// The race detector. Two accesses of a byte conflict unless both only read it, both are atomic, or one happens before
// the other. An asynchronous access lasts from its issue until its operation completes. The verdict rests on the
// kernel's synchronisation, and not on the order in which the threads happened to run.
#include "machine.h"

namespace tw::sim {

// ---- Operations ----

u32 begin_operation() {
  cluster->completions.push({});
  return cluster->completions.size - 1;
}

u32 Groups::current() { return open ? open : open = begin_operation(); }

u32 Groups::retire(unsigned pending, u16 agent) {
  const unsigned count = committed.size - min(committed.size, pending);
  u32 last = 0;
  for (unsigned i = 0; i < count; ++i)
    if (committed[i]) cluster->completions[last = committed[i]] = {cluster->now, agent};
  committed.drop_front(count);
  return last;
}

bool Groups::is_busy() const {
  u32 any = open;
  for (u32 operation : committed) any |= operation;
  return any;
}

// ---- Order ----

// When an access ended. The time is 0 if it is still in flight.
static Stamp end_of(const Access& access) {
  return is_asynchronous(access.kind) ? cluster->completions[access.time] : Stamp{access.time, access.agent};
}

static bool precedes(const Access& access, const Thread& thread) {
  const Stamp end = end_of(access);
  return end.time && knows(thread, end);
}

static bool is_fenced(const Access& access, const Thread& thread) {
  const Stamp end = end_of(access);
  return uses_async_proxy(access.kind) || thread.view.fenced.covers(end) ||
         ((end.agent == thread.agent || end.agent == thread.warp->agent) && end.time <= thread.fenced_at);
}

// Buffers whose lifetimes are disjoint share storage, but what one of them left there is of no use to another.
static bool same_buffer(const Access& a, const Access& b) {
  return a.region == b.region || a.region == ANYWHERE || b.region == ANYWHERE;
}

// ---- Reports ----

static const char* noun(Kind kind) {
  static const char* const NOUNS[] = {"a load",     "a store",    "an atomic",   "an ldmatrix", "an mbarrier.init",
                                      "a cp.async", "a TMA load", "a TMA store", "a wgmma"};
  return NOUNS[int(kind)];
}

static const char* describe(const Access& access) {
  return text("%s by %s", noun(access.kind), name_of_agent(access.agent));
}

static Place first_byte(Place place, u16 bytes) { return place + (__builtin_ctz(bytes) - place.offset % GRANULE); }

[[noreturn]] static void report_conflict(Place place, const Access& access, const Access& earlier) {
  if (cluster->suspicion.line == earlier.line) cluster->suspicion.exists = false;
  place = first_byte(place, access.bytes & earlier.bytes);
  const char* other = text("%s at @%d@", describe(earlier), earlier.line);
  if (!same_buffer(access, earlier))
    other = text("%s (on `%s`, which shares the storage)", other, launch->allocations[earlier.region].name);
  if (!end_of(earlier).time || earlier.kind == Kind::TMA_LOAD)
    fault_at(access.line, text("%s has not been waited for", other),
             "missing wait: %s touches %s while %s may be in flight there", describe(access), name_of(place),
             noun(earlier.kind));
  fault_at(access.line, text("no barrier orders it after %s", other), "race: %s touches %s at the same time as %s",
           describe(access), name_of(place), noun(earlier.kind));
}

static void report_unwritten(const Thread& thread, Place place, const Access& access, u16 missing) {
  if (cluster->suspicion.exists) return;
  const char* note = "";
  for (const Access& write : place.block->shadow[place.offset / GRANULE].writes) {
    if (!(write.bytes & missing) || write.kind == Kind::ATOMIC) continue;
    if (!precedes(write, thread)) report_conflict(place, access, write);
    if (same_buffer(access, write))
      fault_at(access.line, text("fence_async_proxy must follow %s at @%d@", describe(write), write.line),
               "missing proxy fence: %s reads %s", describe(access), name_of(first_byte(place, write.bytes & missing)));
    note = text("it holds what `%s`, which shares the storage, left there", launch->allocations[write.region].name);
  }
  const char* where = name_of(first_byte(place, missing));
  suspect(access.line, note, text("uninitialised: %s reads %s, which nothing has written", describe(access), where));
}

// ---- Checks ----

static Access make_access(const Thread& thread, Place place, int bytes, Kind kind, u32 operation) {
  check_bounds(place, bytes, noun(kind));
  const u16 agent = kind == Kind::LDMATRIX || kind == Kind::WGMMA ? thread.warp->agent : thread.agent;
  const u16 mask = ((1u << bytes) - 1) << place.offset % GRANULE;
  return {is_asynchronous(kind) ? operation : cluster->now, thread.line, agent, mask, place.region, kind};
}

// Several writes of one byte stand side by side only if they stored the same value, so any one of them will do.
static void check_written(const Thread& thread, Place place, const Granule& granule, const Access& access) {
  u16 missing = access.bytes;
  for (const Access& write : granule.writes) {
    if (!(write.bytes & access.bytes)) continue;
    const bool ordered = precedes(write, thread), usable = !uses_async_proxy(access.kind) || is_fenced(write, thread);
    if (write.kind != Kind::ATOMIC) missing &= ordered && usable && same_buffer(access, write) ? ~write.bytes : ~0;
    else if (!ordered && access.kind != Kind::ATOMIC) report_conflict(place, access, write);
  }
  if (missing) report_unwritten(thread, place, access, missing);
}

// Forgets the reads that a later one stands in for: a write that follows the later one follows them too.
static void prune(List<Access>& reads, const Thread& thread, const Access& latest) {
  static u16 bytes_of_agent[1 << 16];
  unsigned kept = reads.size;
  for (unsigned i = reads.size; i--;) {
    const Access read = reads[i];
    const u16 covered = (precedes(read, thread) ? latest.bytes : 0) |
                        (is_asynchronous(read.kind) ? 0 : bytes_of_agent[read.agent]);
    if (!(read.bytes & ~covered)) continue;
    reads[--kept] = read;
    if (!is_asynchronous(read.kind)) bytes_of_agent[read.agent] |= read.bytes;
  }
  reads.drop_front(kept);
  for (const Access& read : reads) bytes_of_agent[read.agent] = 0;
  reads.reserve(2 * reads.size);
}

static bool merge_into_last(List<Access>& list, const Access& access) {
  if (!list.size) return false;
  Access& last = list[list.size - 1];
  if (last.time != access.time || last.agent != access.agent || last.line != access.line || last.kind != access.kind ||
      last.region != access.region)
    return false;
  last.bytes |= access.bytes;
  return true;
}

static void record_read(Granule& granule, const Thread& thread, const Access& access) {
  if (merge_into_last(granule.reads, access)) return;
  if (granule.reads.size >= 8 && granule.reads.size == granule.reads.capacity) prune(granule.reads, thread, access);
  granule.reads.push(access);
}

// Checks a write against `earlier` accesses, and drops those that it stands in for.
static void supersede(List<Access>& earlier, const Thread& thread, Place place, const Access& access) {
  const bool is_atomic = access.kind == Kind::ATOMIC;
  unsigned kept = 0;
  for (Access old : earlier) {
    if (old.bytes & access.bytes) {
      const bool commutes = is_atomic && old.kind == Kind::ATOMIC;
      if (!commutes && !precedes(old, thread)) report_conflict(place, access, old);
      if (!is_atomic || (commutes && old.agent == access.agent)) old.bytes &= ~access.bytes;
    }
    if (old.bytes) earlier[kept++] = old;
  }
  earlier.size = kept;
}

// A barrier alone does not do: on an H100, an arrival and the TMA load that it admits overtake earlier loads.
static void check_reads_fenced(const Thread& thread, Place place, const Granule& granule, const Access& access) {
  for (const Access& read : granule.reads)
    if (read.bytes & access.bytes && precedes(read, thread) && !is_fenced(read, thread))
      fault_at(access.line, text("fence_async_proxy must follow %s at @%d@", describe(read), read.line),
               "missing proxy fence: %s overwrites %s", describe(access),
               name_of(first_byte(place, read.bytes & access.bytes)));
}

const u8* read_shared(Thread& thread, Place place, int bytes, Kind kind, u32 operation) {
  const Access access = make_access(thread, place, bytes, kind, operation);
  Granule& granule = place.block->shadow[place.offset / GRANULE];
  check_written(thread, place, granule, access);
  record_read(granule, thread, access);
  return place.block->memory + place.offset;
}

u8* write_shared(Thread& thread, Place place, int bytes, Kind kind, u32 operation) {
  const Access access = make_access(thread, place, bytes, kind, operation);
  Granule& granule = place.block->shadow[place.offset / GRANULE];
  if (kind == Kind::ATOMIC) check_written(thread, place, granule, access);
  if (kind == Kind::TMA_LOAD) check_reads_fenced(thread, place, granule, access);
  supersede(granule.reads, thread, place, access);
  supersede(granule.writes, thread, place, access);
  if (!merge_into_last(granule.writes, access)) granule.writes.push(access);
  return place.block->memory + place.offset;
}

// A store of the value that is already there harms nobody, so threads may all store one value to one place.
// Like a read, it conflicts only with a later write of another value.
static bool restates(Thread& thread, Place place, const void* value, int bytes) {
  const Access access = make_access(thread, place, bytes, Kind::STORE, 0);
  if (memcmp(place.block->memory + place.offset, value, bytes)) return false;
  Granule& granule = place.block->shadow[place.offset / GRANULE];
  u16 unwritten = access.bytes, unknown = access.bytes;
  for (const Access& write : granule.writes) {
    if (!(write.bytes & access.bytes)) continue;
    if (write.kind != Kind::STORE || write.region != access.region) return false;
    unwritten &= ~write.bytes;
    if (precedes(write, thread)) unknown &= ~write.bytes;
  }
  if (unwritten) return false;
  if (unknown) granule.writes.push(access);
  else record_read(granule, thread, access);
  return true;
}

void store_shared(Thread& thread, Place place, const void* value, int bytes) {
  if (!restates(thread, place, value, bytes)) memcpy(write_shared(thread, place, bytes, Kind::STORE), value, bytes);
}

}  // namespace tw::sim
