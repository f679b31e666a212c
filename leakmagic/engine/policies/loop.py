"""The policy of a check of one loop. Its iterations repeat nothing, so it watches a quiet loop for longer."""

import math

from leakmagic.detect import thresholds as limits
from leakmagic.detect.assessment import Assessment
from leakmagic.detect.trend import Shape
from leakmagic.engine.policies.runs import PATIENCE_SECONDS, RunPolicy, leaves_room_to_trace

_STEADY_ITERATIONS = 58
"""Native caches fill for 25 runs and more."""
_QUIET_ITERATIONS, _QUIET_SECONDS = 400, 1.0
"""Readers work in bursts, which may be hundreds of iterations apart."""
_BURSTS, _MOST_ITERATIONS, _BURSTS_SECONDS = 6, 5000, 30
"""A loop that grows in bursts is watched through so many of them, within these limits."""


class LoopPolicy(RunPolicy):
    """Takes iterations until the growth is clear, or until a quiet loop has had its time."""

    may_end_early = True

    def runs_to_trace(self, run: int) -> float:
        """Tracing may take any number, since the iterations that it was given rest on an estimated period."""
        return math.inf

    def wants_measuring(self, run: int, assessment: Assessment, traces: int) -> bool:
        if run < limits.USUAL_RUNS:
            return True
        if any(growth.trend.wait == 1 for growth in assessment.having(Shape.GROWING)):
            most, seconds = _STEADY_ITERATIONS, PATIENCE_SECONDS
        else:
            wait = max((growth.trend.wait for growth in assessment.growths if not growth.trend.is_settled), default=0)
            most, seconds = min(_MOST_ITERATIONS, max(_QUIET_ITERATIONS, _BURSTS * wait)), _BURSTS_SECONDS
        if assessment.is_settled and self._running >= _QUIET_SECONDS:
            return False
        return leaves_room_to_trace(run, most, assessment, traces) and self._is_patient(run, assessment, seconds)
