"""Model selection: the best candidate of each size, its alternatives, and term probabilities."""

import math
from collections import defaultdict

import numpy as np

from gajax.discovery.library import Subset
from gajax.discovery.search import StageConfig, TermSearch
from gajax.discovery.stage import TermStage
from gajax.discovery.subset_solver import CandidateModel

_SCORE_MARGIN = 6  # The score difference that corresponds to odds of 20 to 1.
_MAX_ALTERNATIVES = 5
# A spurious term can improve the held-out score by chance, but rarely by this much.
_HELD_OUT_PENALTY = 4
_MIN_PROBABILITY = 0.01


class ModelSelection:
    """The final ranking of the candidates.

    Attributes:
        best_per_size: The best candidate of each size, best first.
        holdout_losses: The losses of `best_per_size` and `alternatives`, if rows are held out.
    """

    def __init__(self, search: TermSearch, stage: TermStage, conditions: StageConfig) -> None:
        self.search, self.stage, self.conditions = search, stage, conditions
        self.holdout_losses: dict[Subset, float] = {}
        best_per_size = [
            candidate for candidate in stage.get_best_per_size() if math.isfinite(candidate.loss)
        ]
        if not best_per_size:
            raise ValueError(
                "No subset of terms had a finite loss: the model overflowed or was undefined (such "
                "as the root of a negative number). Check the equation outside terms(...) and its "
                "bounds."
            )
        self._evaluate_holdout(best_per_size)
        self.best_per_size = sorted(best_per_size, key=self.compute_score)
        best_candidate = self.best_per_size[0]
        non_supersets = [
            candidate
            for candidate in stage.rank_candidates()
            if not set(best_candidate.subset) <= set(candidate.subset)
        ]
        close_candidates = [
            candidate
            for candidate in non_supersets
            if stage.compute_score(candidate) < stage.compute_score(best_candidate) + _SCORE_MARGIN
        ]
        self._evaluate_holdout(close_candidates := close_candidates[:_MAX_ALTERNATIVES])
        self.alternatives = [
            candidate
            for candidate in close_candidates
            if self.compute_score(candidate) < self.compute_score(best_candidate) + _SCORE_MARGIN
        ]

    def compute_score(self, candidate: CandidateModel) -> float:
        """Return the score of `candidate`, on the held-out rows if any. Lower is better."""
        if not self.holdout_losses:
            return self.stage.compute_score(candidate)
        criterion = self.stage.criterion._replace(sample_count=self.search.dataset.held_out_count)
        penalty = _HELD_OUT_PENALTY * len(candidate.subset)
        return float(criterion(self.holdout_losses[candidate.subset], penalty))

    def compute_term_probabilities(self) -> dict[int, float]:
        """Return each probable term's posterior inclusion probability on the training rows."""
        candidates = self.stage.rank_candidates()
        scores = np.array([self.stage.compute_score(candidate) for candidate in candidates])
        relative_posteriors = np.exp((scores[0] - scores) / 2)
        probabilities: dict[int, float] = defaultdict(float)
        for candidate, probability in zip(
            candidates, (relative_posteriors / relative_posteriors.sum()).tolist(), strict=True
        ):
            for term in candidate.subset:
                probabilities[term] += probability
        best_subset = self.best_per_size[0].subset
        return {
            term: min(probability, 1.0)
            for term, probability in sorted(probabilities.items())
            if probability >= _MIN_PROBABILITY or term in best_subset
        }

    def _evaluate_holdout(self, candidates: list[CandidateModel]) -> None:
        search = self.search
        if search.dataset.held_out_count:
            data = search.configure_samples(search.problem.held_out, self.conditions)
            evaluated_candidates = search.solver.optimize_candidates(
                candidates, data, 0, max_steps=1
            )
            self.holdout_losses |= {
                candidate.subset: candidate.loss for candidate in evaluated_candidates
            }
