"""What each change would take off a peak. Each figure is the most, since another line may then be the highest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from leakmagic.blame.source import Site, source_line, users_spot
from leakmagic.features.peak.code import Drop, RunCode
from leakmagic.features.peak.liveness import is_word_in
from leakmagic.features.peak.parts import Alive
from leakmagic.features.peak.variables import Variable
from leakmagic.report import PeakStage
from leakmagic.steps.target import Target
from leakmagic.units import spell_bytes

_MOST_ADVICE, _MOST_DROPS = 5, 2
_LEAST_BYTES, _LEAST_SHARE = 100_000, 0.05
# What was there before the run is worth a word only if it is much of all that is alive.
_LEAST_OLD_SHARE = 0.25
_FUSED = ("Adam", "AdamW")


class Saving(NamedTuple):
    """One change that would lower the peak."""

    bytes: float
    text: str
    """With `{}` for the figure."""
    is_old: bool = False
    """It lowers the start of the run as much as its peak, and so not the height."""


class Savings:
    """Works out the advice for the device that matters most."""

    def __init__(
        self,
        alive: Alive,
        device: str,
        temporary: int,
        height: int | None,
        stages: Sequence[PeakStage],
        site: Site | None,
        target: Target,
    ) -> None:
        """`temporary` is what the peak's line takes besides what is alive, or what it has asked for in vain."""
        self._alive, self._device, self._height = alive, device, height
        self._temporary = temporary + self._role("temporary")
        self._stages, self._target, self._code = stages, target, RunCode(site, target, alive)
        line = source_line(target, users_spot(site) if site else None)
        self._line = line.code if line else ""
        self._total = alive.bytes_by_device.get(device, 0) + temporary
        self._least = max(_LEAST_BYTES, _LEAST_SHARE * (height or self._total))
        self._activations = self._role("activations")

    def _role(self, role: str) -> int:
        key = role, self._device
        return max(0, self._alive.bytes_by_role_and_device.get(key, 0) - self._alive.graph.unrelated.get(key, 0))

    def advice(self) -> tuple[str, ...]:
        """Return the sentences of the changes that are worth making, the largest saving first."""
        found = [*self._of_activations(), *self._of_variables(), *self._of_the_line(), *self._of_the_optimizer()]
        least_old = max(self._least, _LEAST_OLD_SHARE * self._total)
        worthwhile = []
        for saving in found:
            if self._height and not saving.is_old:
                saving = saving._replace(bytes=min(saving.bytes, self._height))
            if saving.bytes >= (least_old if saving.is_old else self._least):
                worthwhile.append(saving)
        worthwhile.sort(key=lambda saving: -saving.bytes)
        return tuple(map(_spelled, worthwhile[:_MOST_ADVICE]))

    def _fall(self, saving: float, elsewhere: Callable[[int, Mapping[str, int]], float]) -> float:
        """Return a saving, capped where another stage would become the highest.

        `elsewhere` gives what another stage saves, from its index and its roles.
        """
        totals = [sum(stage.bytes_by_role.values()) for stage in self._stages]
        others = [(index, stage.bytes_by_role) for index, stage in enumerate(self._stages) if not stage.is_peak]
        return min([saving, *(max(totals) - totals[index] + elsewhere(index, roles) for index, roles in others)])

    def _of_activations(self) -> Iterator[Saving]:
        graph, activations = self._alive.graph, self._activations
        if activations < self._least:
            return

        old = sum(size for (role, _), size in graph.unrelated.items() if role == "activations")

        def in_graphs(share: float) -> Callable[[int, Mapping[str, int]], float]:
            """Return what a stage saves if this share of its activations goes."""

            def saving(index: int, roles: Mapping[str, int]) -> float:
                size = max(0, roles.get("activations", 0) - old)
                if ".step(" not in self._stages[index].line.code:  # temporaries may be activations with no name yet
                    size += roles.get("temporary", 0)
                return share * size

            return saving

        is_sure = not self._code.may_call_backward()
        if is_sure or (graph.is_evaluating and not self._code.may_call_backward_here()):
            why = "Nothing here calls backward" if is_sure else "The model is in eval mode. Unless backward is called"
            text = f"{why}, so run it under `torch.no_grad()`" if is_sure else f"{why}, run it under `torch.no_grad()`"
            yield Saving(self._fall(activations, in_graphs(1)), f"{text}: saves up to {{}}.")
        else:
            # A sequence that is checkpointed already still shows its last segment.
            if (way := graph.checkpoint) and not (way.segments and "checkpoint_sequential" in self._code.words()):
                how = (
                    f"Run `{way.path}` with `torch.utils.checkpoint.checkpoint_sequential`, in {way.segments} segments"
                    if way.segments
                    else f"Call each of `{way.path}` through `torch.utils.checkpoint.checkpoint`"
                )
                saving = self._fall(min(way.saving, activations), in_graphs(1))
                yield Saving(saving, f"{how}: saves up to {{}}, for one more forward pass.")
            yield from self._of_old_gradients()
        if graph.has_batch:
            # A backward pass makes the gradients that are missing, whatever the batch.
            missing = graph.gradient_bytes - self._role("gradients") if "backward" in self._line else 0
            scaled = activations - graph.weight_copies + max(0, self._temporary - max(0, missing))
            yield Saving(self._fall(scaled / 2, in_graphs(0.5)), "Halve the batch: saves up to {}.")

    def _of_old_gradients(self) -> Iterator[Saving]:
        """Yield the saving of freeing old gradients early.

        Backward makes them again as it frees the activations, so the lesser of the two is saved.
        """
        saving = self._fall(min(self._role("gradients"), self._activations), lambda _, roles: self._activations)
        yield Saving(
            saving,
            "Gradients of an earlier pass are alive beside the activations. Unless you accumulate them, call "
            "`zero_grad(set_to_none=True)` before the forward pass: saves up to {}.",
        )

    def _of_variables(self) -> Iterator[Saving]:
        shares = {names: sizes[self._device] for names, sizes in self._alive.shares.items()}
        taken: list[frozenset[Variable]] = []
        for names in sorted(shares, key=lambda names: -shares[names]):
            if shares[names] < self._least or len(taken) == _MOST_DROPS:
                return
            variables = sorted(names, key=lambda variable: variable.name)
            drops = {variable: drop for variable in variables if (drop := self._code.drop(variable))}
            if len(drops) == len(names) and all(map(names.isdisjoint, taken)) and len(set(drops.values())) == 1:
                taken.append(names)
                size = sum(size for others, size in shares.items() if others <= names)
                yield self._dropping([variable.name for variable in drops], next(iter(drops.values())), size)

    def _dropping(self, names: list[str], drop: Drop, size: int) -> Saving:
        listed, is_one = " and ".join(f"`{name}`" for name in names), len(names) == 1
        if (line := source_line(self._target, drop.spot)) is None:
            text = f"This {self._target.noun} does not use {listed}. If nothing else will, `del {', '.join(names)}`"
            return Saving(size, f"{text}: saves up to {{}}.", is_old=True)
        is_in_cell = bool(drop.spot and drop.spot.code.co_filename == self._target.filename)
        where = f"before line {line.line}" + ("" if is_in_cell else f" of {line.file}")
        if drop.is_last_runs:
            text = f"{listed} still {'holds' if is_one else 'hold'} the last result while the next is computed"
            saving = self._fall(size, lambda *_: size)
            return Saving(saving, f"{text}. Put `{' = '.join(names)} = None` {where}: saves up to {{}}.")
        peak = next((index for index, stage in enumerate(self._stages) if stage.is_peak), 0)
        uses = (
            index for index in range(peak) if any(is_word_in(name, self._stages[index].line.code) for name in names)
        )
        last_use = max(uses, default=-1)
        saving = self._fall(size, lambda index, _: size if index > last_use else 0)
        text = f"{listed} {'is' if is_one else 'are'} not read again. Put `del {', '.join(names)}` {where}"
        return Saving(saving, f"{text}: saves up to {{}}.")

    def _of_the_line(self) -> Iterator[Saving]:
        """Yield the saving on the line's own temporaries.

        With a graph, or in a backward pass, what the line makes is kept for as long in pieces as it is whole.
        """
        saving = self._fall(self._temporary, lambda *_: 0)
        is_in_adam = not self._code.library_modules().isdisjoint(name.lower() for name in _FUSED)
        if self._alive.optimizers and (is_in_adam or ".step(" in self._line):
            if is_in_adam and all(name in _FUSED for name in self._alive.optimizers):
                yield Saving(saving, "The optimizer's step takes temporaries. Give it `fused=True`: saves up to {}.")
        elif self._activations < self._least and "backward" not in self._line:
            yield Saving(
                self._fall(self._temporary / 2, lambda *_: 0),
                f"The line itself needs {spell_bytes(self._temporary)} at once. Give it half of the data at a time: "
                "saves up to {}, and smaller blocks save more.",
            )

    def _of_the_optimizer(self) -> Iterator[Saving]:
        text = "If it trains as well, use an optimizer with less state, such as Adafactor or plain SGD: saves up to {}."
        yield Saving(self._role("optimizer"), text, is_old=True)


def _spelled(saving: Saving) -> str:
    """Return a saving's sentence with its figure. A path may have braces too, but the figure comes after it."""
    before, _, after = saving.text.rpartition("{}")
    when = ", before the run as well as at its peak" if saving.is_old else ""
    return before + spell_bytes(saving.bytes) + when + after
