// "mbarrier". Its eight bytes of shared memory hold a mark and an index, so that overwriting them is noticed.
#include "machine.h"

namespace tw::sim {

struct Marked {
  u32 mark, index;
};
constexpr u32 MARK = 0xba221e25;
constexpr int MOST = (1 << 20) - 1;  // Arrivals or bytes in one phase (PTX ISA, "Contents of the mbarrier object").

static Place barrier_place(const void* pointer) {
  const Place place = shared_place(pointer, 8, "an mbarrier");
  check_bounds(place, 8, "an mbarrier");
  return place;
}

void barrier_init(void* pointer, int arrivals, int line) {
  enter(line);
  const Place place = barrier_place(pointer);
  if (arrivals < 1 || arrivals > MOST)
    TW_FAULT("illegal instruction: the mbarrier at %s cannot count %d arrivals", name_of(place), arrivals);
  if (cluster->agent_count > 0xffff) TW_FAULT("a cluster initialises more mbarriers than the simulator can follow");
  const Marked marked{MARK, self->block->mbarriers.size};
  memcpy(write_shared(*self, place, 8, Kind::BARRIER_INIT), &marked, 8);
  Mbarrier& barrier = *self->block->mbarriers.push(new Mbarrier);
  barrier.place = place, barrier.agent = cluster->agent_count++;
  barrier.expected = barrier.pending = arrivals;
  barrier.init = {cluster->now, self->agent}, barrier.init_line = self->line;
}

void barrier_init_fence(int line) {
  enter(line);
  for (Mbarrier* barrier : self->block->mbarriers) barrier->fenced |= knows(*self, barrier->init);
}

Mbarrier& mbarrier_at(Place place) {
  check_bounds(place, 8, "an mbarrier");
  Marked marked;
  memcpy(&marked, place.block->memory + place.offset, 8);
  if (marked.mark != MARK || marked.index >= place.block->mbarriers.size)
    fault_at(self->line, "a barrier must come between barrier_init and another thread's use",
             "uninitialised: %s uses the mbarrier at %s, which is not initialised or was overwritten", name_of(*self),
             name_of(place));
  Mbarrier& barrier = *place.block->mbarriers[marked.index];
  if (!knows(*self, barrier.init))
    fault_at(self->line, text("%s initialises it at @%d@", name_of_agent(barrier.init.agent), barrier.init_line),
             "race: %s uses the mbarrier at %s with no barrier since its initialisation", name_of(*self),
             name_of(place));
  return barrier;
}

static void settle(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.arrivals.sum.seen.raise({cluster->now++, barrier.agent});
  barrier.completed = barrier.arrivals.sum;
  barrier.joined = barrier.completed, barrier.joined_from = {};
  barrier.pending = barrier.expected, ++barrier.phases;
  for (Thread* waiter : barrier.waiters) wake(*waiter);
  barrier.waiters.size = 0;
}

void complete_bytes(Mbarrier& barrier, int bytes) {
  barrier.bytes -= bytes;
  settle(barrier);
}

static void expect(Mbarrier& barrier, int bytes) {
  if (bytes < 0 || bytes > MOST - barrier.bytes)
    TW_FAULT("illegal instruction: the mbarrier at %s cannot expect %d more bytes", name_of(barrier.place), bytes);
  barrier.bytes += bytes;
}

static void arrive(Mbarrier& barrier, int bytes) {
  if (!barrier.pending)
    fault_at(self->line, text("it has all %d arrivals, and waits for %d bytes", barrier.expected, barrier.bytes),
             "illegal instruction: one arrival too many at the mbarrier at %s", name_of(barrier.place));
  expect(barrier, bytes);
  release(*self, barrier.arrivals);
  --barrier.pending;
  settle(barrier);
}

void barrier_arrive(void* pointer, int bytes, int line) {
  enter(line);
  arrive(mbarrier_at(barrier_place(pointer)), bytes);
}

void barrier_add_bytes(void* pointer, int bytes, int line) {
  enter(line);
  expect(mbarrier_at(barrier_place(pointer)), bytes);
}

void barrier_arrive_in_block(void* pointer, int rank, int line) {
  enter(line);
  Place place = barrier_place(pointer);
  place.block = &visit(rank, "arrives at an mbarrier");
  arrive(mbarrier_at(place), 0);
}

// A waiter looks at the parity again when it is next scheduled, so one that two phases have overtaken waits on.
void barrier_wait(void* pointer, int parity, int line) {
  enter(line);
  Mbarrier& barrier = mbarrier_at(barrier_place(pointer));
  if (parity & ~1) TW_FAULT("illegal instruction: a parity is 0 or 1, not %d", parity);
  self->awaited = &barrier, self->awaited_parity = parity;
  while (int(barrier.phases & 1) == parity) barrier.waiters.push(self), sleep(Waits::MBARRIER);
  if (!self->view.is(barrier.joined_from)) {
    barrier.joined = barrier.joined_from = self->view;
    barrier.joined.join(barrier.completed);
  }
  self->view = barrier.joined;
}

}  // namespace tw::sim
