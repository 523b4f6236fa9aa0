// The state of the one cluster that is running, and the functions that the parts of the core offer one another.
#pragma once
#include "clock.h"
#include "fiber.h"
#include "launch.h"
#include "list.h"
#include "poison.h"

namespace tw::sim {

#define TW_DECLARE(Result, name, parameters) Result name parameters;
TW_CALLS(TW_DECLARE)
#undef TW_DECLARE

constexpr int SHARED_BASE = 1024;  // The address at which an H100's dynamic shared memory starts.
constexpr int GRANULE = 16;        // No access spans two of these, since each is aligned to its size.
constexpr u32 ALL_LANES = ~0u;

struct Thread;
struct Warp;
struct Block;

// ---- Shadow memory ----

enum class Kind : u8 { LOAD, STORE, ATOMIC, LDMATRIX, BARRIER_INIT, COPY_ASYNC, TMA_LOAD, TMA_STORE, WGMMA };
constexpr bool is_asynchronous(Kind kind) { return kind >= Kind::COPY_ASYNC; }
constexpr bool uses_async_proxy(Kind kind) { return kind >= Kind::TMA_LOAD; }

// A past access of some `bytes` (a bit mask) of a granule. An asynchronous one has its operation's number as `time`.
struct Access {
  u32 time;
  int line;
  u16 agent, bytes, region;
  Kind kind;
};

// The accesses that a later one may conflict with.
struct Granule {
  List<Access> writes, reads;
};

// A place in a block's shared memory. A region is the index of an allocation, or ANYWHERE.
constexpr u16 ANYWHERE = 0x7ff0;
struct Place {
  Block* block;
  i64 offset;
  u16 region;

  Place operator+(i64 bytes) const { return {block, offset + bytes, region}; }
};

// ---- Asynchronous work ----

// Operations that are committed in groups and awaited in order. Each group is one numbered operation; 0 is none.
struct Groups {
  u32 open = 0;
  List<u32> committed;

  u32 current();
  void commit() { committed.push(open), open = 0; }
  // Completes all but the last `pending` groups in the name of `agent`. Returns the highest number completed.
  u32 retire(unsigned pending, u16 agent);
  bool is_busy() const;
};

// Up to 16 bytes on their way to shared memory. Those past `count` are zero.
struct Copy {
  u8* to;
  const u8* from;
  u8 count, bytes;
  u32 operation;

  void land() const { memset(to, 0, bytes), memcpy(to, from, count); }
};

struct Mbarrier {
  Place place;
  u16 agent;
  int expected, pending, bytes = 0, init_line;
  u32 phases = 0;
  Stamp init;
  bool fenced = false;
  Arrivals arrivals;
  View completed, joined_from, joined;  // The last two remember the latest waiter's join.
  List<Thread*> waiters;
};

struct TmaLoad {
  Mbarrier* barrier;
  u32 operation;
  int line;
  bool tf32;
  List<Copy> copies;
};

// Sixteen bytes that a TMA store has read, and will write.
struct LateWrite {
  u8* to;
  u32* index;  // Its entry in the table that finds it by address.
  int line;
  u8 bytes[16];
};

// One lane's registers in a wgmma that is in flight.
struct IssuedWgmma {
  u32 operation;
  int line, words;
  u32* d;
  const void* a;
  const u32* metadata;
  u8 a_at_issue[16];
  u32 metadata_at_issue;
};

// The true value of an accumulator register while it is poisoned, and the last operation that writes it.
struct HeldWord {
  u32 value, operation;
};

// ---- Threads ----

// An instruction that the lanes of a warp execute together. `run` returns whether they may then go on.
struct Collective {
  // Which lanes must come: all that are still running; all that the warp began with, to one line; all 32, to one line.
  enum Needs { RUNNING_LANES, EVERY_LANE, FULL_WARP };
  const char* name;
  Needs needs;
  bool (*run)(Warp& warp);
};

// An instruction for the lanes that a mask names. `run` is given those of them that have not exited.
struct Masked {
  const char* name;
  void (*run)(Warp& warp, u32 lanes);
};

// One lane's operands of a shuffle.
struct Exchange {
  u32 value, source, result;
};

enum class Waits : u8 { NOTHING, LANES, MASKED_LANES, BLOCK_BARRIER, CLUSTER_BARRIER, MBARRIER, REGISTERS, EXITED };

struct Thread {
  Fiber fiber;
  Warp* warp;
  Block* block;
  u16 agent;
  int index, lane;
  int own_line = 0, line = 0;  // The last line seen in the kernel's own text, and that of the current call.
  View view;
  u32 fenced_at = 0;
  u32 cluster_phase = 0;  // Of the cluster barrier at which it has arrived and has yet to wait, and the view it gave.
  View released;
  Waits waits = Waits::NOTHING;
  Mbarrier* awaited;
  int awaited_parity;
  void* operands;  // Of the current collective, or of `masked`.
  const Masked* masked;
  u32 mask;
  const void* last_read = nullptr;

  Groups copy_groups, store_groups;
  List<Copy> copies;
  int store_line;

