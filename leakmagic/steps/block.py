"""A `with` block as the code under test."""

from types import FrameType

from leakmagic.heap.roots import variables
from leakmagic.steps.target import Target


def block_target(frame: FrameType) -> Target:
    """`frame` runs the block. It is not kept."""
    namespace, code = frame.f_globals, frame.f_code
    return Target(
        "block",
        lambda: variables(namespace, in_shell="_oh" in namespace),
        [namespace],
        lambda running: running.f_code is code,
    )
