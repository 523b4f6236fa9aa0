"""Cutting loops at their bounds checks keeps their meaning: random loops against an interpreter."""

import itertools
import random

import pytest
import torch

from tests.backends.cpu.programs import Bench, tile
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import PYTHON_OPERATORS, Binary, Cast, Const, Load, Select, Var, binary, const, equal, select
from tilewright.ir.loops import over
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import For, If, Let, Parallel, Store


class Interpreter:
    """The meaning of integer loops, read straight off the IR. `memory` maps (buffer, *indices) to values."""

    def __init__(self, memory):
        self.memory, self.names = memory, {}

    def value(self, expr):
        operands = [self.value(operand) for operand in expr.operands]
        match expr:
            case Const(value):
                return value
            case Var():
                return self.names[expr]
            case Binary(op):
                return PYTHON_OPERATORS[op](*operands)
            case Select():
                return operands[1] if operands[0] else operands[2]
            case Cast():
                return operands[0]
            case Load(buffer):
                return self.memory.get((buffer, *operands), 0)

    def run(self, block):
        for stmt in block:
            match stmt:
                case Let(var, value):
                    self.names[var] = self.value(value)
                case Store(buffer, indices, value) if (key := (buffer, *map(self.value, indices))) in self.memory:
                    self.memory[key] = self.value(value)
                case If(condition, body, orelse):
                    self.run(body if self.value(condition) else orelse)
                case For(var, extent, body):
                    self.run([Parallel((var,), (extent,), body)])
                case Parallel(variables, extents, body):
                    for point in itertools.product(*(range(self.value(extent)) for extent in extents)):
                        self.names.update(zip(variables, point, strict=True))
                        self.run(body)


def random_loop(rng, block, source, table, out):
    extent = rng.choice([const(19), const(40), block * 15 - 4])
    i, j, names = counter("i", 3), counter("j", extent), []

    def index():
        if names and rng.random() < 0.4:
            return rng.choice(names)
        line = j * rng.choice([0, 1, 1, 1, -1, 2, -3]) + i * rng.randint(-3, 3) + block * rng.randint(-9, 9)
        line += rng.randint(-6, 20)
        return rng.choice([line, line, line // 3, 9 - line // 2, line % 31, line + table[i + block], table[line]])

    def test():
        one = rng.choice([index() < index(), index() <= rng.randint(0, 20), index() >= 3, equal(i, 1)])
        return binary(rng.choice(["and", "and", "or"]), one, test()) if rng.random() < 0.3 else one

    def value():
        load = source[rng.choice([i, block - 1, index()]), index()]
        return rng.choice([load, load, select(test(), load, -1), select(test(), load, index())])

    body, flag = [], Var("flag", BOOL)
    for _ in range(rng.randint(0, 2)):
        body.append(Let(Var("name"), index()))
        names.append(body[-1].var)
    at = (block, i, rng.choice([j, j - 5, 25 - j, j * 2 + block - 3]))
    store, other, inner = Store(out, at, value()), Store(out, at, value() + out[at]), Var("inner")
    nested = If(flag, (Let(inner, index()), Store(out, at, source[i, inner])), rng.choice([(), (other,)]))
    body += rng.choice([[store], [If(test(), (store,))], [store, If(test(), (other,))], [Let(flag, test()), nested]])
    if rng.random() < 0.7:
        return Parallel((i, j), (const(3), extent), tuple(body))
    carry = Store(out, (block, i, j), out[block, i, j - 1] + value())  # A serial loop must keep its order.
    return Parallel((i,), (const(3),), (For(j, extent, (*body, carry)),))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3))])
def test_random_loops_match_the_interpreter(seed):
    rng, bench = random.Random(seed), Bench()
    source = bench.tensor(torch.randint(1, 1000, (12, 27), dtype=torch.int32))
    table = bench.tensor(torch.randint(-5, 30, (10,), dtype=torch.int32))
    for _ in range(20):
        out = bench.tensor(torch.full((4, 3, 30), -7, dtype=torch.int32))
        bench.add(lambda block, out=out: [random_loop(rng, block, source, table, out)], grid=[4])

    def memory():
        return {
            (buffer, *at): value
            for buffer, data in bench.values.items()
            for at, value in zip(itertools.product(*map(range, data.shape)), data.flatten().tolist(), strict=True)
        }

    interpreter = Interpreter(memory())
    for kernel in bench.kernels:
        interpreter.run([Parallel(kernel.blocks, kernel.grid, kernel.body)])
    bench.run()
    assert memory() == interpreter.memory


def test_iterations_do_not_see_each_other_in_a_local_array():
    bench, result = Bench(), torch.empty(64, dtype=torch.int32)
    choice = torch.randint(0, 2, (64,), dtype=torch.int32)
    picks, out, pair, i = (
        bench.tensor(choice),
        bench.tensor(result),
        tile("pair", [2], "int32", "local"),
        counter("i", 64),
    )
    body = (Store(pair, (const(0),), i), Store(pair, (const(1),), i * -1), Store(out, (i,), pair[picks[i] % 2]))
    bench.add([Parallel((i,), (const(64),), body)])
    bench.run()
    assert torch.equal(result, torch.arange(64, dtype=torch.int32) * (1 - 2 * choice))


def test_a_gather_under_a_condition_that_is_the_same_for_a_whole_row():
    bench, x, result = Bench(), torch.arange(1, 100, dtype=torch.int32), torch.zeros(4, 3, 41, dtype=torch.int32)
    source, out, flag = bench.tensor(x), bench.tensor(result), Var("flag", BOOL)

    def body(block, i, j):
        return Let(flag, equal(i, 1)), If(flag, (Store(out, (block, i, j), source[(i + j + block * 5) // 3]),))

    bench.add(lambda block: [over([3, block * 10 + 11], lambda at: body(block, *at))], grid=[4])
    bench.run()
    for block in range(4):
        j = torch.arange(block * 10 + 11)
        assert torch.equal(result[block, 1, j], x[(1 + j + block * 5) // 3])
