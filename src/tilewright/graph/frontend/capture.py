"""Traces a call, and finds its guards and its side effects. The user's objects are left as they were."""

import logging
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, fx

from tilewright.errors import ProgramError, Span, TilewrightError
from tilewright.executor.arguments import Argument, Call, Returned, parts_of
from tilewright.graph.frontend import ambient
from tilewright.graph.frontend.aliases import fake_memory, find_sources, may_be_an_input, memory_of, written_memory
from tilewright.graph.frontend.experts_lookup import install_experts_lookup
from tilewright.graph.frontend.functionalize import functionalized
from tilewright.graph.frontend.fx_graph import Trace
from tilewright.graph.frontend.implied_masks import observe_implied_masks
from tilewright.graph.frontend.layouts import Form
from tilewright.graph.frontend.outline import TRACED, HostSize, Outline, Source, Symbols, holds, values_at
from tilewright.graph.frontend.python_numbers import STAND_INS
from tilewright.graph.frontend.python_reads import PythonReads
from tilewright.graph.frontend.recorder import NeedsGradients, Recorder
from tilewright.graph.frontend.standalone import as_updates, replacements
from tilewright.graph.frontend.symbols import SYMBOLIC
from tilewright.guards import Change, Guards, NeedsConstants, Obstacle, Part, Watch, paused, users_line
from tilewright.ir.locks import fork_safe
from tilewright.ir.size import Size, SymbolicSize, example, host_expr
from tilewright.torch_private import FakeTensor

# A trace's side effects are there until it undoes them, and no other trace may take them for the user's.
TRACING_LOCK = fork_safe(threading.RLock())
_ATTEMPTS = 3
log = logging.getLogger("tilewright")

Door: TypeAlias = Literal["engine", "drop-in", "file"]
"""Whom a trace is for.

- engine: results are tensors of their own, and there are no gradients.
- drop-in: results share memory as they do in PyTorch, and a call that needs gradients is refused.
- file: as for an engine, but there is no Python object to have a side effect on.
"""


class Refusal(ProgramError):
    """The call is not one pure graph. With `guards`, that stays so while they hold."""

    guards: Guards | None = None
    reason = ""

    @classmethod
    def of(cls, owner: object, reason: str, span: Span | None, help: str, guards: Guards | None) -> "Refusal":
        found = cls(f"{type(owner).__name__} cannot be compiled, because {reason}", span, help=help)
        found.reason, found.guards = reason, guards
        return found

    def bare(self) -> "Refusal":
        """A copy to keep, with no traceback or cause, which would hold the call's tensors."""
        found = type(self)(self.message, self.span, help=self.help)
        found.reason = self.reason
        return found


class GradientsNeeded(Refusal):
    pass


@dataclass(frozen=True)
class Contract:
    """What must hold for a trace to stand for a call, and what must be done besides running it.

    `carried` are tensors of the module's or inside the arguments that follow the call's own as inputs, since they are
    other tensors on each call, or lie elsewhere. `shared` has the part, if any, that each of the call's tensors is.
    `layouts` are those tensors' strides, if they matter. With `reads_offsets`, their offsets must be 0 too.
    """

    guards: Guards
    outline: Outline
    sources: Sequence[Source] | None
    carried: Sequence[Part]
    shared: Sequence[Part | None]
    layouts: Sequence[tuple[HostSize, ...]] | None
    has_effects: bool
    logged: Sequence[tuple[logging.Logger, int, str]]
    reads_strides: bool
    reads_offsets: bool
    may_compare: bool

    def fits_layouts(self, tensors: Sequence[Tensor], symbols: Symbols) -> bool:
        if self.layouts is None:
            return True
        expected = {strides: values_at(strides, symbols) for strides in set(self.layouts)}  # A cache's are all alike.
        return all(
            tensor.stride() == expected[strides] and not (self.reads_offsets and tensor.storage_offset())
            for tensor, strides in zip(tensors, self.layouts, strict=True)
        )


@dataclass(frozen=True)
class Capture:
    """`weights` has the part of each tensor in the trace's state, by the tensor's identity."""

    trace: Trace
    contract: Contract
    weights: dict[int, Part]


