// Runs a launch, one cluster at a time. A warp runs until it must wait, and then a seeded choice picks the next, so
// warps drift as far apart as the kernel lets them.
#include "machine.h"

namespace tw::sim {

const Launch* launch;
Cluster* cluster;
Thread* self;
Outcome outcome;
List<char> printed;
u32 calls_made;

constexpr u32 QUANTUM = 1 << 12;  // Calls after which a thread yields, so that one that spins starves nobody.
constexpr u32 SLICE = 1 << 20;    // Calls after which Python gets control, to print and to handle Ctrl-C.

static const Calls CALLS = {
#define TW_ADDRESS(Result, name, parameters) name,
    TW_CALLS(TW_ADDRESS)
#undef TW_ADDRESS
};

static Fiber host;
static u64 random_state;
static i64 next_block;
static u8* shared_memory;
static Granule* shadow_memory;

u32 random_below(u32 count) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * count >> 32;
}

void leave(State state) {
  outcome.state = state;
  self->fiber.switch_to(host);
  __builtin_unreachable();
}

void wake(Thread& thread) {
  Warp& warp = *thread.warp;
  if (!warp.ready) cluster->ready.push(&warp);
  warp.ready |= 1u << thread.lane;
  thread.waits = Waits::NOTHING;
}

void wake(Warp& warp) { TW_EACH_LANE(lane, warp) wake(*lane); }

static Thread& next_lane(Warp& warp) {
  const u32 later = warp.ready & ~1u << warp.cursor;
  return warp.lanes[warp.cursor = __builtin_ctz(later ? later : warp.ready)];
}

static Warp& any_ready_warp() {
  while (!cluster->ready.size)
    if (!complete_a_load()) report_deadlock();
  return *cluster->ready[random_below(cluster->ready.size)];
}

static void run(Thread& next) {
  Thread& previous = *self;
  self = &next;
  previous.fiber.switch_to(next.fiber);
}

void sleep(Waits waits) {
  Warp& warp = *self->warp;
  self->waits = waits;
  if (!(warp.ready &= ~(1u << self->lane))) {
    unsigned i = 0;
    while (cluster->ready[i] != &warp) ++i;
    cluster->ready.remove_unordered(i);
  }
  run(next_lane(warp.ready ? warp : any_ready_warp()));
}

void enter(int line) {
  if (line < LIBRARY_LINES) self->line = self->own_line = line;
  else self->line = -self->own_line;
  if (++calls_made % QUANTUM) return;
  if (calls_made % SLICE == 0) self->fiber.switch_to(host);
  if (calls_made % (16 * SLICE) == 0) report_suspicion();  // What the kernel read may keep it from ending.
  if (cluster->repeated_reads > QUANTUM) complete_a_load();  // It may be spinning for a thread that awaits this load.
  run(next_lane(any_ready_warp()));
}

void yield() {
  complete_a_load();
  run(next_lane(any_ready_warp()));
}

static void thread_body() {
  launch->entry(&CALLS, launch->parameters);
  Thread& thread = *self;
  Block& block = *thread.block;
  if (thread.store_groups.is_busy())
    fault_at(thread.store_line, "the block's shared memory may be reused at once; commit the store and wait for it",
             "missing wait: %s exits while its TMA store may still be reading shared memory", name_of(thread));
  if (thread.wgmmas.size)
    fault_at(thread.wgmmas[0].line, "", "missing wait: %s exits while its wgmma is in flight", name_of(thread));
  thread.waits = Waits::EXITED;
  --block.alive, --cluster->alive;
  exit_warp(thread);
  exit_masks(thread);
  exit_barriers(thread);
  if (!block.alive) check_warpgroups(block), check_loads_landed(block), check_visits(block);
  if (!cluster->alive) report_suspicion(), leave(RUNNING);
  sleep(Waits::EXITED);
}

