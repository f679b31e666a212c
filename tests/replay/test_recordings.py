"""Every case, judged again from its recording. `make recordings` writes the recordings and their answers."""

import json

import pytest
from known_cases import CASES, RECORDINGS, allowed_verdicts
from replay.record import ANSWERS, answer

from leakmagic.detect import recording
from leakmagic.detect.replay import describe

EXPECTED = json.loads(ANSWERS.read_text("utf-8"))


def test_every_case_and_every_twin_is_recorded():
    twins = {f"{name}.fixed" for name, case in CASES.items() if "fixed" in case}

    assert set(EXPECTED) == {path.name.removesuffix(".json.xz") for path in RECORDINGS.iterdir()}
    assert {*CASES, *twins} <= set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_recording_gets_exactly_its_answer(name):
    assert answer(name) == EXPECTED[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_answer_agrees_with_the_measured_truth(name):
    verdict, size, _ = EXPECTED[name]

    assert verdict in allowed_verdicts(name)
    if name in CASES and CASES[name]["verdict"] in ("leak", "cycle") and CASES[name]["kind"] != "resource":
        assert size > 0
        assert size == pytest.approx(CASES[name]["bytes_per_run"], rel=0.3, abs=1000)


def test_recordings_stay_small():
    assert max(path.stat().st_size for path in RECORDINGS.iterdir()) < 64_000


def test_saving_a_recording_again_changes_nothing(tmp_path):
    path = RECORDINGS / "follow_epoch_list_is_cleared.json.xz"

    recording.save(recording.load(path), tmp_path / "again")

    assert list(describe(recording.load(tmp_path / "again"))) == list(describe(recording.load(path)))


def test_replay_prints_the_verdict_and_the_series_behind_it():
    lines = list(describe(recording.load(RECORDINGS / "py_class_attribute_list.json.xz")))

    assert lines[0] == "leak"
    assert "GROWING" in lines[1]
    assert lines[2].startswith("    0:0 2:")
