"""An action and its worth, as a plain value, and the sentence that they make."""

from collections.abc import Sequence
from typing import NamedTuple

from leakmagic.features.fixes.thresholds import FIX_FREES, FIX_LEAVES
from leakmagic.units import spell_bytes


class Keeper(NamedTuple):
    """Another holder of the same memory."""

    path: str
    is_tensor: bool = False


class Fix(NamedTuple):
    """One thing that the user can do."""

    text: str
    share: float | None = None
    """Of the finding's bytes, those that it frees; None if the snapshot cannot tell."""
    likely: float = 0.0
    """Those that C or C++ code holds, it seems, for the objects that it frees."""
    keepers: tuple[Keeper, ...] = ()
    """It frees so much only if these let go too."""

    @property
    def worth(self) -> float:
        return (self.share or 0) + self.likely


def spell_fixes(fixes: Sequence[Fix], size: int) -> str:
    """The first is the fix. `size` is the finding's growth per run."""
    first, *others = fixes
    if first.share is None or not size:
        return first.text
    amount = f"{spell_bytes(first.share * size)} of the {spell_bytes(size)}"
    if first.likely >= FIX_LEAVES:
        amount += f", and likely the {spell_bytes(first.likely * size)} that C or C++ holds"
    text = f"{first.text}; {_spell_keepers(first.keepers)}: together that" if first.keepers else f"{first.text}, which"
    if first.worth < FIX_FREES:
        return f"{text} frees only {amount}; other references or cycles hold the rest"
    lesser = (
        f"; or {one.text}, which frees {spell_bytes(one.worth * size)}"
        if one.worth >= FIX_FREES
        else f"; it is not enough to {one.text}, which frees only {spell_bytes(one.worth * size)}"
        for one in others
    )
    return f"{text} frees {amount}{''.join(lesser)}"


def _spell_keepers(keepers: Sequence[Keeper]) -> str:
    holds, them = ("holds", "it") if len(keepers) == 1 else ("hold", "them")
    action = f"detach {them}" if all(one.is_tensor for one in keepers) else f"make {them} let go"
    return f"{' and '.join(one.path for one in keepers)} {holds} the same memory, so {action} too"