  List<u8> at_fence;    // The stack, where the registers live, as the last wgmma_fence found it.
  List<HeldWord> held;  // By depth in the stack.
  List<IssuedWgmma> wgmmas;
};

struct Warp {
  Block* block;
  Thread* lanes;
  u16 agent;
  int index, cursor = 31;
  u32 present, alive, ready = 0, met = 0;
  const Collective* collective;
  int collective_line, barrier_id;
  int registers, wanted_registers = 0;
  Groups wgmma_groups;
  u64 warpgroup_history = 0;  // A hash of the instructions that all four warps must execute alike.
  int warpgroup_line = 0;
};

struct BlockBarrier {
  int expected = 0, line;
  u32 arrived = 0, waiting = 0;  // Masks of warps.
  bool whole_block;
  Arrivals arrivals;
};

// Something that another block did in this one, which must not exit before it knows of that.
struct Visit {
  Stamp stamp;
  int line;
};

struct Block {
  int index, rank, alive;
  Warp* warps;
  Thread* threads;
  u8* memory;
  Granule* shadow;
  BlockBarrier barriers[16];
  List<Mbarrier*> mbarriers;
  List<Visit> visits;  // By agent.
  Arrivals exits;
  int free_registers = 0;
  bool awaited_previous_kernel = false;

  ~Block() { for (Mbarrier* barrier : mbarriers) delete barrier; }
};

// A read of what nothing has written. It is held back, since a write that races with it would explain it better.
struct Suspicion {
  bool exists = false;
  int line = 0;
  List<char> message, note;
};

struct Cluster {
  int size, warps_per_block, thread_count, agent_count, alive;
  u32 now = 1;
  Block* blocks;
  Warp* warps;
  Thread* threads;
  List<Warp*> ready;
  List<Thread*> at_barrier;
  int arrived = 0;
  u32 phase = 1;
  Arrivals arrivals;
  View completed;
  List<Stamp> completions;  // By operation. The time is 0 while it is in flight.
  List<TmaLoad*> loads;
  List<LateWrite> late_writes;
  u32 repeated_reads = 0;
  Suspicion suspicion;

  ~Cluster() {
    for (TmaLoad* load : loads) delete load;
    delete[] threads, delete[] warps, delete[] blocks;
  }
};

extern const Launch* launch;
extern Cluster* cluster;
extern Thread* self;
extern Outcome outcome;
extern List<char> printed;
extern u32 calls_made;

#define TW_EACH_LANE(lane, warp) \
  for (Thread *lane = (warp).lanes, *end = lane + 32; lane != end; ++lane) if (lane->waits != Waits::EXITED)
#define TW_EACH_MEMBER(member, warp, mask) TW_EACH_LANE(member, warp) if ((mask) >> member->lane & 1)

template <class T> T& operands_of(const Thread& thread) { return *(T*)thread.operands; }

// Whether `event` happens before the present point of `thread`. A lane takes part in all that its warp does as one.
inline bool knows(const Thread& thread, Stamp event) {
  return event.agent == thread.agent || event.agent == thread.warp->agent || thread.view.seen.covers(event);
}

// faults.cpp. A text lasts until 64 more have been made.
const char* text(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
const char* name_of(const Thread& thread);
const char* name_of_agent(u16 agent);
[[noreturn]] void fault_at(int line, const char* note, const char* pattern, ...) __attribute__((format(printf, 3, 4)));
#define TW_FAULT(...) fault_at(self->line, "", __VA_ARGS__)
[[noreturn]] void report_deadlock();
void suspect(int line, const char* note, const char* message);
void report_suspicion();

// scheduler.cpp
void enter(int line);
void wake(Thread& thread);
void wake(Warp& warp);
void sleep(Waits waits);
u32 random_below(u32 count);
[[noreturn]] void leave(State state);

// traps.cpp
void catch_traps();
void restore_traps();

// barriers.cpp
void release(Thread& thread, Arrivals& arrivals);
void exit_barriers(Thread& thread);

// warp.cpp
void meet(const Collective& collective, void* operands, int line);
void exit_warp(Thread& thread);
void synchronise(Warp& warp, u32 lanes);
void exchange(Warp& warp, u32 lanes);
void note_warpgroup_instruction(Warp& warp, u64 operands);
void check_warpgroups(const Block& block);
int registers_at_launch();

// masked.cpp
void exit_masks(Thread& thread);

// memory.cpp
void assign_addresses();
u8* tensor_bytes(const Tensor& tensor, i64 offset, int bytes, const char* verb);
u8* global_bytes(const Tensor& tensor, i64 offset, int bytes, const char* verb);  // Also: no TMA store is under way.
Place shared_place(const void* pointer, int alignment, const char* what);
void check_bounds(Place place, int bytes, const char* what);
const char* name_of(Place place);
Block& running_block(int rank, const char* what);
Block& visit(int rank, const char* what);
void check_visits(const Block& block);

// shadow.cpp. Each checks an access by `thread` against earlier ones, records it, and returns the bytes.
u32 begin_operation();
const u8* read_shared(Thread& thread, Place place, int bytes, Kind kind, u32 operation = 0);
u8* write_shared(Thread& thread, Place place, int bytes, Kind kind, u32 operation = 0);
void store_shared(Thread& thread, Place place, const void* value, int bytes);

// mbarrier.cpp
Mbarrier& mbarrier_at(Place place);
void complete_bytes(Mbarrier& barrier, int bytes);

// tma.cpp
bool complete_a_load();
const LateWrite* late_write_at(const Tensor& tensor, i64 offset);
void land_late_writes();
void forget_late_writes();
void check_loads_landed(const Block& block);

// wgmma.cpp
void check_not_in_flight(const void* value, int bytes);

// The byte address at which a tile with this swizzle span (16 for none) keeps `address`.
inline i64 swizzled(i64 address, i64 span) { return address ^ (address >> 3 & (span - 16)); }

}  // namespace tw::sim
