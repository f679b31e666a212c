"""Native stacks, folded to the frames that matter."""

import json

import pytest
from support import ROOT

import leakmagic
from leakmagic.blame import stacks
from leakmagic.libraries.torch import operators


@pytest.mark.parametrize(
    ("function", "plain"),
    [
        ("c10::Impl* at::(anonymous namespace)::resize<long>(c10::Ref<long>, bool) const", "at::resize"),
        ("Tree::walk()::{lambda(int)#1}::operator()(int) const [clone .cold]", "Tree::walk::operator"),
        (
            "<polars::Series as core::clone::Clone>::clone::h0123456789abcdef",
            "<polars::Series as core::clone::Clone>::clone",
        ),
        ("__GI___strdup", "strdup"),
        ("grow.constprop.0", "grow"),
        ("<unknown>", "?"),
    ],
)
def test_functions_lose_their_types(function, plain):
    assert stacks.plain_name(function) == plain


def test_stack_is_folded_to_its_ends_and_its_entry_point():
    inner = [(f"parse{n}", "/env/libxml.so.2") for n in range(7)]
    outer = [(f"wrap{n}", "/env/etree.so") for n in range(5)]
    noise = [("operator new(unsigned long)", "/lib/libstdc++.so.6"), ("xml_malloc", "/env/libxml.so.2")]

    frames = stacks.own_frames([*noise, *inner, *outer, ("PyObject_Call", "/bin/python3.12")])

    assert (frames, stacks.entry_point(frames)) == (inner + outer, "parse6")
    assert " ".join(one.function for one in stacks.folded(frames, ["parse6"])) == (
        "parse0 parse1 parse2 parse3 parse4 … parse6 … wrap2 wrap3 wrap4"
    )
    assert stacks.entry_point([("?", "/env/core.abi3.so")]) == "core.abi3.so"


def test_only_another_librarys_function_is_an_operators_own_loss():
    calls = ["at::native::mm", "at::_ops::mm::redispatch", "at::_ops::mm::call", "at::_ops::matmul::call"]

    assert operators.culprits(["mkl_inner", "mkl_entry", *calls]) == ["aten.mm", "mkl_entry"]
    assert operators.culprits(["c10::alloc_cpu", *calls]) == ["aten.mm"]
    assert operators.culprits(["H5Dread"]) == []


def test_native_stack_survives_a_round_trip(tmp_path):
    report = leakmagic.load(ROOT / "tests" / "reports" / "format1_native.json")
    data = report.to_dict()
    assert data["findings"][0]["native_stack"] == []
    data["findings"][0]["native_stack"] = [{"function": "f<b>", "library": "é.so"}]
    (tmp_path / "report.json").write_text(json.dumps(data), "utf-8")

    report = leakmagic.load(tmp_path / "report.json")

    assert report.to_dict() == data
    assert "f&lt;b&gt;  é.so" in report._repr_html_()
