// "bar" and "barrier.cluster". Like the hardware, a block's barriers count whole warps.
#include "machine.h"

namespace tw::sim {

void release(Thread& thread, Arrivals& arrivals) {
  arrivals.add(thread.view);
  View& sum = arrivals.sum;
  sum.seen.raise({cluster->now, thread.warp->agent});
  sum.seen.raise({cluster->now, thread.agent});
  sum.fenced.raise({thread.fenced_at, thread.warp->agent});  // An ldmatrix counts as the warp's.
  sum.fenced.raise({thread.fenced_at, thread.agent});
  ++cluster->now;
}

void fence_async_proxy(int line) {
  barrier_init_fence(line);
  self->view.fenced = self->view.seen;
  self->fenced_at = cluster->now++;
}

// ---- Block barriers ----

struct BarrierCall {
  int id, threads;
  bool wait, whole_block;
};

static void check_none_exited(const Block& block, const BlockBarrier& barrier) {
  if (!barrier.arrived || !barrier.whole_block || block.alive == launch->threads) return;
  const Thread* gone = block.threads;
  while (gone->waits != Waits::EXITED) ++gone;
  fault_at(barrier.line, "every thread of a block must reach a block-wide barrier",
           "divergence: warp %d waits at a barrier that %s exits without reaching", __builtin_ctz(barrier.arrived),
           name_of(*gone));
}

static void open(Block& block, BlockBarrier& barrier) {
  for (u32 warps = barrier.waiting; warps; warps &= warps - 1) {
    Warp& warp = block.warps[__builtin_ctz(warps)];
    TW_EACH_LANE(lane, warp) lane->view = barrier.arrivals.sum;
    wake(warp);
  }
  barrier.arrived = barrier.waiting = 0;
  barrier.arrivals = {};
}

static bool arrive(Warp& warp) {
  const BarrierCall call = operands_of<BarrierCall>(*self);
  if (call.id < 0 || call.id > 15 || call.threads <= 0 || call.threads % 32)
    TW_FAULT("illegal instruction: barrier %d for %d threads; barriers are 0 to 15, for multiples of 32", call.id,
             call.threads);
  BlockBarrier& barrier = warp.block->barriers[call.id];
  if (barrier.arrived && barrier.expected != call.threads)
    TW_FAULT("divergence: barrier %d is for %d threads here, but for %d at @%d@", call.id, call.threads,
             barrier.expected, barrier.line);
  if (barrier.arrived >> warp.index & 1)
    TW_FAULT("divergence: %s arrives at barrier %d twice before it opens", name_of_agent(warp.agent), call.id);
  TW_EACH_LANE(lane, warp) {
    if (operands_of<BarrierCall>(*lane).id != call.id)
      TW_FAULT("divergence: the lanes of %s name different barriers", name_of_agent(warp.agent));
    release(*lane, barrier.arrivals);
    lane->waits = Waits::BLOCK_BARRIER;
  }
  barrier.expected = call.threads, barrier.line = self->line, barrier.whole_block = call.whole_block;
  barrier.arrived |= 1u << warp.index, barrier.waiting |= u32(call.wait) << warp.index;
  warp.barrier_id = call.id;
  check_none_exited(*warp.block, barrier);
  const bool complete = 32 * popcount(barrier.arrived) == call.threads;
  if (complete) open(*warp.block, barrier);
  return complete || !call.wait;
}

static const Collective BARRIER{"a barrier", Collective::EVERY_LANE, arrive};

void sync_block(int line) {
  BarrierCall call{0, 32 * cluster->warps_per_block, true, true};
  meet(BARRIER, &call, line);
}

void sync_named(int id, int threads, bool wait, int line) {
  BarrierCall call{id, threads, wait, false};
  meet(BARRIER, &call, line);
}

// ---- The cluster barrier, which does not wait for threads that have exited ----

static bool is_pending(const Thread& thread) { return thread.cluster_phase == cluster->phase; }

static void open_cluster_barrier() {
  if (cluster->arrived != cluster->alive) return;
  cluster->completed = cluster->arrivals.sum, cluster->arrived = 0, ++cluster->phase;
  for (Thread* thread : cluster->at_barrier) wake(*thread);
  cluster->at_barrier.size = 0;
}

void cluster_arrive(bool releases, int line) {
  enter(line);
  if (self->cluster_phase)
    TW_FAULT("illegal instruction: %s arrives at the cluster barrier twice, with no wait between", name_of(*self));
  if (releases) release(*self, cluster->arrivals);
  self->cluster_phase = cluster->phase, ++cluster->arrived;
  self->released = releases ? self->view : View{};
  open_cluster_barrier();
}

// The next phase cannot end before this thread has arrived again, so `completed` is still its own.
void cluster_wait(int line) {
  enter(line);
  if (!self->cluster_phase) TW_FAULT("deadlock: %s waits at the cluster barrier, but has not arrived", name_of(*self));
  if (is_pending(*self)) cluster->at_barrier.push(self), sleep(Waits::CLUSTER_BARRIER);
  if (self->view.is(self->released)) self->view = cluster->completed;
  else self->view.join(cluster->completed);
  self->cluster_phase = 0;
}

void exit_barriers(Thread& thread) {
  check_none_exited(*thread.block, thread.block->barriers[0]);
  if (cluster->size > 1) thread.block->exits.add(thread.view), release(thread, cluster->arrivals);
  cluster->arrived -= is_pending(thread);
  open_cluster_barrier();
}

}  // namespace tw::sim
