"""A finding's figures, ids and names come from what was measured."""

from collections import deque

import pytest
from support import without_faults

import leakmagic
from leakmagic.frontends import api


@pytest.mark.mechanism
def test_limit_beyond_memory_leaves_the_rate_alone():
    recent, kept = deque(maxlen=10**7), []

    def step():
        recent.append(bytes(100_000))
        kept.append(bytes(900_000))

    first, second = without_faults(leakmagic.check(step, runs=6)).findings

    assert "kept" in first.path
    assert "recent" in second.path
    assert second.bytes_per_run == sum(second.bytes_by_device.values()) == pytest.approx(100_000, rel=0.01)
    assert "it would stop at 10,000,000 entries, but those take 1.0 TB: more than is free" in second._remarks


@pytest.mark.mechanism
def test_following_calls_a_run_a_step_but_not_in_the_users_keys(shell):
    shell.run_cell(
        'stats = {"loss per run": []}\ndef train():\n    stats["loss per run"].append(bytes(50_000))'
    ).raise_error()
    shell.run_cell("%%leakcheck -q -o report --follow train\nfor _ in range(100):\n    train()").raise_error()

    (finding,) = without_faults(shell.user_ns["report"]).findings

    assert finding.summary == "stats['loss per run'] keeps one bytes each step"
    assert finding.advice.startswith("remove entries from stats['loss per run'] when")
    assert "1 more item each step" in finding._chain[0].description
    assert finding._rule == "kept-entries"


def test_finding_counts_its_descriptors(shell, check):
    (finding,) = check("import io, os; kept = []", "kept.append(io.FileIO(os.devnull))").findings
    shell.run_cell("for file in kept: file.close()")

    assert finding._rule == "kept-descriptor"
    assert [(resource.name, resource.per_run) for resource in finding._resource_counts] == [("descriptor", 1)]


@pytest.mark.mechanism
def test_without_features_a_finding_keeps_its_plain_advice(monkeypatch):
    kept = []
    monkeypatch.setattr(api, "standard_features", lambda *arguments, **options: [])

    (finding,) = without_faults(leakmagic.check(lambda: kept.append(bytes(50_000)), runs=6)).findings

    assert finding.advice == "remove entries from kept when you are done with them, or give it a limit"
    assert finding.fixed_cell is None
