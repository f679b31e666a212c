"""Decides the verdict. Every report gets its verdict from `decide`, and so does every replay."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from leakmagic.detect import thresholds as limits
from leakmagic.detect.assessment import Assessment, assess
from leakmagic.detect.evidence import Evidence
from leakmagic.detect.growth import Growth
from leakmagic.detect.ledger import MALLOC
from leakmagic.report import Verdict


class Doubt(enum.Enum):
    """Why a verdict is inconclusive."""

    CUT_SHORT = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    TOO_FEW_RUNS = enum.auto()
    VANISHED = enum.auto()  # the growth went away while we traced
    COARSE = enum.auto()  # only the process's pages rose, and by little
    UNSTEADY = enum.auto()
    ROSE_BETWEEN_STEPS = enum.auto()
    ROSE_LATE = enum.auto()


class Decision(NamedTuple):
    """A verdict, and its grounds."""

    verdict: Verdict
    doubt: Doubt | None
    growths: Sequence[Growth]
    """Those that it rests on."""


def decide(evidence: Evidence) -> Decision:
    """Return the verdict that the evidence supports."""
    assessment = assess(evidence)
    heeded = assessment.ignoring(evidence.ignored_causes)
    doubt = (
        _doubt_of_a_job(evidence, heeded) if evidence.is_followed else _doubt_of_a_check(evidence, assessment, heeded)
    )
    return Decision("inconclusive" if doubt else heeded.verdict, doubt, heeded.deciding)


def _doubt_of_a_check(evidence: Evidence, assessment: Assessment, heeded: Assessment) -> Doubt | None:
    if evidence.ending.is_cut_short:
        return Doubt.CUT_SHORT
    wanted_more = evidence.measured_runs < limits.FEWEST_RUNS or not assessment.is_settled
    if evidence.ending.is_out_of_memory and wanted_more and heeded.verdict != "leak":
        return Doubt.OUT_OF_MEMORY
    if heeded.verdict != "inconclusive":
        return None
    if heeded.has_vanished:
        return Doubt.VANISHED
    is_coarse = evidence.observations is not None and evidence.observations.ledger.quality.is_coarse
    return Doubt.COARSE if is_coarse and all(growth.source == MALLOC for growth in heeded.deciding) else Doubt.UNSTEADY


def _doubt_of_a_job(evidence: Evidence, heeded: Assessment) -> Doubt | None:
    """A leak that was seen stands, however the job ended."""
    if heeded.verdict == "leak":
        return None
    if evidence.ending.is_cut_short:
        return Doubt.CUT_SHORT
    if evidence.measured_runs < limits.USUAL_RUNS:
        return Doubt.TOO_FEW_RUNS
    if heeded.verdict == "inconclusive":
        return Doubt.UNSTEADY
    if evidence.ending.rose_between_steps:
        return Doubt.ROSE_BETWEEN_STEPS
    return Doubt.ROSE_LATE if evidence.ending.late_rise >= limits.STEP_BYTES else None
