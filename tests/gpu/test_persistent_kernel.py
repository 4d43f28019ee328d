"""The persistent kernel where races, caches, CUDA graphs and other streams' kernels are real.

Each token overwrites the workspace with other values, so a stale read gives other bits than separate launches do.
"""

import pytest

from cudnn_compile import Plan, spec
from cudnn_compile.backends.generated.persistent.members import BLOCK_SHAPES
from cudnn_compile.pipeline import building
from cudnn_compile.tune import persistent
from tests import models
from tests.plans import build

pytestmark = pytest.mark.usefixtures("gpu")

DECODER = {"CACHE": 512, "VOCAB": 8192, "LAYERS": 6}  # SmolLM2's widths, and enough keys to be sliced
TOKENS = 300


@pytest.fixture(scope="module")
def whole():
    return spec.load(models.LLAMA, DECODER)


@pytest.fixture(scope="module", params=BLOCK_SHAPES, ids=str)
def content(request, whole, pools):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(persistent, "BLOCK_SHAPES", (request.param,))
        built = build(whole, pools, engines=["persistent"])
    assert built.has_runs, built.persistent
    return built


@pytest.fixture(scope="module")
def weights(whole, torch):
    arrays = models.random_weights(whole).items()
    return {name: torch.from_numpy(values.astype("float32")).cuda().bfloat16() for name, values in arrays}


class Generation:
    """Greedy decoding that never waits for the GPU. It keeps every step's logits."""

    def __init__(self, torch, content, weights, first_token):
        self.model = Plan(content).with_weights(weights)
        self.tensors = {}
        for name, tensor in self.model.tensors.items():
            own = torch.zeros(tensor.dim, dtype=getattr(torch, tensor.dtype.array_name), device="cuda")
            self.tensors[name] = self.tensors[tensor.alias] if tensor.alias else own
        self.tensors["ids"].fill_(first_token)
        self.tensors["count"].fill_(1)
        self.workspace = torch.empty(self.model.workspace_bytes, dtype=torch.uint8, device="cuda")
        self.launch = self.model.bind(self.tensors, workspace=self.workspace)
        self.logits = []

    def step(self, launch=None):
        self.workspace.random_()
        (launch or self.launch)()
        self.logits.append(self.tensors["logits"].clone())
        self.tensors["ids"].copy_(self.tensors["next_ids"])
        self.tensors["start"].add_(1)


def assert_as_separate_launches(torch, generation, content, weights, first_token):
    torch.cuda.synchronize()
    separate = Generation(torch, content.separately, weights, first_token)
    for _ in generation.logits:
        separate.step()
    found, expected = torch.stack(generation.logits), torch.stack(separate.logits)
    assert expected.isfinite().all() and torch.equal(found, expected)


def test_it_gives_the_bits_of_separate_launches_on_any_workspace(content, weights, torch):
    generation = Generation(torch, content, weights, 1)
    for _ in range(TOKENS):
        generation.step()
    assert_as_separate_launches(torch, generation, content, weights, 1)


def test_it_can_be_replayed_from_a_cuda_graph(content, weights, torch):
    generation = Generation(torch, content, weights, 2)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        generation.launch()
    for _ in range(TOKENS):
        generation.step(captured.replay)
    assert_as_separate_launches(torch, generation, content, weights, 2)


def test_two_run_at_once_beside_kernels_that_hold_multiprocessors(content, weights, torch):
    """Each would fill the GPU, so neither has all its blocks running."""
    generations = [Generation(torch, content, weights, token) for token in (3, 4)]
    streams, busy = [torch.cuda.Stream() for _ in generations], [torch.cuda.Stream() for _ in range(8)]
    square = torch.randn(2048, 2048, device="cuda")
    torch.cuda.synchronize()
    for stream in busy[1:]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000_000)
    for _ in range(TOKENS):
        with torch.cuda.stream(busy[0]):
            square @ square
        for generation, stream in zip(generations, streams, strict=True):
            with torch.cuda.stream(stream):
                generation.step()
    for generation, token in zip(generations, (3, 4), strict=True):
        assert_as_separate_launches(torch, generation, content, weights, token)


@pytest.mark.parametrize("params", [{}, {"B": 8}, {"T": 4}, {"D": 128, "HEADS": 6}], ids=str)
def test_every_configuration_is_right_and_is_timed(params, pools):
    tuned = build(spec.load(models.LLAMA, DECODER | params), pools, "default", engines=["persistent"])
    assert tuned.has_runs and all(trial.time_us for trial in tuned.persistent.trials), tuned.persistent.trials
    assert building.find_fault(tuned, pools) is None
    total, _ = building.measure(tuned, pools)
    assert total > 0


def test_a_decoder_through_torch_compile(torch):
    from tests.dynamo.checking import assert_decodes_in_the_persistent_kernel
    from tests.dynamo.test_inference import Decoder

    torch.compiler.reset()
    assert_decodes_in_the_persistent_kernel(Decoder().cuda(), "cuda")
