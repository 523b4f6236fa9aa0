"""A run with no arena frees what it is given as it goes."""

import weakref

import torch

from tilewright.executor.executable import Block, Executable, HostCall, View
from tilewright.executor.executor import Executor


def test_an_input_is_freed_after_its_last_reader():
    first, second, middle, result = (View(Block(name, 16), torch.float32, (4,), (1,), 0) for name in "abcd")
    inputs, are_alive = [torch.ones(4), torch.full((4,), 3.0)], []
    storages = [weakref.ref(each.untyped_storage()) for each in inputs]

    def add(*terms):
        are_alive.append([each() is not None for each in storages])
        return [sum(terms)]

    steps = HostCall("add", add, (first, first), (middle,)), HostCall("add", add, (middle, second), (result,))
    executor = Executor(Executable(steps, (first, second), (result,)), torch.device("cpu"))
    [found] = executor.consume(inputs, {}, {}, conforms=False)
    assert found.tolist() == [5.0] * 4
    assert are_alive == [[True, True], [False, True]]
