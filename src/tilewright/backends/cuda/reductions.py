"""Lowers the parts of a reduction to thread IR: within a thread, across lanes, and across the blocks of a cluster."""

import math
from itertools import chain

import numpy as np

from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.resources import SUM_VECTOR
from tilewright.backends.cuda.thread_ir import intrinsic, invoke, pointer, registers, unrolled
from tilewright.ir.expr import ZERO, Buffer, Expr, Var, all_of, binary, call, cast, const, equal, select, total
from tilewright.ir.loops import combine, guarded, identity
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Block, Let, Stmt, Store
from tilewright.layouts.registers import Layout, weighted
from tilewright.passes.machine import ClusterGather, ClusterSum, LaneReduce, ThreadReduce

CHAINS = 4  # Independent chains of steps that keep the arithmetic unit busy.


def lower_thread_reduce(op: ThreadReduce, memory: Memory) -> Block:
    source, result = op.src.buffer, op.dst.buffer
    layout, count = memory.fragments[source], memory.register_count(result)
    is_padded = layout.padded_shape != layout.shape
    chains = CHAINS if count < CHAINS and layout.register_count >= 4 * CHAINS * count and not is_padded else 1
    partial, declare = registers(f"{result.name}_chains", count * chains, result.dtype)
    along = [(digit, weight) for digit, weight in weighted(layout.registers) if digit.axis == op.axis]

    def step(register: Expr) -> Block:
        kept = [index for axis, index in enumerate(layout.element(ZERO, register)) if axis != op.axis]
        places = zip(along, weighted(digit for digit, _ in along), strict=True)
        number = total(register // weight % digit.extent * place for (digit, weight), (_, place) in places)
        # A result that has an axis of parts keeps that axis in its threads, so any index will do for it.
        slot = simplify(memory.offset(result, [*kept, ZERO][: len(result.shape)]) * chains + number % chains)
        value = cast(source[register], result.dtype)
        value = call("abs", value) if op.absolute else value
        starts_chain = simplify(all_of([number > 0, number < chains]))
        exists = all_of(i < size for i, size in zip(layout.element(memory.thread, register), layout.shape, strict=True))
        return guarded(
            exists, [Store(partial, (slot,), select(starts_chain, value, combine(op, partial[slot], value)))]
        )

    def join(slot: Expr) -> Block:
        values: list[Expr] = [partial[slot * chains + chain] for chain in range(chains)]
        while len(values) > 1:
            values = [*values[2:], combine(op, values[0], values[1])]
        return (Store(result, (slot,), values[0]),)

    start = unrolled("r", count, lambda slot: [Store(partial, (slot * chains,), identity(op.op, result.dtype))])
    return declare, *start, *unrolled("r", layout.register_count, step), *unrolled("r", count, join)


def lower_lane_reduce(op: LaneReduce, memory: Memory) -> Block:
    result = op.dst.buffer

    def exchange(slot: Expr) -> Block:
        steps: list[Stmt] = []
        for mask in op.masks:
            other = Var("other", result.dtype)
            steps.append(Let(other, intrinsic("shuffle_xor", result[slot], mask, dtype=result.dtype)))
            steps.append(Store(result, (slot,), combine(op, result[slot], other)))
        return tuple(steps)

    return unrolled("r", memory.register_count(result), exchange)


def lower_cluster_gather(op: ClusterGather, memory: Memory, rank: Expr) -> Block:
    """The first barrier tells the senders that the first block no longer uses the buffers' storage for another.

    Blocks arrive there before they compute their slices, which hides its latency.
    """
    if op.opens:
        return (invoke("cluster_arrive"),)
    threads = int(memory.thread.high) + 1

    def send(buffer: Buffer) -> Block:
        sizes = buffer.sizes[1:]
        count = math.prod(sizes) // SUM_VECTOR

        def send_vector(lap: Expr) -> Block:
            number, (vector, declare) = lap * threads + memory.thread, registers("part", SUM_VECTOR, buffer.dtype)
            index = [number * SUM_VECTOR // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
            place = pointer(buffer, memory.offset(buffer, [rank, *index]))
            fetch = invoke(f"load_vector<{SUM_VECTOR}>", pointer(vector), place)
            return guarded(number < count, [declare, fetch, invoke("store_in_block", place, 0, pointer(vector))])

        return unrolled("lap", -(-count // threads), send_vector)

    sent = guarded(rank > 0, [stmt for buffer in op.buffers for stmt in send(buffer)])
    return invoke("cluster_wait"), *sent, invoke("sync_cluster")


def vectors_of(layout: Layout, columns: range) -> list[int]:
    """The vectors of registers in which any thread holds one of a fragment's `columns`."""
    threads, held = np.ix_(range(layout.thread_count), range(layout.register_count))
    column = layout.element(threads, held)[-1]
    found = np.flatnonzero(((columns.start <= column) & (column < columns.stop)).any(0)) // SUM_VECTOR
    return sorted(set(found.tolist()))


def lower_cluster_sum(op: ClusterSum, memory: Memory, rank: Expr) -> Block:
    """With scratch for totals, vector `v` of every thread's registers is summed by block `v % ranks`, which sends the
    total to the first. Otherwise the first block gathers all the parts, or each those of its share."""
    fragment, parts, threads = op.fragment, op.scratch[0], int(memory.thread.high) + 1
    vectors = -(-memory.register_count(fragment) // SUM_VECTOR)
    meet = invoke("sync_cluster")

    def slot(buffer: Buffer, index: Expr) -> Expr:
        return pointer(buffer, (index * threads + memory.thread) * SUM_VECTOR)

    def send(vector: Expr, index: Expr, to: Expr) -> Block:
        return (invoke("store_in_block", slot(parts, index), to, pointer(fragment, vector * SUM_VECTOR)),)

    def add_parts(sums: Buffer, start: Expr, first: Expr) -> Block:
        """Adds the other blocks' parts, from slot `first` on, to a vector of registers."""
        part, declare = registers("part", SUM_VECTOR, fragment.dtype)

        def add_part(sender: Expr) -> Block:
            fetch = invoke(f"load_vector<{SUM_VECTOR}>", pointer(part), slot(parts, first + sender))
            return fetch, *unrolled("e", SUM_VECTOR, lambda e: [Store(sums, (start + e,), sums[start + e] + part[e])])

        return declare, *unrolled("sender", op.ranks - 1, add_part)

    if op.shares:
        shares, others = [vectors_of(memory.fragments[fragment], each) for each in op.shares], op.ranks - 1
        sent: list[Stmt] = []
        added: list[Stmt] = []
        # Taking the owners in turn keeps all of them receiving.
        for v, owner, vector in sorted((v, k, each) for k, own in enumerate(shares) for v, each in enumerate(own)):
            index = simplify(v * others + select(rank > owner, rank - 1, rank))
            sent += guarded(binary("!=", rank, owner), send(const(vector), index, const(owner)))
        for owner, own in enumerate(shares):
            steps = (add_parts(fragment, const(each * SUM_VECTOR), const(v * others)) for v, each in enumerate(own))
            added += guarded(equal(rank, owner), [*chain(*steps)])
        return meet, *sent, meet, *added
    if len(op.scratch) == 1:
        parts_sent = unrolled("v", vectors, lambda v: send(v, v * (op.ranks - 1) + rank - 1, ZERO))
        all_added = unrolled("v", vectors, lambda v: add_parts(fragment, v * SUM_VECTOR, v * (op.ranks - 1)))
        return meet, *guarded(rank > 0, parts_sent), meet, *guarded(equal(rank, 0), all_added)
    totals = op.scratch[1]

    def add(own: Expr) -> Block:
        (sums, declare), vector = registers("total", SUM_VECTOR, fragment.dtype), simplify(own * op.ranks + rank)
        first = invoke(f"load_vector<{SUM_VECTOR}>", pointer(sums), slot(parts, own * op.ranks))
        deliver = invoke("store_in_block", slot(totals, vector), 0, pointer(sums))
        return guarded(vector < vectors, [declare, first, *add_parts(sums, ZERO, own * op.ranks + 1), deliver])

    def collect(vector: Expr) -> Block:
        return (invoke(f"load_vector<{SUM_VECTOR}>", pointer(fragment, vector * SUM_VECTOR), slot(totals, vector)),)

    scatter = unrolled("v", vectors, lambda v: send(v, v // op.ranks * op.ranks + rank, v % op.ranks))
    sums, gather = unrolled("own", -(-vectors // op.ranks), add), unrolled("v", vectors, collect)
    return meet, *scatter, meet, *sums, meet, *guarded(equal(rank, 0), gather)
