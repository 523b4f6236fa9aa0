"""Random graphs whose sizes vary, each checked at many of their values.

python -m tests.graph.symbolic_graphs 0:200 --target sim
python -m tests.graph.symbolic_graphs 0:200 --wide     # the int64 kernels for huge tensors, at small sizes
python -m tests.graph.symbolic_graphs 0:5 --huge       # past 2^31 elements, which takes 20 GB
"""

import math
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch.export import Dim

import tilewright as tw
from tests.graph.helpers import reference
from tests.graph.random_graphs import LARGEST, SIZES, RandomGraph, check_results, main
from tilewright.ir import shape_env

HIGH = 70
ORDINARY = 3  # A line must work at the first points. At the others, PyTorch may well fail.


class Varies(int):
    """An extent with a value at each point. It is the first, and is written as the Python that reads it."""

    def __new__(cls, values, source=""):
        if len(set(values[:ORDINARY])) == 1:
            return values[0]
        found = super().__new__(cls, values[0])
        found.values, found.source = values, source
        return found

    def __repr__(self):
        return self.source

    def __format__(self, _):
        return self.source

    def __reduce__(self):
        return Varies, (self.values, self.source)


def at(point, shape):
    return [size.values[point] if isinstance(size, Varies) else size for size in shape]


class SymbolicGraph(RandomGraph):
    """`forms` has each input's shape and axis order."""

    def first_shape(self):
        pick, self.forms = self.random, []
        self.roots = [self.root(number) for number in range(3)]
        shape = [pick.choice(self.roots) if pick.random() < 0.55 else pick.choice(SIZES[:9]) for _ in range(4)]
        shape = shape[: pick.randint(2, 4)]
        return shape if any(isinstance(size, Varies) for size in shape) else [self.roots[0], *shape[1:]]

    def root(self, number):
        """Three ordinary values, and then for each root in turn the end of the range, 1 and 0."""
        pick = self.random
        edges = [edge if k == number else pick.randint(2, 9) for edge in (HIGH, 1, 0) for k in range(3)]
        return Varies([*pick.sample(range(2, 18), ORDINARY), 2, *edges])

    @property
    def points(self):
        return range(len(self.roots[0].values))

    def steps(self):
        return [*super().steps(), *[self.by_size] * 3, self.image, self.attention]

    def inputs_at(self, point):
        return [torch.empty_permuted(at(point, shape), order).normal_() for shape, order in self.forms]

    def named(self, name, shapes):
        return [Varies(list(sizes), f"{name}.shape[{axis}]") for axis, sizes in enumerate(zip(*shapes, strict=True))]

    def new_input(self, shape):
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.3 else range(len(shape))
        self.forms.append((list(shape), list(order)))
        name = f"x{len(self.inputs)}"
        self.inputs.append(self.inputs_at(0)[-1])
        self.shapes = {name: self.named(name, [at(point, shape) for point in self.points]), **self.shapes}
        return name

    def weight(self, *shape, depth=1):
        if any(isinstance(size, Varies) for size in shape):
            return f"({self.new_input(shape)} * {1 / depth**0.5})"
        return super().weight(*shape, depth=depth)

    def like(self, shape):
        everywhere = [at(point, shape) for point in range(ORDINARY)]
        self.shapes, known = (
            {x: each for x, each in self.shapes.items() if [at(k, each) for k in range(ORDINARY)] == everywhere},
            self.shapes,
        )
        try:
            return super().like(shape)
        finally:
            self.shapes |= known

    def divisor(self, size):
        return super().divisor(math.gcd(*size.values[:ORDINARY]) if isinstance(size, Varies) else size)

    def add(self, expression):
        name, shapes = f"v{len(self.lines)}", []
        line = f"{name} = {expression}".replace("$", name)
        for point in self.points if expression else ():
            try:
                with torch.no_grad():
                    shape = self.evaluate([*self.lines, line], self.inputs_at(point))[name].shape
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError):
                shape = None
            if point < ORDINARY and not (shape and 0 < shape.numel() <= LARGEST and len(shape) <= 5):
                return
            shapes.append(shape if shape is not None and (not shapes or len(shape) == len(shapes[0])) else shapes[0])
        if shapes:
            self.lines.append(line)
            self.shapes[name] = self.named(name, shapes)

    def by_size(self, x, shape):
        """What Python does with sizes."""
        pick, axis = self.random, self.axis(shape)
        n, before, last = shape[axis], ":, " * axis, shape[-1]
        others = [pick.choice(self.shapes["x0"]) for _ in range(2)]
        return pick.choice(
            [
                f"{x}[{before}{n} // 2:]",
                f"{x}[{before}:({n} + 2) // 3]",
                f"{x}[{before}-{pick.randint(1, 4)}:]",
                f"{x}[{before}:{others[0]}]",
                f"{x}[{before}-1]",
                f"{x} * {n} / 8",
                f"{x} / {n}",
                f"{x} + (torch.arange({last}, device={x}.device) % 4).to({x}.dtype)",
                f"{x}.tril({last} // 3)",
                f"{x}.roll({n} // 2, {axis})",
                f"{x}.sum({axis}) / {n}",
                f"{x}.var({axis}, correction=0, keepdim=True)",
                f"{x}.topk(2, {axis}).values",
                f"{x}.reshape(-1, {last})",
                f"{x}.reshape({last}, -1)",
                f"{x}.unfold({axis}, 2, 2)",
                f"F.pad({x}, (0, -{last} % 4)).unflatten(-1, (-1, 4))",
                f"F.pad({x}, (1, {others[0]}), mode='replicate')",
                f"torch.stack([{x}, -{x}], {axis}).flatten({axis}, {axis + 1})",
                f"torch.cat([{x}[{before}1:], {x}, {x}[{before}:1]], {axis})",
                f"{x}.tanh() if {n} % 2 else {x} + 1",
                f"{x}.sin() if {n} > {others[0]} else {x}.cos()",
                f"{x}.mT @ {x} / {shape[-2:][0]}",
                f"F.interpolate({x}, {others}, mode={pick.choice(['nearest', 'bilinear'])!r})",
                f"F.adaptive_avg_pool2d({x}, {pick.choice([1, 1, 3])})",
            ]
        )


