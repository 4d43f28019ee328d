"""With `dynamic=True`, Dynamo takes every float for a variable, even a norm's epsilon, which no node can."""

from collections.abc import Hashable

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import Graph


class Floats:
    """Makes each a constant for as long as it has its first value, as it is by default."""

    def __init__(self) -> None:
        self._first_values: dict[Hashable, float] = {}
        self._fixed: set[str] = set()  # symbols

    def fix_unchanged(self, graph: Graph) -> None:
        """If the graph has any, this raises, and Dynamo traces again without them."""
        frame, unchanged = torch._guards.CompileContext.current_compile_id(), set()
        for node in graph.find_nodes(op="placeholder"):
            number = getattr(node.meta.get("example_value"), "item_memo", None)
            if isinstance(number, torch.SymFloat) and all(user.target == "item" for user in node.users):
                first = self._first_values.setdefault((frame and frame.frame_id, node.name), number.node.hint)
                if first == number.node.hint:
                    unchanged.add(str(number.node._expr))
        if new := unchanged - TensorifyState.force_specializations:
            self._fixed |= new
            TensorifyState.force_specializations |= new
            raise TensorifyScalarRestartAnalysis

    def release(self) -> None:
        """After a trace. Dynamo would keep them fixed in every later one."""
        TensorifyState.force_specializations -= self._fixed
        self._fixed.clear()
