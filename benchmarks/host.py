"""The host's time for each way to call two small products: python -m benchmarks.host"""

import torch

import cudnn_compile
from benchmarks.timing import host_us
from cudnn_compile.dynamo import backend
from cudnn_compile.torch import custom_op

SIZE = 64


def products(a, b, c):
    return a @ b @ c


def main():
    nodes = [
        {"tag": "MATMUL", "inputs": {"A": "a", "B": "b"}, "outputs": {"C": "ab"}},
        {"tag": "MATMUL", "inputs": {"A": "ab", "B": "c"}, "outputs": {"C": "y"}},
    ]
    tensors = {name: {"dim": [SIZE, SIZE]} for name in "abc"}
    plan = cudnn_compile.compile({"io_data_type": "BFLOAT16", "tensors": tensors, "nodes": nodes, "outputs": ["y"]})
    a, b, c, y = (torch.randn(SIZE, SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    given, op = {"a": a, "b": b, "c": c, "y": y}, custom_op(plan)
    ours, traced_only = (torch.compile(products, backend=each) for each in (backend, "aot_eager"))
    calls = {
        "eager PyTorch": lambda: products(a, b, c),
        "plan(...)": lambda: plan(a=a, b=b, c=c),
        "execute": lambda: plan.execute(given),
        "a binding": plan.bind(given),
        "the custom op": lambda: op(a=a, b=b, c=c),
        "the custom op in torch.ops": lambda: op.overload(a, b, c),
        "torch.compile with this backend": lambda: ours(a, b, c),
        "torch.compile with aot_eager": lambda: traced_only(a, b, c),
    }
    print("| Call | Host time, µs |\n|---|--:|")
    for name, call in calls.items():
        call()
        print(f"| {name} | {host_us(call, batches=50):.1f} |")


if __name__ == "__main__":
    main()
