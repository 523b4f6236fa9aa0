"""What `bench` and `explain` look at: a call that can be made again, and the same work in plain PyTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import BoundArguments
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.tuning.supply import TensorSupplyType, random_tensor
from tilewright.executor.executable import View
from tilewright.executor.saved import trees
from tilewright.executor.saved.engine import LoadedEngine, load_engine
from tilewright.executor.saved.signatures import names_of
from tilewright.graph.engine.engine import Engine
from tilewright.graph.frontend import ambient
from tilewright.integrations.accelerate.drop_in import Forward
from tilewright.torch_private import pytree


@dataclass(frozen=True)
class Subject:
    """`call` is None for a `kernel` that was only compiled. `target` is a kind: "cuda", "cpu" or "sim".

    The results of a call that `chooses_tokens` may part from PyTorch's for good, at a near tie.
    """

    name: str
    arguments: Any
    target: str
    call: Callable[[], Any] | None
    in_pytorch: Callable[[], Any] | None = None
    kernel: JITKernel | None = None
    chooses_tokens: bool = False

    @property
    def inputs(self) -> str:
        return shapes_text([each for each in pytree.tree_leaves(self.arguments) if isinstance(each, Tensor)])


def shapes_text(tensors: Sequence[Any], most: int = 6) -> str:
    """For tensors or views."""
    words = [f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in tensors]
    return ", ".join(words[:most] + [f"and {len(words) - most} more"] * (len(words) > most))


@contextmanager
def replaced(owner: type, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    original = vars(owner)[method]
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        setattr(owner, method, original)


def _inferring(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """It may write to tensors that were made in inference mode. Autocast is as it is now."""
    autocast = ambient.autocast()

    def call() -> Any:
        with torch.inference_mode(), autocast():
            return function(*args, **kwargs)

    return call


def _unaccelerated(call: Callable[[], Any]) -> Any:
    with replaced(Forward, "__call__", lambda forward, *args, **kwargs: forward.plain(*args, **kwargs)):
        return call()


def _kind(target: str) -> str:
    return target.split()[0]


def of_kernel(kernel: JITKernel, args: Sequence[Any] | None) -> Subject:
    call = None if args is None else _inferring(kernel, args, {})
    return Subject(kernel.program.name, args, _kind(kernel.target), call, kernel=kernel)


def of_engine(engine: Engine, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subject:
    plain = partial(_unaccelerated, _inferring(engine._function, args, kwargs))
    return Subject(engine.name, (args, kwargs), _kind(engine.report().target), _inferring(engine, args, kwargs), plain)


def of_generation(generate: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: str) -> Subject:
    """A streamer would print the text again on each call."""
    kwargs = {name: each for name, each in kwargs.items() if name != "streamer"}
    name, plain = f"{type(generate._model).__name__}.generate", _inferring(generate._plain, args, kwargs)
    call = _inferring(generate, args, kwargs)
    return Subject(name, (args, kwargs), _kind(target), call, partial(_unaccelerated, plain), chooses_tokens=True)


def of_training(graph: Any, args: Sequence[Any]) -> Subject:
    """One of Dynamo's graphs, forward and backward. It gives the gradients, of the loss if it has one."""
    given = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in args]
    wanted = [each for each in given if isinstance(each, Tensor) and each.requires_grad]
    autocast, weights = ambient.autocast(), list[Tensor]()

    def step(forward: Callable[..., Any]) -> Sequence[Any]:
        with torch.enable_grad(), autocast():
            results = [each for each in forward(*given) if isinstance(each, Tensor) and each.requires_grad]
        results = [each for each in results if not each.dim()] or results
        weights[:] = weights or map(torch.randn_like, results)
        return torch.autograd.grad(results, wanted, weights, allow_unused=True, materialize_grads=True)

    inputs = [each for each in args if not isinstance(each, torch.nn.Parameter)]
    target = _kind(graph.engines[0].report().target)
    return Subject("forward and backward", inputs, target, partial(step, graph.run), partial(step, graph.plain))


def of_loaded_engine(
    engine: LoadedEngine, args: Sequence[Any], kwargs: Mapping[str, Any], name: str = "a saved engine"
) -> Subject:
    return Subject(name, (args, kwargs), engine._device.type, _inferring(engine, args, kwargs))


def of_saved_engine(path: Path) -> list[Subject]:
    """For the shapes of the calls that it was made from. Integers are 0, which is a valid index, and masks are 1."""
    engine, found = load_engine(path), {}

    def made_up(name: str, view: View, shape: Sequence[int]) -> Tensor:
        supply = TensorSupplyType.Auto if view.dtype.is_floating_point else TensorSupplyType.Zero
        return random_tensor(shape, view.dtype, TensorSupplyType.One if "mask" in name else supply, str(engine._device))

    for plan in engine._plans:
        shapes = plan.example or [view.shape for view in plan.inputs]
        tensors = [*map(made_up, names_of(plan.arguments, len(shapes)), plan.inputs, shapes)]
        bound = BoundArguments(engine._signature, trees.decode(plan.arguments, tensors))
        subject = of_loaded_engine(engine, bound.args, bound.kwargs, path.name)
        found[subject.inputs] = subject
    return list(found.values())
