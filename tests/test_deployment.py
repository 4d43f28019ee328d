"""The Python server of docs/deployment.md, on a small decoder."""

import numpy as np
import pytest
import yaml

import cudnn_compile
from cudnn_compile import reference, spec
from tests import emulator, models
from tests.test_docs import FENCE, ROOT
from tests.weights import save_shards

pytest.importorskip("torch")


def test_the_server_gives_the_likeliest_tokens_until_its_cache_is_full(libraries, machine, tmp_path, monkeypatch):
    document = yaml.safe_load(models.LLAMA.read_text())
    document["params"] |= {**models.SMALL_LLAMA, "LAYERS": 1, "CACHE": 8}
    weights = models.random_weights(spec.load(document))
    monkeypatch.chdir(tmp_path)
    cudnn_compile.compile({**document, "ranges": {"T": [1, 8]}}, effort="heuristic").save("plans/llama.plan")
    save_shards(tmp_path / "checkpoint", weights)

    (code,) = (block[4] for block in FENCE.finditer((ROOT / "docs/deployment.md").read_text()) if "server" in block[3])
    if emulator.is_plugged_in():
        from tests.torch_tensors import take_cpu_tensors_for_a_gpus

        take_cpu_tensors_for_a_gpus(monkeypatch)
        code = code.replace('"cuda"', '"cpu"')
    exec(code, server := {})

    for prompt, most_tokens, expected_count in (([3, 1, 4, 15, 9, 2], 100, 3), ([7, 30], 4, 4)):
        tokens = server["generate"](prompt, most_tokens)
        assert len(tokens) == expected_count
        whole = spec.load(document, {"T": len(prompt) + len(tokens) - 1})
        given = weights | models.empty_caches(whole) | {"ids": [prompt + tokens[:-1]], "start": [0]}
        for count, token in enumerate(tokens, len(prompt)):
            (logits,) = reference.evaluate(whole, {**given, "count": [count]})["logits"]
            assert logits[token] > logits.max() - 0.1 * np.std(logits)  # rounding may decide a near tie
