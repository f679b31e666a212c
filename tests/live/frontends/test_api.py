import functools
import pickle

import pytest
from support import run_script

import leakmagic

MODULE_CACHE = {}


@pytest.mark.mechanism
def test_closure_variable_is_named_and_the_line_is_the_files():
    kept = []

    def step():
        kept.append(bytes(10_000))

    report = leakmagic.check(step, runs=8)

    (finding,) = report.findings
    assert (report.verdict, report.executions, finding.path) == ("leak", 10, "kept[-1]")
    assert (finding.cell_line.line, finding.cell_line.code) == (
        step.__code__.co_firstlineno + 1,
        "kept.append(bytes(10_000))",
    )
    assert report.bytes_by_device == {"cpu": report.bytes_per_run}
    assert report.bytes_per_run == pytest.approx(10_000, rel=0.01)


class Trainer:
    def __init__(self):
        self.log = []

    def step(self):
        self.log.append(bytes(1000))

    __call__ = step


def remember():
    MODULE_CACHE[len(MODULE_CACHE)] = bytes(1000)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("make_step", "path"),
    [
        (lambda: Trainer().step, "self.log[-1]"),
        (Trainer, "step.log[-1]"),
        (lambda: functools.partial(Trainer.step, Trainer()), "step.args[0].log[-1]"),
        (lambda: remember, "MODULE_CACHE[…]"),
    ],
)
def test_any_callable_is_a_step(make_step, path):
    assert leakmagic.check(make_step(), runs=6).findings[0].path == path


@pytest.mark.mechanism
def test_assert_no_leaks_fails_with_the_text_report():
    trainer = Trainer()

    with pytest.raises(AssertionError, match=r"(?s)LEAK .*self\.log") as failure:
        leakmagic.assert_no_leaks(trainer.step, runs=5)

    assert type(failure.value) is leakmagic.LeakError
    assert leakmagic.assert_no_leaks(lambda: Trainer().step(), runs=5) is None


def test_the_steps_own_error_passes_through():
    with pytest.raises(ZeroDivisionError):
        leakmagic.check(lambda: 1 / 0)

    assert leakmagic.check(lambda: None, runs=3).verdict == "clean"


def test_report_can_be_pickled():
    report = leakmagic.check(Trainer().step, runs=5)

    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.mechanism
def test_import_and_check_load_neither_torch_nor_ipython(tmp_path):
    source = """
        import sys, leakmagic
        kept = []
        print(leakmagic.check(lambda: kept.append([])).verdict, {"torch", "IPython", "ipywidgets"} & set(sys.modules))
    """

    assert run_script(tmp_path, source) == "leak set()\n"


@pytest.mark.versions
def test_first_check_of_a_process_does_not_see_its_own_use_of_numpy(tmp_path):
    """numpy enters each new sort of cast in a dict, which the collector lists from Python 3.14."""
    assert run_script(tmp_path, "import leakmagic; print(leakmagic.check(lambda: None, runs=3).verdict)") == "clean\n"


@pytest.mark.mechanism
def test_check_imports_and_compiles_nothing_between_runs(tmp_path):
    """`sys.modules` or `re._cache` would grow, and could pass for the step's leak."""
    source = """
        import re, sys, leakmagic
        kept, sizes = [], set()
        def step():
            sizes.add((len(sys.modules), len(re._cache)))
            kept.extend([n] for n in range(200))
            ring = [bytes(50_000)]; ring.append(ring)
        leakmagic.check(step, runs=14, ignore=["other"])
        print(len(sizes))
    """

    assert run_script(tmp_path, source) == "1\n"
