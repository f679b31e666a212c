"""Actions and what they free, as plain values, and the advice that they make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leakmagic.explain.explanation import Remedy
from leakmagic.features.fixes.syntax import Edit
from leakmagic.features.fixes.thresholds import FIX_FREES, FIX_LEAVES
from leakmagic.units import spell_bytes


class Keeper(NamedTuple):
    """Another holder of the same memory."""

    path: str
    is_tensor: bool = False


class Fix(NamedTuple):
    """One thing that the user can do, and the share of the finding's bytes that it frees."""

    text: str
    share: float | None = None
    """The share that the snapshot shows it to free; None if the snapshot cannot tell."""
    likely: float = 0.0
    """A further share, which C or C++ code seems to hold for the objects that it frees."""
    keepers: tuple[Keeper, ...] = ()
    """It frees so much only if these let go too."""

    @property
    def worth(self) -> float:
        """The whole share that it is expected to free."""
        return (self.share or 0) + self.likely


@dataclass(frozen=True)
class WeighedRemedy(Remedy):
    """Advice that says what it frees, with the edits of the cell that carry it out."""

    best: Fix
    others: Sequence[Fix] = ()
    edits: Sequence[Edit] = ()
    edited: Fix | None = None
    """What the edits free."""

    def spell(self, bytes_per_run: int) -> str:
        best = self.best
        if best.share is None or not bytes_per_run:
            return best.text
        amount = f"{spell_bytes(best.share * bytes_per_run)} of the {spell_bytes(bytes_per_run)}"
        if best.likely >= FIX_LEAVES:
            amount += f", and likely the {spell_bytes(best.likely * bytes_per_run)} that C or C++ holds"
        action = (
            f"{best.text}; {_spell_keepers(best.keepers)}: together that" if best.keepers else f"{best.text}, which"
        )
        if best.worth < FIX_FREES:
            return f"{action} frees only {amount}; other references or cycles hold the rest"
        return "; ".join([f"{action} frees {amount}", *(_spell_other(fix, bytes_per_run) for fix in self.others)])


def _spell_other(fix: Fix, bytes_per_run: int) -> str:
    freed = spell_bytes(fix.worth * bytes_per_run)
    if fix.worth >= FIX_FREES:
        return f"or {fix.text}, which frees {freed}"
    return f"it is not enough to {fix.text}, which frees only {freed}"


def _spell_keepers(keepers: Sequence[Keeper]) -> str:
    holds, them = ("holds", "it") if len(keepers) == 1 else ("hold", "them")
    action = f"detach {them}" if all(keeper.is_tensor for keeper in keepers) else f"make {them} let go"
    return f"{' and '.join(keeper.path for keeper in keepers)} {holds} the same memory, so {action} too"
