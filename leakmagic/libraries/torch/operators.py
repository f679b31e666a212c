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
    """Operators get their own names, and the dispatcher's frames none."""
    found = ((_OPERATOR.match(name), name) for name in functions)
    return [f"aten.{one[1]}" if one else "" if _DISPATCHING.match(name) else name for one, name in found]


def culprits(functions: Sequence[str]) -> list[str]:
    """The operator and, if the memory is not torch's own, the function through which it calls another library.

    The functions come innermost first. Autograd passes on the first operator that is not made of others.
    """
    operators = [one for one in map(_OPERATOR.match, reversed(functions)) if one]
    if not operators:
        return []
    operator = next((one for one in operators if one[2] == "redispatch"), operators[0])
    foreign = list(takewhile(lambda name: not name.startswith(_TORCHS), functions))
    return [f"aten.{operator[1]}", *foreign[-1:]]
