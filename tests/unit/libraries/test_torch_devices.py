"""The counters of torch's device allocators, read from a stand-in for torch."""

from types import SimpleNamespace

import pytest

from leakmagic.libraries.torch import devices

MB, GB = 2**20, 2**30


def stand_in(kind="cuda", has_mps=False, **stats):
    counts = {f"{name}_bytes": {"all": {"current": size, "peak": size}} for name, size in stats.items()}
    api = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        memory_stats_as_nested_dict=lambda index: counts,
        mem_get_info=lambda index: (GB, 2 * GB),
    )
    backends = SimpleNamespace(mps=SimpleNamespace(is_built=lambda: has_mps))
    return SimpleNamespace(backends=backends, _C=SimpleNamespace(), **{kind: api})


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        pytest.param({"requested": 600, "active": 1024}, 600, id="rounded"),
        pytest.param({"requested": 600 + 4096, "active": 1024 + 4096}, 600, id="freed, but in use on another stream"),
        pytest.param({"requested": 0, "active": 1024}, 1024, id="cudaMallocAsync"),
        pytest.param({"active": 1024}, 1024, id="old release"),
    ],
)
def test_ledger_gets_what_was_asked_for_and_the_guard_whole_blocks(kind, stats, expected):
    torch = stand_in(kind, allocated=1024, reserved=MB, **stats)

    assert devices.allocated(torch, ()) == {f"{kind}:0": expected}
    assert devices.memory(torch) == {f"{kind}:0": (1024, 1024, GB + MB - 1024)}
    assert devices.hides_counts(torch) == devices.unread(torch, [f"{kind}:0"]) == []


def test_devices_that_are_not_read_are_known():
    mac = stand_in("none", has_mps=True)

    assert devices.hides_counts(stand_in("xpu")) == ["xpu"]
    assert (devices.may_use_mps_unseen(mac, []), devices.may_use_mps_unseen(stand_in(), [])) == (True, False)
    assert (devices.unread(mac, ["mps:0"]), devices.may_use_mps_unseen(mac, ["mps:0"])) == (["mps:0"], False)
    mac._C._mps_currentAllocatedMemory = lambda: 7
    assert (devices.unread(mac, ["mps:0"]), devices.allocated(mac, ["mps:0"])) == ([], {"mps:0": 7})
