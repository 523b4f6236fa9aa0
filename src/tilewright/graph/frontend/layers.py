"""Which submodule an operator belongs to, by its name in `named_modules()`. That is for people, and decides nothing."""

import linecache
import re
import sys
from types import FrameType

from torch import fx, nn

from tilewright.torch_private import module_call_code

_DYNAMOS_OWN = ("getattr", "_modules", "_module", "_orig_mod")


def layer_of(node: fx.Node) -> str:
    """For a node of ours, of Dynamo's, of an export's, or of either half of a training step."""
    stack = node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack")
    if not stack:
        return str(node.meta.get("layer", ""))
    path = re.sub(r"\b[LG]\['\w+'\]", "", str(next(reversed(stack.values()))[0]))  # Dynamo's start at a variable.
    return ".".join(word for word in re.findall(r"\w+", path) if word not in _DYNAMOS_OWN)


class Layers:
    """Those of a module that is being traced."""

    def __init__(self, root: object) -> None:
        modules = root.named_modules() if isinstance(root, nn.Module) else ()
        self._names = {id(module): name for name, module in modules}
        self._nodes: dict[int, dict[str, fx.Node]] = {}

    def current(self) -> str:
        """The innermost one that is running on this thread."""
        frame: FrameType | None = sys._getframe()
        generated: FrameType | None = None
        while frame is not None:
            if frame.f_code.co_filename.startswith("<eval_with_key>"):
                generated = frame
            elif frame.f_code is module_call_code and id(module := frame.f_locals["self"]) in self._names:
                is_graph = isinstance(module, fx.GraphModule)
                return self._in_graph(module, generated) if generated and is_graph else self._names[id(module)]
            frame = frame.f_back
        return ""

    def _in_graph(self, module: fx.GraphModule, frame: FrameType) -> str:
        """Each line of a graph's code begins with the name of its node."""
        if id(module) not in self._nodes:
            self._nodes[id(module)] = {node.name: node for node in module.graph.nodes}
        words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, frame.f_lineno)[:200])
        node = self._nodes[id(module)].get(words[0]) if words else None
        return "" if node is None else layer_of(node)
