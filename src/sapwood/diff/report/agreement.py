"""Says in which steps two runs agree, and within what limit."""

from sapwood.diff.compare.steps import Scan
from sapwood.diff.report.steps import without_effect_text
from sapwood.diff.report.verdict import Verdict, amount, steps_text


def same(steps: range) -> Verdict:
    """Here and below, `steps` holds the numbers that the user knows the compared steps by."""
    return Verdict("same", f"the runs have the same bits in {steps_text(steps[0], steps[-1])}.", holds_to=steps[-1])


def rounding(scan: Scan, steps: range, first_unequal: int, why_unknown: str | None) -> Verdict:
    agreed = steps[: scan.stretches[-1].last + 1 if scan.stretches else first_unequal]
    verdict = Verdict("rounding", "the runs have other bits, and it is unknown whether rounding explains that.")
    if agreed:
        verdict.headline = f"the runs are the same up to rounding in {steps_text(agreed[0], agreed[-1])}."
        verdict.holds_to = agreed[-1]
        verdict.limit = max((stretch.limit for stretch in scan.stretches), default=0.0)
    add_agreement(verdict, scan, agreed, first_unequal)
    if unknown := steps[len(agreed) :]:
        why = why_unknown or "rounding errors have grown too large to tell them from a bug"
        verdict.add("unknown", f"{steps_text(unknown[0], unknown[-1])}: {why}")
    if scan.without_effect is not None:
        verdict.add("note", without_effect_text(scan.without_effect))
    return verdict


def add_agreement(verdict: Verdict, scan: Scan, steps: range, first_unequal: int) -> None:
    """List how closely the runs agree in `steps`."""
    parts = [(steps[:first_unequal], "the same bits")]
    for stretch in scan.stretches:
        how = f"within {amount(stretch.limit)}, relative to a typical gradient"
        parts.append((steps[stretch.first : stretch.last + 1], how))
    verdict.add("agree", *(f"{steps_text(part[0], part[-1])}: {how}" for part, how in parts if part))
