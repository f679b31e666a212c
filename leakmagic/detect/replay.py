"""Judges a recording again, and prints each series with its trend: `python -m leakmagic.detect.replay FILE`."""

import argparse
from collections.abc import Iterator

from leakmagic.detect import recording
from leakmagic.detect.assessment import assess
from leakmagic.detect.evidence import Evidence
from leakmagic.detect.growth import Growth
from leakmagic.detect.series import Points
from leakmagic.detect.signatures import Changes
from leakmagic.detect.verdict import decide


def describe(evidence: Evidence) -> Iterator[str]:
    """Yield the verdict, each growth, and what is left of each counter, as lines of text."""
    decision, assessment = decide(evidence), assess(evidence)
    yield decision.verdict + (f" ({decision.doubt.name})" if decision.doubt else "")
    reported = sorted((*assessment.growths, *assessment.ignored), key=lambda growth: -growth.shape)
    for growth in reported:
        yield from _describe_growth(growth, "ignored: " if growth.is_ignored else "")
    if not (observations := evidence.observations):
        return
    for growth in Changes(observations.census, evidence.is_followed).holders():
        if not any(map(growth.is_like, reported)):
            yield from _describe_growth(growth, "left out as small or irregular: ")
    for source, remainder in observations.balance.remainders.items():
        yield f"unexplained in {source.name}: {remainder.noise}"
        yield _spell(remainder.points)


def _describe_growth(growth: Growth, preface: str) -> Iterator[str]:
    yield f"{preface}{_name(growth)}: {growth.bytes_per_run:,.0f} B per run, {growth.manner}, {growth.trend}"
    if growth.limit:
        yield f"    {growth.limit}"
    yield _spell(growth.points)


def _name(growth: Growth) -> str:
    if growth.root:
        return f"under {growth.root.name}"
    return growth.source.name if growth.source else growth.place.name.lower()


def _spell(points: Points) -> str:
    return "    " + " ".join(f"{run}:{value}" for run, value in points)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m leakmagic.detect.replay", description=__doc__)
    parser.add_argument("file", help=f"what a check saved, with {recording.VARIABLE}=FILE in its environment")
    print(*describe(recording.load(parser.parse_args().file)), sep="\n")


if __name__ == "__main__":
    main()
