"""A pass of `torch.compile` that gives layers with the same input, such as queries, keys and values, one launch."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

# The most weights that `merged_linear` takes.
_MAX_PARTS = 3


class MergeLinears(CustomGraphPass):
    """It sees the graph after autograd, where nothing is written in place and no gradient is left to derive."""

    def __call__(self, graph: fx.Graph) -> None:
        groups: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
        for node in graph.find_nodes(op="call_function", target=torch.ops.lowbit.linear.default):
            x, handle, rows, bias, activations, dtype = node.args
            # A bias that is computed may not exist yet where the first layer runs.
            if isinstance(handle, int) and isinstance(rows, int) and (bias is None or bias.op == "placeholder"):
                groups[x, activations, dtype].append(node)
        for nodes in groups.values():
            for first in range(0, len(nodes) - 1, _MAX_PARTS):
                _merge(graph, nodes[first : first + _MAX_PARTS])

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))


def _merge(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    x, _, _, _, activations, dtype = nodes[0].args
    _, handles, rows, biases, _, _ = map(list, zip(*(node.args for node in nodes), strict=True))
    with graph.inserting_before(nodes[0]):
        merged = _call(
            graph, torch.ops.lowbit.merged_linear.default, x, handles, sum(rows), biases, activations, False, dtype
        )
        start = 0
        for node, count in zip(nodes, rows, strict=True):
            node.replace_all_uses_with(_call(graph, torch.ops.aten.slice.Tensor, merged, -1, start, start + count))
            start += count
    for node in nodes:
        graph.erase_node(node)


def _call(graph: fx.Graph, op: Any, *arguments: Any) -> fx.Node:
    """A new node, with the fake tensor that tells later passes its shape and strides."""
    node = graph.call_function(op, arguments)
    fakes = fx.map_arg(arguments, lambda argument: argument.meta["val"])
    with fakes[0].fake_mode:
        node.meta["val"] = op(*fakes)
    return node


def register() -> None:
    """There is one place for such a pass. A program that has its own keeps it, and launches each layer alone."""
    if config.post_grad_custom_post_pass is None:
        config.post_grad_custom_post_pass = MergeLinears()
