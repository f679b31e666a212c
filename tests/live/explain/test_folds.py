"""Repeated structure is drawn once, and opens."""

import sys

import pytest
from support import SHOWS_SAVED, has_torch, needs_torch

import leakmagic
from leakmagic.render import diagram

LAYERS = """
class Layer:
    def __init__(self, size): self.data = bytearray(size)
class Link:
    def __init__(self, rest): self.rest, self.data = rest, bytearray(5000)
kept = []
"""
HEADS = """
import torch
from torch import nn
trunk, gru = nn.Linear(32, 64), nn.GRU(16, 64)
heads = [nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 5)) for _ in range(20)]
def losses():
    hidden = trunk(torch.randn(64, 32))
    return [head(hidden).square().mean() for head in heads]
kept = []
"""


def graph_of(check, setup, stored):
    return check(setup, f"kept.append({stored})", "-n 4").findings[0]._graph


def titles(boxes):
    return [box.title for box in boxes]


@pytest.mark.mechanism
def test_siblings_fold_into_one_and_open_with_their_own_names_and_sizes(check, tmp_path):
    report = check(LAYERS, "kept.append({f'k{n}': Layer(10_000 * (n + 1)) for n in range(5)})", "-n 4")

    graph = report.findings[0]._graph
    (fold,) = graph.folds
    assert titles(graph.boxes) == ["kept", "dict", "Layer × 5", "bytearray"]
    size = "152 kB" if sys.version_info < (3, 11) else "151 kB"  # its instances' dicts are larger
    assert graph.boxes[fold.box].details == (f"together they hold {size}", "one of them is drawn")
    assert [arrow.label for arrow in fold.arrows if arrow.source == 1] == ["['k3']", "['k2']", "['k1']", "['k0']"]
    layers = [box for box in (fold.alone, *fold.boxes) if box.title == "Layer"]
    assert [box.details[-1][:8] for box in layers] == [f"holds {size}" for size in (50, 40, 30, 20, 10)]
    closed, opened = diagram.views(graph)
    assert [view.dot.count("bytearray") for view in (closed, opened)] == [1, 5]
    assert "×" not in opened.dot
    for suffix in ("svg", "json"):
        report.export(tmp_path / f"a.{suffix}")
    assert "Layer × 5" in (tmp_path / "a.svg").read_text("utf-8")
    assert leakmagic.load(tmp_path / "a.json") == report


@pytest.mark.mechanism
def test_a_pair_and_unlike_siblings_do_not_fold(check):
    graph = graph_of(check, LAYERS, "[Layer(9000), Layer(9000), Link(None), bytearray(9000)]")

    assert graph.folds == ()
    assert titles(graph.boxes).count("Layer") == 2


def test_open_fold_counts_the_members_that_it_has_no_room_for(check):
    (fold,) = graph_of(check, LAYERS, "[Layer(2000) for _ in range(100)]").folds

    assert (titles(fold.boxes).count("Layer"), fold.boxes[-1].title) == (31, "68 more")


@pytest.mark.mechanism
def test_chain_opens_some_links_further_and_counts_the_rest(check):
    graph = graph_of(check, LAYERS + "from functools import reduce", "reduce(lambda rest, _: Link(rest), range(40), 0)")

    (fold,) = graph.folds
    assert (graph.boxes[fold.box].title, fold.alone.title) == ("Link × 39", "Link")
    assert [title for title in titles(fold.boxes) if "Link" in title] == ["Link"] * 23 + ["Link × 15"]


@needs_torch
@pytest.mark.parametrize(
    ("stored", "folded"),
    [
        ("torch.stack(losses()).sum()", "MeanBackward0 × 20"),
        ("sum(losses())", "AddBackward0 × 19"),
        ("gru(torch.randn(30, 32, 16))[0].sum()", "AddBackward0 × 30"),
    ],
)
def test_heads_and_time_steps_are_drawn_once(check, stored, folded):
    graph = graph_of(check, HEADS, stored)

    assert graph.boxes[graph.folds[0].box].title == folded
    assert titles(graph.boxes).count("TanhBackward0") == 1
    assert graph.telling < 30
    opened = graph.folds[0].boxes
    if has_torch(SHOWS_SAVED):
        assert len(opened) > 30
    else:  # with no saved tensors to draw, every other member has room
        name, count = folded.split(" × ")
        assert titles(opened).count(name) == int(count) - 1