def compiled(graph, inputs, target):
    """An input that was added later may have extents that follow from the first one's."""
    dims = {id(root): Dim(f"n{number}", max=HIGH) for number, root in enumerate(graph.roots)}
    first, *others = ([dims.get(id(x), Dim.AUTO if isinstance(x, Varies) else None) for x in s] for s, _ in graph.forms)
    with mock.patch("tilewright.graph.engine.engine.build_ahead"):
        return tw.compile_model(graph, inputs, target=target, dynamic_shapes=([first, *others],))


def check_graph(seed, target, device="cpu", points=None):
    graph, engine, point = SymbolicGraph(seed), None, 0
    graph = graph.to(graph.dtype).eval()
    try:
        for point in points or graph.points:
            inputs = [x.to(graph.dtype) for x in graph.inputs_at(point)]
            try:
                with torch.no_grad():
                    wanted, eager = reference(graph, inputs), graph.cpu()(*inputs)
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError):
                assert point >= ORDINARY
                continue
            inputs, graph = tuple(x.to(device) for x in inputs), graph.to(device)
            engine = engine or compiled(graph, inputs, target)
            check_results(engine(*inputs), eager, wanted, graph.dtype)
            if all(x.numel() for x in inputs) and point < ORDINARY:
                assert not engine.report().fallbacks
        axis = next(axis for axis, size in enumerate(graph.forms[0][0]) if isinstance(size, Varies))
        beyond = inputs[0].new_zeros([HIGH + 1 if k == axis else n for k, n in enumerate(inputs[0].shape)])
        with pytest.raises(tw.TilewrightError, match=f"is {HIGH + 1}, outside its declared range"):
            engine(beyond.to(device), *(x.to(device) for x in inputs[1:]))
    except Exception as error:
        error.add_note(f"seed {seed} on {target}, at {[at(point, shape) for shape, _ in graph.forms]}:\n{graph}")
        raise
    return engine


def check_wide(seed, target, device="cpu"):
    with mock.patch.object(shape_env, "LEAST_WIDE_TENSOR", 1), mock.patch("tilewright.runtime.cache.load", _no_plans):
        check_graph(seed, target, device, range(ORDINARY))


def _no_plans(key, load=tw.runtime.cache.load):
    return None if key[0] == "plan" else load(key)


class HugeGraph(SymbolicGraph):
    """Its one input is (n, 8, 16), and it has a few lines that keep that many elements at most."""

    def first_shape(self):
        super().first_shape()
        self.dtype = torch.float16
        return [self.roots[0], 8, 16]

    def add(self, expression):
        count = len(self.lines)
        super().add(expression)
        latest = self.shapes[f"v{len(self.lines) - 1}"] if self.lines else ()
        rows = [at(point, latest)[:1] == at(point, self.roots[:1]) for point in range(ORDINARY)]
        is_by_row = all(rows) and not any(isinstance(size, Varies) for size in latest[1:])
        if not (is_by_row and math.prod(latest[1:]) <= 128 and len(self.inputs) == 1 and self._keeps_rows_apart()):
            del self.lines[count:], self.inputs[1:], self.forms[1:]
            self.shapes = {name: self.shapes[name] for name in ("x0", *(f"v{k}" for k in range(count)))}

    def _keeps_rows_apart(self):
        x, name = self.inputs[0], f"v{len(self.lines) - 1}"
        with suppress(RuntimeError, IndexError), torch.no_grad():
            whole, twice = (self.evaluate(self.lines, [each])[name] for each in (x, torch.cat([x.flip(0)[:1], x, x])))
            return torch.allclose(twice[1:], torch.cat([whole, whole]), atol=1e-5)
        return False


def check_huge(seed, target, device="cpu"):
    """Each row's result is its own, so a few rows show whether their offsets wrapped. Row `i` is `i % 1021` again."""
    graph = HugeGraph(seed).half().eval()
    graph.results, rows = graph.results[:1], 2**31 // 128 + 1000
    period = torch.randn(1021, 8, 16).half()
    wanted, eager = reference(graph, [period]), graph(period)
    x = period.to(device)[torch.arange(rows, device=device) % 1021]
    engine = tw.compile_model(graph.to(device), (x[:5],), target=target, dynamic_shapes=([{0: Dim.AUTO}],))
    [found], chosen = engine(x), torch.cat([torch.arange(0, rows, 4099), torch.arange(rows - 2000, rows)])
    try:
        check_results([found[chosen]], [eager[0][chosen % 1021]], [wanted[0][chosen % 1021]], graph.dtype)
    except Exception as error:
        error.add_note(f"seed {seed} on {target}:\n{graph}")
        raise


if __name__ == "__main__":
    main(__doc__, {"plain": check_graph, "wide": check_wide, "huge": check_huge})
