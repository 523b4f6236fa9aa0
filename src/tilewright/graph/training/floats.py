"""Specialises floats early. Under `dynamic=True`, Dynamo makes a symbol of each, such as a norm's epsilon."""

from torch import SymFloat, fx

from tilewright.torch_private import TensorifyState


def specialise_pinned_floats(module: fx.GraphModule) -> None:
    """Writes in those that a guard has pinned already, and drops those that nothing reads.

    AOTAutograd would find them only at the end of its trace, and have Dynamo and itself start all over again.
    """
    for node in module.graph.find_nodes(op="call_method", target="item"):
        number = node.meta.get("example_value")
        if not isinstance(number, SymFloat) or node.all_input_nodes[0].op != "placeholder":
            continue
        symbol, value = number.node._expr, number.node.expr
        if symbol.is_Symbol and number.node.hint is not None and (value.is_number or not node.users):
            node.replace_all_uses_with(float(number.node.hint))
            module.graph.erase_node(node)
            TensorifyState.specialize(symbol.name)
