// "wgmma". Each warp computes its own 16 rows at once, but holds the result back until a wait demands it. Meanwhile
// the accumulator is poisoned, and the operands count as being read.
#include "warp_mma.h"

namespace tw::sim {

// ---- Operands in shared memory (PTX ISA, "Matrix Descriptor Format" and "Shared Memory Matrix Layout") ----

struct Descriptor {
  i64 start, leading, stride, span;

  explicit Descriptor(u64 bits)
      : start((bits & 0x3fff) << 4), leading((bits >> 16 & 0x3fff) << 4), stride((bits >> 32 & 0x3fff) << 4),
        span(bits >> 62 ? 256 >> (bits >> 62) : 16) {
    if (bits & 0x3fffc000c000c000)
      TW_FAULT("illegal instruction: the wgmma descriptor %#llx has a base offset, or reserved bits set", bits);
  }

  // Each gives the address of 16 bytes: one `part` of a row's K extent, or eight rows at one k.
  i64 k_major(int row, int part) const {
    return swizzled(start + row / 8 * stride + row % 8 * span + part * (span == 16 ? leading : 16), span);
  }
  i64 mn_major(int row, int k) const {
    if (span == 16) return start + row / 8 * stride + k / 8 * leading + k % 8 * 16;
    return swizzled(start + 2 * row / span * leading + 2 * row % span + k / 8 * stride + k % 8 * span, span);
  }
};

// Writes element (row, k) of `rows` rows, counted from `first`, to `to[row * row_step + k * k_step]`.
// A row has so many `parts` of 16 bytes.
static void read_operand(Warp& warp, u64 bits, Element type, bool mn_major, int first, int rows, int parts, float* to,
                         int row_step, int k_step) {
  const Descriptor descriptor(bits);
  const u32 operation = warp.wgmma_groups.current();
  const int part_k = 16 / bytes_of(type), depth = parts * part_k;
  if (mn_major && part_k != 8) TW_FAULT("illegal instruction: only 16-bit operands of a wgmma can be MN-major");
  if (!mn_major && descriptor.span == 32 && parts > 2)
    TW_FAULT("illegal instruction: the B of a sparse wgmma is longer along K than its 32-byte swizzle");
  for (int chunk = 0; chunk < parts * rows; ++chunk) {
    const int row = mn_major ? chunk / depth * 8 : chunk / parts, k = mn_major ? chunk % depth : chunk % parts * part_k;
    const i64 address = mn_major ? descriptor.mn_major(first + row, k) : descriptor.k_major(first + row, chunk % parts);
    const u8* bytes = read_shared(*self, {warp.block, address - SHARED_BASE, ANYWHERE}, 16, Kind::WGMMA, operation);
    decode(type, bytes, 16, to + row * row_step + k * k_step, mn_major ? row_step : k_step);
  }
}

// ---- Registers, which live on the thread's stack ----

static u32 depth_of(const Thread& thread, const void* registers) { return thread.fiber.top - (const u8*)registers; }

// The bytes that `registers` held at the last fence, or null for a frame that did not exist then.
static u8* at_fence(const Thread& thread, const void* registers) {
  const u32 depth = depth_of(thread, registers);
  return depth <= thread.at_fence.size ? thread.at_fence.end() - depth : nullptr;
}

[[noreturn]] static void report_unfenced(const Thread& thread, const char* what) {
  fault_at(self->line, "wgmma_fence must come between ordinary writes of a register and a wgmma that uses it",
           "missing wgmma_fence: %s wrote %s after its last fence", name_of(thread), what);
}

[[noreturn]] static void report_changed(const Thread& thread, const char* what, int issue_line) {
  fault_at(self->line, text("that wgmma is issued at @%d@", issue_line),
           "missing wait: %s changed %s of a wgmma that was in flight", name_of(thread), what);
}

void touch_accumulator(const void* word, int line) {
  if (!self->fiber.holds(word) || !self->wgmmas.size) return;
  const u32 depth = depth_of(*self, word) / 4;
  if (depth < self->held.size && self->held[depth].operation)
    fault_at(line, text("wgmma_wait must come first; that wgmma is issued at @%d@", self->wgmmas[0].line),
             "missing wait: %s used an accumulator while its wgmma was in flight", name_of(*self));
}

void used_in_flight() {
  if (!self->held.size) return;  // This thread issued no wgmma, so the pattern came with the data.
  const int issue_line = self->wgmmas.size ? self->wgmmas[0].line : self->warp->warpgroup_line;
  fault_at(issue_line, "wgmma_wait must come before any use of an accumulator",
           "missing wait: %s used an accumulator while its wgmma was in flight", name_of(*self));
}

void check_not_in_flight(const void* value, int bytes) {
  for (int i = 0; self->held.size && i < bytes / 4; ++i)
    if ((((const u32*)value)[i] & ~(QUIET | SIGN)) == IN_FLIGHT) used_in_flight();
}

static void hold_result(Thread& thread, u32 operation) {
  const Wgmma& call = operands_of<Wgmma>(thread);
  if (!thread.fiber.holds(call.d) || (call.a_registers && !thread.fiber.holds(call.a_registers)))
    TW_FAULT("illegal instruction: the accumulator and the A registers of a wgmma must be local arrays");
  if (!thread.at_fence.size) TW_FAULT("missing wgmma_fence: none comes before the first wgmma of %s", name_of(thread));
  IssuedWgmma& issued = thread.wgmmas.push({operation, self->line, call.n / 2, (u32*)call.d, call.a_registers, call.metadata});
  if (issued.metadata) {
    issued.metadata_at_issue = *issued.metadata;
    if (const u8* then = at_fence(thread, issued.metadata); then && memcmp(then, issued.metadata, 4))
      report_unfenced(thread, "the metadata");
  }
  if (issued.a) {
    memcpy(issued.a_at_issue, issued.a, 16);
    if (const u8* then = at_fence(thread, issued.a); then && memcmp(then, issued.a, 16))
      report_unfenced(thread, "the A registers");
  }
  const u32 depth = depth_of(thread, issued.d) / 4;
  thread.held.resize(max(thread.held.size, depth + 1));
  const u32* const then = (const u32*)at_fence(thread, issued.d);
  for (int i = 0; i < issued.words; ++i) {
    HeldWord& held = thread.held[depth - i];
    if (held.operation && issued.d[i] != IN_FLIGHT) report_changed(thread, "the accumulator", thread.wgmmas[0].line);
    if (!held.operation && then && issued.d[i] != then[i]) report_unfenced(thread, "the accumulator");
    const u32 sum = !call.accumulate ? 0 : held.operation ? held.value : issued.d[i];
    held = {warp_mma.accumulate(thread.lane, i, sum), operation};
    issued.d[i] = IN_FLIGHT;
  }
}

static void deliver_results(Thread& thread, u32 last_operation) {
  unsigned count = 0;
  for (; count < thread.wgmmas.size && thread.wgmmas[count].operation <= last_operation; ++count) {
    const IssuedWgmma& done = thread.wgmmas[count];
    if (done.a && memcmp(done.a, done.a_at_issue, 16)) report_changed(thread, "the A registers", done.line);
    if (done.metadata && *done.metadata != done.metadata_at_issue) report_changed(thread, "the metadata", done.line);
    const u32 depth = depth_of(thread, done.d) / 4;
    u32* const then = (u32*)at_fence(thread, done.d);
    for (int i = 0; i < done.words; ++i) {
      HeldWord& held = thread.held[depth - i];
      if (!held.operation || held.operation > last_operation) continue;
      if (done.d[i] != IN_FLIGHT) report_changed(thread, "the accumulator", done.line);
      done.d[i] = held.value, held.operation = 0;
      if (then) then[i] = held.value;
    }
  }
  thread.wgmmas.drop_front(count);
}

// ---- Instructions ----

void wgmma_fence(int line) {
  static const Collective FENCE{"wgmma_fence", Collective::FULL_WARP, [](Warp& warp) {
    return note_warpgroup_instruction(warp, 0), true;
  }};
  meet(FENCE, nullptr, line);
  const u8* const bottom = (const u8*)__builtin_frame_address(0);
  self->at_fence.resize(depth_of(*self, bottom));
  memcpy(self->at_fence.items, bottom, self->at_fence.size);
}

static bool issue(Warp& warp) {
  const Wgmma& call = operands_of<Wgmma>(*self);
  note_warpgroup_instruction(warp, (call.a * 31 + call.b) * 2 + call.accumulate);
  if (call.n < 8 || call.n > 256 || call.n % (call.a_type == Element::I8 && call.n > 32 ? 16 : 8))
    TW_FAULT("illegal instruction: no wgmma of this type has N = %d", call.n);
  warp_mma.a_type = call.a_type, warp_mma.b_type = call.b_type, warp_mma.n = call.n, warp_mma.sparse = call.metadata;
  TW_EACH_LANE(lane, warp) {
    const Wgmma& mine = operands_of<Wgmma>(*lane);
    if (mine.a != call.a || mine.b != call.b || mine.accumulate != call.accumulate)
      TW_FAULT("divergence: the lanes of %s give a wgmma different operands", name_of_agent(warp.agent));
    if (mine.a_registers) warp_mma.set_a(lane->lane, mine.a_registers);
    if (mine.metadata) warp_mma.metadata[lane->lane] = *mine.metadata;
  }
  if (!call.a_registers)
    read_operand(warp, call.a, call.a_type, call.a_mn_major, warp.index % 4 * 16, 16, 2, *warp_mma.a, 32, 1);
  read_operand(warp, call.b, call.b_type, call.b_mn_major, 0, call.n, call.metadata ? 4 : 2, *warp_mma.b, 1, 256);
  warp_mma.multiply();
  TW_EACH_LANE(lane, warp) hold_result(*lane, warp.wgmma_groups.current());
  return true;
}

void wgmma(const Wgmma& call, int line) {
  static const Collective WGMMA{"wgmma", Collective::FULL_WARP, issue};
  if (call.a_registers) check_not_in_flight(call.a_registers, 16);
  meet(WGMMA, (void*)&call, line);
}

void wgmma_commit(int line) {
  static const Collective COMMIT{"wgmma_commit", Collective::FULL_WARP, [](Warp& warp) {
    return note_warpgroup_instruction(warp, 0), warp.wgmma_groups.commit(), true;
  }};
  meet(COMMIT, nullptr, line);
}

void wgmma_wait(int pending, int line) {
  static const Collective WAIT{"wgmma_wait", Collective::FULL_WARP, [](Warp& warp) {
    note_warpgroup_instruction(warp, 0);
    const u32 last = warp.wgmma_groups.retire(operands_of<int>(*self), warp.agent);
    TW_EACH_LANE(lane, warp) deliver_results(*lane, last);
    return true;
  }};
  meet(WAIT, &pending, line);
}

}  // namespace tw::sim