@dataclass
class _Run:
    """One run of the function. Its `changes` stay in place until they are undone."""

    watch: Watch
    reads: PythonReads
    inputs: list[fx.Node] = field(default_factory=list)
    changes: list[tuple[Change, Change]] = field(default_factory=list)
    undoings: list[Callable[[], None]] = field(default_factory=list)
    is_disturbed: bool = False
    tensors: list[Tensor] = field(default_factory=list)
    returned: Any = None
    parts: list[Any] = field(default_factory=list)


def capture(
    owner: object,
    function: Callable[..., Any],
    call: Call,
    device: torch.device,
    door: Door,
    opaque: Collection[object] = (),
    shapes: Sequence[Sequence[Size]] | None = None,
) -> Capture:
    """Traces `function`, which is the module `owner` or works on it. What is inside the `opaque` objects may change.

    `shapes` stand for those of the call's tensors. If the code cannot take symbolic sizes, it gets their examples.
    """
    given = [tuple(each) for each in ([x.shape for x in call.tensors] if shapes is None else shapes)]
    tracer = partial(_Tracer, owner, function, call, device, door, opaque)
    try:
        return _captured(owner, call, partial(tracer, given))
    except NeedsConstants as obstacle:
        log.info("%s is traced for one shape, because %s", type(owner).__name__, obstacle.reason)
    return _captured(owner, call, partial(tracer, [tuple(map(example, each)) for each in given]))


def _captured(owner: object, call: Call, new_tracer: Callable[[Collection[int]], "_Tracer"]) -> Capture:
    shared: set[int] = set()
    with TRACING_LOCK:
        install_experts_lookup()
        observe_implied_masks()
        for _ in range(_ATTEMPTS):
            tracer = new_tracer(shared)
            try:
                found = tracer.capture()
            except (Obstacle, Exception) as error:
                raise tracer.refusal(error) from (error if isinstance(error, Exception) else None)
            finally:
                for undo in (undo for run in reversed(tracer.runs) for undo in run.undoings):
                    undo()
            newly_shared = {k for k, tensor in enumerate(call.tensors) if tracer.runs[0].watch.find(tensor)} - shared
            if not (newly_shared or tracer.runs[0].is_disturbed):
                found.contract.guards.forget_arguments()
                return found
            shared |= newly_shared
    raise Refusal(f"{type(owner).__name__} cannot be compiled, because another thread keeps changing it")


