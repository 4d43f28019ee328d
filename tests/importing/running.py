"""Runs an imported model through the reference."""

from cudnn_compile import reference, spec


def run(imported, inputs, params=None):
    """The outputs in order, in their own types. Without `params`, they have the model's shapes too."""
    graph = spec.load(imported.document, params).typical
    results = reference.evaluate(graph, {**imported.weights, **inputs})
    typed = {name: reference.to_storage(results[name], graph.tensors[name].dtype) for name in imported.outputs}
    return [typed[name] if params else typed[name].reshape(dim) for name, dim in imported.outputs.items()]
