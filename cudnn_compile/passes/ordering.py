"""The order of a graph's regions: one that frees more memory than it takes runs as early as it can.

A backward pass that is written in the order of its outputs has all its weight gradients last. Each then runs right
after the gradient that it reads, which is still in L2 and need not be kept.
"""

from collections import defaultdict

from cudnn_compile.ir import Graph, Role, Tensor
from cudnn_compile.passes.assembly import owners


def _memory(graph: Graph, region: Graph, role: Role) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in owners(graph, (each.name for each in region.having(role)))}


def freeing_first(graph: Graph, regions: list[Graph]) -> list[Graph]:
    """A region's key is that of the one it must follow, and then its own number. Any other keeps its place."""
    reads, writes = ([_memory(graph, region, role) for region in regions] for role in ("input", "output"))
    last_reader = {name: number for number, read in enumerate(reads) for name in read}
    last_read: dict[str, tuple[int, ...]] = defaultdict(tuple)  # the key of the latest region so far that reads it
    last_write: dict[str, tuple[int, ...]] = defaultdict(tuple)
    keys: list[tuple[int, ...]] = []
    for number, (read, written) in enumerate(zip(reads, writes, strict=True)):
        temporaries = [tensor for tensor in read.values() if tensor.role == "virtual" and not tensor.weight]
        freed = sum(tensor.nbytes for tensor in temporaries if last_reader[tensor.name] == number)
        taken = sum(tensor.nbytes for tensor in written.values() if tensor.role == "virtual")
        is_last = all(name not in last_reader for name in written)  # so it lengthens no other tensor's life
        key: tuple[int, ...] = (number,)
        if temporaries and (freed > taken or is_last):
            overwritten = [*written, *(tensor.alias for tensor in written.values() if tensor.alias)]
            earlier = [*(last_write[name] for name in (*read, *written)), *(last_read[name] for name in overwritten)]
            key = (*max(earlier), number)
        keys.append(key)
        last_read.update({name: max(last_read[name], key) for name in read})
        last_write.update({name: max(last_write[name], key) for name in written})
    return [regions[number] for number in sorted(range(len(regions)), key=keys.__getitem__)]