class _Tracer:
    def __init__(
        self,
        owner: object,
        function: Callable[..., Any],
        call: Call,
        device: torch.device,
        door: Door,
        opaque: Collection[object],
        shapes: Sequence[tuple[Size, ...]],
        shared: Collection[int],
    ) -> None:
        self.runs: list[_Run] = []
        self._owner, self._function, self._call, self._device, self._door = owner, function, call, device, door
        self._opaque, self._shapes, self._shared = opaque, shapes, shared
        self._env: Any = next((x.env for shape in shapes for x in shape if isinstance(x, SymbolicSize)), None)
        self._recorder = Recorder(owner, sees_gradients=door == "drop-in")

    def refusal(self, error: BaseException) -> Refusal | NeedsConstants:
        # The watch has the first thing that went wrong, of which an error may be only the outcome.
        first = (self.runs and self.runs[-1].watch.obstacle) or error
        if isinstance(first, NeedsConstants):
            return first
        if self._env is not None and not isinstance(first, Obstacle | MemoryError | torch.OutOfMemoryError):
            return NeedsConstants(f"tracing it with symbolic sizes raised {first!r:.300}")
        if isinstance(error, Obstacle):
            reason, span, help = error.reason, error.span, error.help
        elif isinstance(error, TilewrightError):
            reason, span, help = error.message, error.span, error.help
        else:
            first_line = str(error).strip().partition("\n")[0][:300]
            reason, span, help = f"tracing it raised {type(error).__name__}: {first_line}", _line_of(error), ""
        kind = GradientsNeeded if isinstance(error, NeedsGradients) else Refusal
        guards = None
        if self.runs and not isinstance(error, MemoryError | torch.OutOfMemoryError):
            # It must outlast the changes that the call goes on to make in PyTorch.
            guards = self.runs[0].watch.guards([change for change, _ in self.runs[0].changes])
            guards.forget_arguments()
        return kind.of(self._owner, reason, span, help, guards)

    def _run(self) -> _Run:
        recorder, call = self._recorder, self._call
        roots, stand_ins = (self._owner, self._function), self._env and STAND_INS
        watch = recorder.watch = Watch(
            roots, call.objects, strict=True, stand_ins=stand_ins, opaque=self._opaque, around=recorder.surroundings()
        )
        self.runs.append(run := _Run(watch, PythonReads(recorder)))
        earlier, given = len(recorder.inputs), dict[int, Tensor]()
        for position, tensor in enumerate(call.tensors):
            # Of a tensor that is given twice, the second placeholder stays unused.
            is_state_too = position in self._shared and id(tensor) not in given
            given.setdefault(id(tensor), recorder.input(tensor, self._shapes[position], is_state_too=is_state_too))
        run.inputs = list(recorder.inputs)[earlier:]
        traced = call.with_tensors([given[id(tensor)] for tensor in call.tensors])

        def called(*args: Any, **kwargs: Any) -> Any:
            run.parts = paused(lambda: parts_of(call.signature.bind(*args, **kwargs).arguments))
            return self._function(*args, **kwargs)

        try:
            with ambient.restored() as switches, recorder.recording(), run.reads:
                run.returned = watch.run(partial(traced.apply, called))
        finally:
            run.changes, run.is_disturbed = watch.changes(partial(holds, TRACED, watch=watch))
            run.undoings = [partial(undoing.apply, undoing.part.value) for _, undoing in run.changes]
            watch.forget_traced(partial(holds, TRACED, watch=watch))
            states = watch.restore_states()
        for part in states:
            assert part.kind is not None
            watch.stop(
                "it draws a random number in Python" if part.kind.is_generator else f"it writes {part.describe()}"
            )
        for name in switches:
            watch.stop(f"it changes {name}")
        return run

    def capture(self) -> Capture:
        recorder, run, is_for_file = self._recorder, self._run(), self._door == "file"
        effects = [] if is_for_file else [change for change, _ in run.changes]
        given = {id(x): Argument(k) for k, x in enumerate(run.parts) if isinstance(x, list | dict) and not is_for_file}
        outline = Outline(Returned.of(run.returned, effects), run.tensors, run.watch, given)
        if keeps_aliases := self._door == "drop-in" or bool(effects):
            results, sources = find_sources(recorder, run.inputs, run.tensors)
        else:
            results, sources = list(map(recorder.node, run.tensors)), None
        self._check(run)
        layouts = self._layouts(run, keeps_aliases=keeps_aliases)

        # A second run adds to the graph and to the state, so this notes where they end.
        state, literals, nodes = dict(recorder.state), dict(recorder.literals), set(recorder.graph.nodes)
        updates, logged = self._settle(run, results) if run.changes or run.watch.logged else ({}, [])
        for node in [node for node in reversed(recorder.graph.nodes) if node not in nodes]:
            recorder.graph.erase_node(node)

        guards = run.watch.guards()
        carried = self._carried(run, state, guards)
        weights = {node: part for node, part in state.items() if node not in carried}
        tensors = {node: (part.path or "constant", part.value) for node, part in weights.items()}
        tensors |= {node: (f"constant{number}", tensor) for number, (node, tensor) in enumerate(literals.items())}
        contract = Contract(
            guards=guards,
            outline=outline,
            sources=sources,
            carried=list(carried.values()),
            shared=[run.watch.find(tensor) for tensor in self._call.tensors],
            layouts=layouts,
            has_effects=bool(effects),
            logged=logged,
            reads_strides=run.reads.reads_strides,
            reads_offsets=run.reads.reads_offsets,
            may_compare=run.watch.may_compare,
        )
        trace = functionalized(
            Trace(recorder.graph, [*run.inputs, *carried], tensors, results, updates, recorder.fakes, self._env)
        )
        return Capture(trace, contract, {id(part.value): part for part in weights.values()})

    def _check(self, run: _Run) -> None:
        recorder, written = self._recorder, written_memory(self._recorder.graph)
        recorder.check_tags(run.tensors)
        recorder.check_gradients([each for each in run.tensors if not recorder.is_outside(each)])
        if any(part.content is not None and memory_of(node) & written for node, part in recorder.state.items()):
            run.watch.stop("it both updates a tensor and reads it as Python numbers")

    def _carried(self, run: _Run, state: dict[fx.Node, Part], guards: Guards) -> dict[fx.Node, Part]:
        """The tensors that were there before, and yet cannot be read where they lie on every call."""
        replaced = {id(old) for old, new in replacements(run.changes) if old is not new}

        def moves(tensor: Tensor) -> bool:
            return self._door != "file" and (id(tensor) in replaced or tensor.device != self._device)

        return {node: part for node, part in state.items() if guards.is_passing(part) or moves(part.value)}

    def _settle(self, first: _Run, results: Sequence[fx.Node]) -> tuple[dict[fx.Node, fx.Node], list[Any]]:
        """Runs the function again, on the state that it left. That run must leave the state fit for its own trace.

        Gives the in-place updates that stand for the side effects in a file, and the messages that every call logs.
        """
        recorder = self._recorder
        after = {node: recorder.node(part.value) for node, part in recorder.state.items()}
        second = self._run()
        guards = second.watch.guards()
        guards.any_tensor = FakeTensor
        if guards.match(self._call.objects) is None:
            if holds(SYMBOLIC, [[*x.attributes.values(), *(x.items or ())] for x, _ in first.changes], first.watch):
                first.watch.needs_constants(f"it changes {guards.difference}")
            first.watch.stop(
                f"it changes {guards.difference} on every call, so that no plan would serve twice",
                help="keep such state in a tensor of one shape, or use tw.accelerate, which compiles submodules",
            )
        for logger, level, message in first.watch.logged:
            if (logger, level, message) not in second.watch.logged:
                logger.log(level, message)
        if self._door != "file":
            return {}, second.watch.logged
        Outline(Returned.of(second.returned, []), second.tensors, second.watch)
        runs = (first.inputs, results, first.changes), (second.inputs, second.tensors, second.changes)
        return as_updates(recorder, after, *runs), []

    def _layouts(self, run: _Run, *, keeps_aliases: bool) -> list[tuple[HostSize, ...]] | None:
        """Strides decide whether `contiguous` or `reshape` copies, and so whether a write or an alias gets through."""
        recorder, tensors, reads = self._recorder, self._call.tensors, run.reads
        held = (part.value for part in recorder.state.values())
        if reads.reads_offsets and any(each.storage_offset() for each in (*tensors, *held)):
            run.watch.stop("it works with the offset of a tensor that does not start where its memory does")
        may_be = partial(may_be_an_input, recorder.graph, run.inputs)
        # A drop-in plan serves one order of the axes, so other strides only add gaps, which spare no copy.
        is_shown = keeps_aliases and may_be(fake_memory(run.tensors), or_copy=self._door != "drop-in")
        if not (reads.reads_strides or is_shown or may_be(written_memory(recorder.graph), or_copy=True)):
            return None
        if self._env is None and self._shapes == [each.shape for each in tensors]:
            return [each.stride() for each in tensors]
        if self._env is not None and not all(map(recorder.lies_as_traced, run.inputs)):
            run.watch.needs_constants("it depends on the strides of an input that has gaps")
        return [tuple(map(host_expr, Form.of(node.meta["val"]).strides)) for node in run.inputs]


def _line_of(error: BaseException) -> Span | None:
    entry, span = error.__traceback__, None
    while entry is not None:
        if (line := users_line(entry.tb_frame)) and line.file == entry.tb_frame.f_code.co_filename:
            span = Span(line.file, entry.tb_lineno)
        entry = entry.tb_next
    return span
