"""A check repeats no more than it must, and says what the repeats did."""

import os

import pytest
from support import MODEL, needs_torch, run_script, without_faults

import leakmagic

has_step_hook = needs_torch("2.1")
TRAINING = MODEL + "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\nkept = []\n"
STEP = "optimizer.zero_grad()\nloss = get_loss()\nloss.backward()\noptimizer.step()\n"


@pytest.mark.mechanism
def test_minor_growth_is_found_at_once_and_may_be_a_cache():
    kept = []

    report = without_faults(leakmagic.check(lambda: kept.append(len(kept) / 7)))

    assert (report.verdict, report.executions) == ("leak", 8)
    assert "kept.append" in report.findings[0].cell_line.code
    assert "since the growth is minor" in str(report)
    assert "runs=58" in str(report)
    assert "optimizer" not in str(report)


def test_descriptors_are_not_minor():
    opened = []
    try:
        report = leakmagic.check(lambda: opened.append(os.open(os.devnull, os.O_RDONLY)))
    finally:
        list(map(os.close, opened))

    assert report.verdict == "leak"
    assert "growth is minor" not in str(report)


@has_step_hook
@pytest.mark.parametrize(
    ("store", "verdict", "executions"),
    [("", "clean", 8), ("kept.append(loss.item())", "leak", 9), ("kept.append(get_loss())", "leak", 60)],
)
@pytest.mark.mechanism
def test_training_cell_gets_as_many_runs_as_any_other(check, store, verdict, executions):
    """Its batches are random, so one more run repeats the first."""
    report = check(TRAINING, STEP + store, "")

    assert (report.verdict, report.executions) == (verdict, executions)
    assert [finding.cell_line.code for finding in report.findings] == [store] * bool(store)


@has_step_hook
def test_counting_many_steps_is_no_growth_and_leaves_no_hook():
    import torch
    from torch.optim.optimizer import _global_optimizer_post_hooks

    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)

    def step():
        for _ in range(60):
            optimizer.step()

    report = without_faults(leakmagic.check(step, runs=14))

    assert report.verdict == "clean"
    assert not vars(_global_optimizer_post_hooks)


@has_step_hook
@pytest.mark.parametrize("keeps", [True, False])
def test_training_function_that_climbs_points_to_following(check, keeps):
    train = f"""
def train():
    outputs = []
    for _ in range(40):
        {STEP.strip().replace(chr(10), "; ")}
        outputs[{"len(outputs)" if keeps else "0"}:] = [torch.ones(100_000)]
"""

    report = check(TRAINING + train, "train()", "-n 3")

    assert report.verdict == "clean"
    assert ("inside the call, use %%leakcheck --follow" in str(report)) == keeps


@pytest.mark.parametrize("free_chunks", [0, 15_000])
@pytest.mark.parametrize("keeps", [True, False])
def test_any_function_that_climbs_points_to_following(tmp_path, keeps, free_chunks):
    """malloc visits each free chunk to count, so a fragmented heap allows fewer readings."""
    source = f"""
        import time
        import leakmagic

        fragments = [bytes(600 + at % 900) for at in range({2 * free_chunks})]
        del fragments[::2]

        def serve():
            seen = []
            for _ in range(150):
                seen[len(seen) * {keeps} :] = [bytearray(100_000)]
                time.sleep(0.002)

        print(leakmagic.check(serve, runs=3))
    """

    text = without_faults(run_script(tmp_path, source))

    assert text.startswith("CLEAN")
    assert ("inside the call, use leakmagic.follow()" in text) == keeps


@pytest.mark.mechanism
def test_warm_ups_count_towards_the_most_executions():
    kept = []

    report = leakmagic.check(lambda: kept.append(bytes(5000)), warmup=10)

    assert (report.verdict, report.executions, len(kept)) == ("leak", 60, 60)
