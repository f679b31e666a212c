"""torch's operators, as they show on a native stack."""

import re
from collections.abc import Sequence
from itertools import takewhile

_OPERATOR = re.compile(r"at::_ops::(\w+?)(?:_(?:out|Tensor|Scalar)\w*)?::(call|redispatch)$")
_DISPATCHING = re.compile(
    r"c10::(?:impl|Dispatcher|\w*Kernel|detail)|at::wrapper_|torch::autograd::(?:Variable|THP|TypeE)"
)
_TORCHS = ("at::", "c10::", "torch::", "caffe2::")


def respelled(functions: Sequence[str]) -> list[str]:
    """Return the name to show for each function: `aten.add` for an operator, and none for the dispatcher's."""
    return [_shown_name(function) for function in functions]


def _shown_name(function: str) -> str:
    if operator := _OPERATOR.match(function):
        return f"aten.{operator[1]}"
    return "" if _DISPATCHING.match(function) else function


def culprits(functions: Sequence[str]) -> list[str]:
    """Return the operator and, if the memory is not torch's own, the function of another library that it calls.

    The functions come innermost first. Autograd passes on the first operator that is not made of others.
    """
    operators = [match for match in map(_OPERATOR.match, reversed(functions)) if match]
    if not operators:
        return []
    operator = next((match for match in operators if match[2] == "redispatch"), operators[0])
    foreign = list(takewhile(lambda name: not name.startswith(_TORCHS), functions))
    return [f"aten.{operator[1]}", *foreign[-1:]]
