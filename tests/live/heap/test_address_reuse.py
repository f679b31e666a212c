"""Addresses that are used again mislead no check, since none is compared between snapshots."""

import numpy as np
import pytest
from support import SHOWS_SAVED, needs_torch

import leakmagic


@pytest.mark.mechanism
def test_holder_is_found_among_many_like_it():
    rows = [np.full(1, None) for _ in range(16_884)]
    rows[-7][0] = []

    report = leakmagic.check(lambda: rows[-7][0].append(bytes(3000)), runs=5)

    assert report.findings[0].path == "rows[16877][0][-1]"


# torch makes the Python object for a storage, a gradient or a saved tensor when it is first asked for it. After one run
# so many old ones die that those made for us take their addresses.
DYING_WRAPPERS = """
    import torch
    weight, runs = torch.ones(1, requires_grad=True), 0
    leaves = [torch.zeros(1, requires_grad=True) for _ in range(5000)]
    nodes = [leaf.view(1).grad_fn.next_functions[0][0] for leaf in leaves]
    def with_gradient(size):
        leaf = torch.zeros(size, requires_grad=True)
        leaf.sum().backward()
        return leaf
"""


@needs_torch
@pytest.mark.parametrize(
    ("make", "path", "bytes_per_element"),
    [
        ("torch.zeros({})", "kept", 4),
        ("with_gradient({})", "kept", 8),
        pytest.param("(weight * torch.zeros({})).relu().sum()", "kept.grad_fn", 8, marks=needs_torch(SHOWS_SAVED)),
        ("with_gradient({}).sum()", "kept.grad_fn", 8),
    ],
    ids=["storage", "gradient", "saved tensor", "leaf's node"],
)
def test_tensor_is_weighed_whole_when_its_parts_take_dead_ones_addresses(check, make, path, bytes_per_element):
    cell = f"runs += 1\nkept = {make}\nif runs == 7: del nodes[::2], leaves[::2]"

    report = check(DYING_WRAPPERS, cell.format("4096 * runs"), "-n 9")

    assert (report.verdict, [finding.path for finding in report.findings]) == ("leak", [path])
    assert report.bytes_per_run == pytest.approx(4096 * bytes_per_element, rel=0.01)
    assert check(DYING_WRAPPERS, cell.format("4096"), "-n 9").verdict == "clean"


@pytest.mark.mechanism
@needs_torch(SHOWS_SAVED)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradient_that_takes_a_dead_ones_address_is_found(check):
    cell = """
        runs, weight.grad = runs + 1, None
        (weight * torch.ones({})).square().sum().backward(create_graph=True)
        if runs == 3: del nodes[::2], leaves[::2]
    """

    report = check(DYING_WRAPPERS, cell.format("4096 * runs"), "-n 5")

    assert [finding.path for finding in report.findings] == ["weight.grad.grad_fn"]
    assert check(DYING_WRAPPERS, cell.format("4096"), "-n 5").verdict == "clean"


@needs_torch
def test_heaviest_lost_object_is_shown_when_its_storage_takes_a_dead_ones_address(check):
    setup = DYING_WRAPPERS + "    from ctypes import py_object, pythonapi"
    cell = """
        runs += 1
        {0}(py_object(torch.zeros(8192)))
        {0}(py_object([bytes(31_000)]))
        if runs == 11: del nodes[::2], leaves[::2]
    """

    report = check(setup, cell.format("pythonapi.Py_IncRef"), "-n 9")

    assert "each run leaves one Tensor that no Python object holds" in str(report)
    assert check(setup, cell.format("id"), "-n 9").verdict == "clean"