static i64 granules_per_block() { return (launch->shared_bytes + GRANULE - 1) / GRANULE; }

static void start_block(Block& block, int rank) {
  const i64 granules = granules_per_block();
  block.rank = rank, block.index = next_block++, block.alive = launch->threads;
  block.warps = cluster->warps + rank * cluster->warps_per_block;
  block.threads = cluster->threads + rank * cluster->warps_per_block * 32;
  block.memory = shared_memory + rank * granules * GRANULE, block.shadow = shadow_memory + rank * granules;
  memset(block.memory, 0xff, granules * GRANULE);
  for (i64 i = 0; i < granules; ++i) block.shadow[i].writes.size = block.shadow[i].reads.size = 0;

  for (int index = 0; index < 32 * cluster->warps_per_block; ++index) {
    Warp& warp = block.warps[index / 32];
    Thread& thread = block.threads[index];
    thread.warp = &warp, thread.block = &block, thread.index = index, thread.lane = index % 32;
    thread.agent = &thread - cluster->threads;
    if (thread.lane == 0) {
      warp.block = &block, warp.lanes = &thread, warp.index = index / 32, warp.registers = registers_at_launch();
      warp.agent = cluster->thread_count + (&warp - cluster->warps);
      warp.present = warp.alive = ALL_LANES >> (32 - min<i64>(32, launch->threads - index));
    }
    if (index >= launch->threads) thread.waits = Waits::EXITED;
    else if (thread.fiber.start(thread.agent, thread_body)) wake(thread);
    else outcome = {FAULTED, 0, "the simulator found no memory for its threads' stacks", ""};
  }
}

static void start_cluster() {
  cluster = new Cluster;
  cluster->size = launch->cluster, cluster->alive = launch->cluster * launch->threads;
  cluster->warps_per_block = (launch->threads + 31) / 32;
  const int warps = cluster->size * cluster->warps_per_block;
  cluster->thread_count = 32 * warps, cluster->agent_count = 33 * warps;
  cluster->blocks = new Block[cluster->size], cluster->warps = new Warp[warps];
  cluster->threads = new Thread[cluster->thread_count];
  cluster->completions.push({});
  for (int rank = 0; rank < cluster->size; ++rank) start_block(cluster->blocks[rank], rank);
  if (outcome.state == RUNNING) self = &next_lane(any_ready_warp());
}

static void finish_cluster() {
  land_late_writes();
  delete cluster;
  cluster = nullptr;
}

int thread_index(int line) { return enter(line), self->index; }
int block_index() { return self->block->index; }
int block_count() { return launch->blocks; }
int cluster_size() { return launch->cluster; }

#define TW_EXPORT extern "C" __attribute__((visibility("default")))

// Begins a launch, and abandons any earlier one.
TW_EXPORT void tw_start(const Launch* next) {
  delete cluster, delete[] shared_memory, delete[] shadow_memory;
  launch = next, cluster = nullptr, next_block = calls_made = 0, random_state = launch->seed;
  shared_memory = new u8[launch->cluster * granules_per_block() * GRANULE];
  shadow_memory = new Granule[launch->cluster * granules_per_block()];
  outcome = {RUNNING, 0, "", ""};
  assign_addresses(), forget_late_writes();
}

// Runs the launch for a moment. Call it until the state is no longer RUNNING.
TW_EXPORT const Outcome* tw_resume() {
  printed.size = 0;
  catch_traps();
  for (int clusters = 0; clusters < 1024 && outcome.state == RUNNING; ++clusters) {
    if (!cluster) start_cluster();
    if (outcome.state == RUNNING) host.switch_to(self->fiber);
    if (outcome.state != RUNNING || cluster->alive) break;
    finish_cluster();
    if (next_block >= launch->blocks) outcome.state = FINISHED;
  }
  restore_traps();
  printed.push(0);
  outcome.printed = printed.items;
  return &outcome;
}

}  // namespace tw::sim
