// Text: what a kernel prints, and the report of its first fault.
#include <stdarg.h>
#include <stdio.h>

#include "machine.h"

namespace tw::sim {

static void append(List<char>& buffer, const char* pattern, va_list values) {
  va_list again;
  va_copy(again, values);
  const unsigned length = max(0, vsnprintf(nullptr, 0, pattern, again));
  va_end(again);
  if (buffer.size + length >= buffer.capacity) buffer.reserve(2 * (buffer.size + length + 1));
  vsnprintf(buffer.end(), length + 1, pattern, values);
  buffer.size += length;
}

static const char* format(const char* pattern, va_list values) {
  static List<char> ring[64];
  static unsigned next;
  List<char>& buffer = ring[next++ % 64];
  buffer.size = 0;
  append(buffer, pattern, values);
  return buffer.items;
}

#define TW_WITH_VALUES(statement) \
  va_list values;                 \
  va_start(values, pattern);      \
  statement;                      \
  va_end(values)

const char* text(const char* pattern, ...) {
  TW_WITH_VALUES(const char* result = format(pattern, values));
  return result;
}

void print(const char* pattern, ...) { TW_WITH_VALUES(append(printed, pattern, values)); }

void suspect(int line, const char* note, const char* message) {
  Suspicion& suspicion = cluster->suspicion;
  suspicion.exists = true, suspicion.line = line;
  do suspicion.message.push(*message); while (*message++);
  do suspicion.note.push(*note); while (*note++);
}

void report_suspicion() {
  const Suspicion& suspicion = cluster->suspicion;
  if (!suspicion.exists) return;
  outcome.line = suspicion.line, outcome.message = suspicion.message.items, outcome.note = suspicion.note.items;
  leave(FAULTED);
}

void fault_at(int line, const char* note, const char* pattern, ...) {
  report_suspicion();  // It came first, and may be the cause.
  TW_WITH_VALUES(outcome.message = format(pattern, values));
  outcome.line = line, outcome.note = note;
  leave(FAULTED);
}

void fail(const char* message, int line) {
  enter(line);
  fault_at(self->line, text("in %s", name_of(*self)), "%s", message);
}

const char* name_of(const Thread& thread) { return text("thread %d of block %d", thread.index, thread.block->index); }

const char* name_of_agent(u16 agent) {
  if (agent < cluster->thread_count) return name_of(cluster->threads[agent]);
  const Warp& warp = cluster->warps[agent - cluster->thread_count];
  return text("warp %d of block %d", warp.index, warp.block->index);
}

static const char* what_is_awaited(const Thread& thread) {
  const Warp& warp = *thread.warp;
  switch (thread.waits) {
    case Waits::LANES:
      return text("the rest of the warp to reach %s", warp.collective->name);
    case Waits::MASKED_LANES:
      return text("the lanes 0x%x to reach %s with that mask", thread.mask, thread.masked->name);
    case Waits::BLOCK_BARRIER: {
      const BlockBarrier& barrier = thread.block->barriers[warp.barrier_id];
      const int arrived = 32 * popcount(barrier.arrived);
      return text("barrier %d, which %d of %d threads have reached", warp.barrier_id, arrived, barrier.expected);
    }
    case Waits::CLUSTER_BARRIER:
      return text("the cluster barrier, which %d of %d threads have reached", cluster->arrived, cluster->alive);
    case Waits::MBARRIER: {
      const Mbarrier& barrier = *thread.awaited;
      return text("parity %d of the mbarrier at %s, whose phase %u lacks %d of %d arrivals and %d bytes",
                  thread.awaited_parity, name_of(barrier.place), barrier.phases, barrier.pending, barrier.expected,
                  barrier.bytes);
    }
    default:
      return text("%d registers each, which no warp has given up", warp.wanted_registers);
  }
}

static bool wait_alike(const Thread& a, const Thread& b) {
  const bool same_mbarrier = a.waits != Waits::MBARRIER || a.awaited == b.awaited;
  return a.block == b.block && a.waits == b.waits && a.line == b.line && same_mbarrier;
}

void report_deadlock() {
  constexpr int MOST_ROWS = 12;
  const char* note = "";
  int rows = 0, line = 0;
  const Thread* const end = cluster->threads + cluster->thread_count;
  for (const Thread *first = cluster->threads, *last; first != end; first = last + 1) {
    for (last = first; last + 1 != end && wait_alike(*first, last[1]);) ++last;
    if (first->waits == Waits::EXITED || ++rows > MOST_ROWS) continue;
    if (!line) line = first->line;
    const char* who = text("threads %d-%d of block %d wait", first->index, last->index, first->block->index);
    if (first == last) who = text("%s waits", name_of(*first));
    note = text("%s%s%s at @%d@ for %s", note, *note ? "\n      " : "", who, first->line, what_is_awaited(*first));
  }
  if (rows > MOST_ROWS) note = text("%s\n      and %d more groups of threads", note, rows - MOST_ROWS);
  fault_at(line, note, "deadlock: every thread that has not exited is waiting");
}

}  // namespace tw::sim
