"""Graphs and plans as a page, as Mermaid and as DOT."""

import html
import re
import shutil
import subprocess
from collections import defaultdict
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import __version__, spec
from cudnn_compile.cli import main, plans
from cudnn_compile.cli.drawing.diagrams import dot, mermaid
from cudnn_compile.cli.drawing.layout import lay_out
from cudnn_compile.cli.drawing.page import page
from cudnn_compile.cli.drawing.picture import picture
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.steps import Step, Trial, Workspace

GRAPH = Path(__file__).parents[1] / "graphs/matmul_bias_gelu.yaml"
AWKWARD = ['"><script>x</script>', "a\\N&amp;\\", "`_b_` *c* #35; $$d$$", "é中]) --> |e|"]


def sums(operands, names=None):
    """Node i adds two of the tensors 0 to i, which makes tensor i + 1."""
    names = names or [f"t{i}" for i in range(len(operands) + 1)]
    nodes = [
        {"tag": "POINTWISE", "mode": "ADD", "name": name, "inputs": {"IN_0": names[a], "IN_1": names[b]}}
        | {"outputs": {"OUT_0": name}}
        for name, (a, b) in zip(names[1:], operands, strict=True)
    ]
    tensors = {names[0]: {"dim": [4]}}
    return spec.load({"io_data_type": "HALF", "tensors": tensors, "nodes": nodes, "outputs": names[-1:]})


def plan_of(graph, *steps):
    tensors, document = tuple(graph.having("input", "output")), spec.to_document(graph)
    libraries = {"cudnn_compile": __version__}
    return plan_file.PlanFile(
        graph.name, document, {}, {}, "a GPU", "9.19.0", libraries, True, True, 9.0, tensors, steps, Workspace(0, {})
    )


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.attributes = set(), [], defaultdict(list)
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, value in attributes:
            self.attributes[name].append(value)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def inspect(tmp_path):
    lost = Trial("cudnn:4", 30.0, "it was slower"), Trial("cudnn:0", None, "it was wrong")
    first = Step("cudnn", "cudnn:7", ("matmul_1", "pointwise_1"), (), True, 10.0, 20.0, lost)
    second = Step("generated", "map", ("pointwise_1", "pointwise_2"), (), True, 4.0, 5.0)
    plan_file.write(plan_of(spec.load(GRAPH), first, second), tmp_path / "a.plan")
    return lambda kind: CliRunner().invoke(main, ["inspect", str(tmp_path / "a.plan"), "--format", kind]).stdout


def test_the_page_has_tensors_times_floors_and_losers(inspect):
    shown = Page(inspect("html"))
    tensors = {"c: FLOAT [1, 8192, 4096]", "BFLOAT16 [1, 1, 4096]", "[4194304, 1, 1024]"}
    assert tensors | {"GELU_FWD", "20.0 µs", "25.0 µs", "cudnn:4", "30.0 µs", "it was wrong"} <= set(shown.texts)
    assert any("floor 10.0 µs · 50%" in text for text in shown.texts)
    widths = [style for style in shown.attributes["style"] if style.startswith("width")]
    assert widths == ["width:100.0%", "width:50.0%", "width:25.0%", "width:20.0%"]


def test_the_page_refers_only_to_itself(inspect):
    text = inspect("html")
    shown = Page(text)
    assert set(shown.attributes["href"]) == {f"#{name}" for name in shown.attributes["id"]}
    assert not re.search(r"//|url\(|@import|src=|<script|<link", text)


def test_diagrams_of_a_plan_are_coloured_by_step(inspect):
    assert len(set(re.findall(r"fill:(#\w+)", inspect("mermaid")))) == 2
    assert len(set(re.findall(r'fillcolor="(#\w+)', inspect("dot")))) == 2
    assert "step 1, 2" in inspect("dot")


@pytest.mark.parametrize(("kind", "arrow"), [("mermaid", "-->"), ("dot", "->")])
def test_infer_draws_a_graph(kind, arrow):
    text = CliRunner().invoke(main, ["infer", str(GRAPH), "--format", kind]).stdout
    assert text.count(arrow) == 6 and "z: FLOAT [1, 8192, 4096]" in text.replace("#58;", ":") and "step" not in text


@pytest.fixture
def awkward():
    return sums([(0, 0), (1, 0), (2, 1)], AWKWARD)


def test_names_stay_text_on_the_page(awkward):
    step = Step("cudnn", AWKWARD[0], tuple(AWKWARD[1:]), (), trials=(Trial(AWKWARD[0], None, AWKWARD[0]),))
    shown = Page(page(plan_of(awkward, step), picture(awkward, [step])))
    assert set(AWKWARD) <= set(shown.texts) and "script" not in shown.tags


def test_names_stay_text_in_mermaid(awkward):
    lines = {line for label in re.findall('"(.*)"', mermaid(picture(awkward))) for line in label.split("<br>")}
    assert not set("".join(lines)) & set('"<>`*$&\\|')
    assert set(AWKWARD) <= {html.unescape(line.replace("#", "&#")) for line in lines}


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_graphviz(awkward):
    drawn = subprocess.check_output(["dot", "-Tsvg"], input=dot(picture(awkward)).encode())
    assert set(AWKWARD) <= set(ElementTree.fromstring(drawn).itertext())


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40)), min_size=1, max_size=60))
def test_boxes_never_overlap_and_arrows_go_down_row_by_row(distances):
    drawn = picture(sums([(max(0, i - near), max(0, i - far)) for i, (near, far) in enumerate(distances)]))
    cells, routes, width, height = lay_out(drawn)
    for left, right in pairwise(sorted(cells, key=lambda cell: (cell.row, cell.x))):
        assert left.row < right.row or left.x + left.width / 2 < right.x - right.width / 2
    assert all(c.width / 2 < c.x < width - c.width / 2 and 0 < c.y < height - c.height for c in cells)
    assert [arrow for arrow, _ in routes] == drawn.arrows
    for arrow, route in routes:
        assert route[-1].box is drawn.boxes[arrow.target]
        assert route[0].box is drawn.boxes[arrow.source] or route[0].box.lines[0] == arrow.tensor
        assert all(b.row == a.row + 1 and b.y > a.y + a.height for a, b in pairwise(route))


def test_a_long_graph_with_far_arrows_stays_small_and_narrow():
    cells, _, width, _ = lay_out(picture(sums([(i, i // 2) for i in range(2000)])))
    assert len(cells) < 3 * 2000 and width < 1000


@pytest.mark.parametrize(
    ("cudnn_trials", "shown"),
    [
        (
            [Trial("cudnn:1", lost="wrong"), Trial("cudnn:2", 30.0, "slower"), Trial("cudnn:3", 20.0, "slower")],
            "beat cudnn:3: 20.0 us, slower",
        ),
        ([Trial("cudnn", lost="it has no engine for it")], "beat cudnn: it has no engine for it"),
    ],
)
def test_cudnns_best_trial_is_shown_however_many_others_lost(cudnn_trials, shown):
    graph = sums([(0, 0)])
    others = [Trial(f"map {number}", 11.0 + number, "slower") for number in range(6)]
    plan = plan_of(graph, Step("generated", "map", ("t1",), (), time_us=10.0, trials=(*others, *cudnn_trials)))
    text = plans.to_text(plan, everything=False)
    assert shown in text and text.count("beat ") == 5 and f"and {len(cudnn_trials) + 1} more" in text
    assert plans.to_text(plan, everything=True).count(shown) == 1
    before_the_folded_list = page(plan, picture(graph, plan.steps)).partition("<details")[0]
    assert shown.replace(" us", " µs") in before_the_folded_list
