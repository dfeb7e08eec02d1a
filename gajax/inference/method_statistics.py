"""Statistics for comparing methods. A failed run has an infinite loss, and is never excluded."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.stats import binomtest, mannwhitneyu

from gajax.records import Floats, Run

SIGNIFICANCE_LEVEL = 0.05  # Family-wise, over all pairs. Intervals are at 95%.


class Quartiles(NamedTuple):
    """The lower quartile, median and upper quartile of a set of losses."""

    lower: Any
    median: Any
    upper: Any


class RankTest(NamedTuple):
    """A two-sided test between two methods' losses: Mann-Whitney's, or if paired the sign test."""

    p_value: float  # With Holm's correction for the number of pairs.
    effect: float  # Vargha and Delaney's A: P(first loss < second loss), with ties as half.


@dataclass(frozen=True, eq=False)
class MethodResult:
    """One method's results in a comparison.

    Attributes:
        runs: One run for each seed, including failed runs.
        holdout_losses: The held-out loss of each run, if rows were held out.
        succeeded: Whether each run counts as a success.
        seconds: The total time for all seeds, excluding compilation.
        compile_seconds: The compilation time. A program that methods share is counted once.
        notes: How the method's evaluations were counted, and what it tuned.
        accuracies: Under cross-entropy, each run's accuracy on the held-out rows, or else on all.
    """

    runs: tuple[Run, ...] = field(repr=False)
    holdout_losses: Floats | None = field(repr=False)
    succeeded: NDArray[np.bool_] = field(repr=False)
    seconds: float
    notes: tuple[str, ...]
    accuracies: Floats | None = field(default=None, repr=False)
    compile_seconds: float = 0.0

    @property
    def losses(self) -> Floats:
        """Each run's training loss; inf if it failed."""
        return np.array([run.loss for run in self.runs])

    @property
    def quartiles(self) -> Quartiles:
        """The quartiles of the training losses."""
        return compute_quartiles(self.losses)

    @property
    def holdout_median(self) -> float | None:
        """The median held-out loss, if rows were held out."""
        return (
            None if self.holdout_losses is None else compute_quartiles(self.holdout_losses).median
        )

    @property
    def accuracy(self) -> float | None:
        """The median of `accuracies`."""
        return None if self.accuracies is None else float(np.median(self.accuracies))

    @property
    def evaluations(self) -> int:
        """The median evaluation count of a run."""
        return round(np.median([run.evaluations for run in self.runs]))

    @property
    def failed(self) -> list[Run]:
        """The runs that produced no solution. Each has its `stop_reason`."""
        return [run for run in self.runs if run.failed]

    @property
    def success_rate(self) -> float:
        """The fraction of runs that succeeded."""
        return float(self.succeeded.mean())

    @property
    def success_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the success rate."""
        test = binomtest(int(self.succeeded.sum()), len(self.succeeded))
        lower_bound, upper_bound = test.proportion_ci(1 - SIGNIFICANCE_LEVEL, method="wilson")
        return float(lower_bound), float(upper_bound)

    def compute_loss_curves(self, evaluations: Any) -> Floats:
        """Return each run's best loss within each count in `evaluations`, float[seeds, points]."""
        return np.array([_get_best_losses(run, evaluations) for run in self.runs])


def _get_best_losses(run: Run, evaluations: Any) -> Floats:
    indices = np.searchsorted(run.history.evaluations, evaluations, "right")
    return np.append(np.inf, run.history.losses)[indices]


def compute_quartiles(losses: Floats) -> Quartiles:
    """Return quartiles over the first axis, as midpoints of two losses so that inf gives no NaN."""
    lower_values, upper_values = (
        np.quantile(losses, (0.25, 0.5, 0.75), 0, method=m) for m in ("lower", "higher")
    )
    midpoints = lower_values / 2 + upper_values / 2
    return Quartiles(*(midpoints.tolist() if midpoints.ndim == 1 else midpoints))


def rank_with_ties(losses: Floats, margins: Any) -> Floats:
    """Rank `losses`, tying each with the next lower if within its margin. inf ranks last."""
    order = np.argsort(losses)
    with np.errstate(invalid="ignore"):
        is_new_rank = np.diff(losses[order]) > np.broadcast_to(margins, losses.shape)[order][:-1]
    return np.append(0.0, np.cumsum(is_new_rank))[np.argsort(order)]


def run_rank_tests(
    losses: Mapping[str, Floats], is_paired: bool = False
) -> dict[tuple[str, str], RankTest]:
    """Test each pair of methods, in both orders. Only the order of the losses counts."""
    pairs = list(itertools.combinations(losses, 2))
    p_values, effects = [], []
    for first_method, second_method in pairs:
        first_losses, second_losses = losses[first_method], losses[second_method]
        p_value, effect = 1.0, 0.5
        if is_paired and (untied_count := int(np.sum(first_losses != second_losses))):
            win_count = int(np.sum(first_losses < second_losses))
            p_value = binomtest(win_count, untied_count).pvalue
            effect = 0.5 + (win_count - untied_count / 2) / len(first_losses)
        elif not is_paired and len({*first_losses, *second_losses}) > 1:
            statistic, p_value = map(float, mannwhitneyu(first_losses, second_losses))
            effect = 1 - statistic / (len(first_losses) * len(second_losses))
        p_values.append(float(p_value))
        effects.append(effect)
    tests = {}
    for (first_method, second_method), p_value, effect in zip(
        pairs, apply_holm_correction(p_values), effects, strict=True
    ):
        tests[first_method, second_method] = RankTest(p_value, effect)
        tests[second_method, first_method] = RankTest(p_value, 1 - effect)
    return tests


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by Holm's method to control the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted_p_values = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted_p_values, 1)[np.argsort(order)].tolist()


@dataclass(frozen=True, eq=False, repr=False)
class MethodComparison:
    """Several methods' runs on one problem, at one budget."""

    model: str
    loss: str
    evaluations: int | None
    seconds: float | None
    success: str
    method_results: dict[str, MethodResult]
    tests: dict[tuple[str, str], RankTest]
    judge: str
    is_paired: bool

    @property
    def leader(self) -> str:
        """The method that most often has the lower loss. `tests` gives the significance."""
        effect_sums = dict.fromkeys(self.method_results, 0.0)
        for (name, _), test in self.tests.items():
            effect_sums[name] += test.effect
        return max(effect_sums, key=effect_sums.__getitem__)
