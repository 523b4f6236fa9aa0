"""Lowers the levels of a scan to thread IR: within a thread, and across the lanes of a warp."""

from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.thread_ir import intrinsic, unrolled
from tilewright.ir.expr import Expr, Var, binary, equal, select
from tilewright.ir.loops import identity
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Block, Let, Stmt, Store
from tilewright.passes.machine import LaneScan, ThreadScan


def lower_thread_scan(op: ThreadScan, memory: Memory) -> Block:
    terms, prefixes, totals = op.src.buffer, op.dst.buffer, op.totals

    def group(slot: Expr) -> Block:
        def step(number: Expr) -> Block:
            digit = op.extent - 1 - number if op.reverse else number
            register = simplify((slot // op.weight * op.extent + digit) * op.weight + slot % op.weight)
            running = binary(op.op, totals[slot], terms[register])
            return Store(prefixes, (register,), totals[slot]), Store(totals, (slot,), running)

        return Store(totals, (slot,), identity(op.op, totals.dtype)), *unrolled("e", op.extent, step)

    return unrolled("r", memory.register_count(totals), group)


def lower_lane_scan(op: LaneScan, memory: Memory) -> Block:
    """A butterfly: one shuffle for each bit gives both the prefix and the total."""
    terms, prefixes, totals = op.src.buffer, op.dst.buffer, op.totals

    def exchange(slot: Expr) -> Block:
        steps: list[Stmt] = [
            Store(totals, (slot,), terms[slot]),
            Store(prefixes, (slot,), identity(op.op, terms.dtype)),
        ]
        for mask in (op.weight << bit for bit in range(op.extent.bit_length() - 1)):
            other, is_later = (
                Var("other", terms.dtype),
                equal(binary("&", memory.thread, mask), 0 if op.reverse else mask),
            )
            steps += (
                Let(other, intrinsic("shuffle_xor", totals[slot], mask, dtype=terms.dtype)),
                Store(prefixes, (slot,), select(is_later, binary(op.op, other, prefixes[slot]), prefixes[slot])),
                Store(totals, (slot,), binary(op.op, totals[slot], other)),
            )
        return tuple(steps)

    return unrolled("r", memory.register_count(totals), exchange)
