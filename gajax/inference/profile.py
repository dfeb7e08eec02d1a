"""Profile likelihood: the minimum loss with one parameter held at each of several values."""

import math
from dataclasses import dataclass, field

import numpy as np

from gajax.inference.fit_summary import compute_t_quantiles
from gajax.inference.identifiability import estimate_typical_scales
from gajax.inference.refits import Refitter
from gajax.objective.problem import BATCH_SIZE, pad_to_batch
from gajax.records import Floats
lazy from gajax.inference.diagnosis import Diagnosis

_BATCH_SIZE = BATCH_SIZE // 2  # Half of the batch goes in each direction.
_MAX_ITERATIONS = 24
_OVERSHOOT = 1.5  # A branch ends where the loss increase is this multiple of the threshold's.
_MAX_BACKTRACKS = 8


@dataclass(frozen=True, eq=False)
class Profile:
    """The profile likelihood of one parameter, as `Fit.profile` returns it.

    Attributes:
        interval: Where the loss stays below `threshold`. An endpoint that the data do not determine
            is the parameter's bound, which may be infinite.
        values: Increasing values of the parameter.
        losses: The minimum loss at each, with the other parameters refitted.
        deviates: The signed square root of the likelihood-ratio statistic at each, which has
            Student's distribution.
    """

    name: str
    level: float
    interval: tuple[float, float]
    threshold: float = field(repr=False)
    values: Floats = field(repr=False)
    losses: Floats = field(repr=False)
    deviates: Floats = field(repr=False)


def compute_profile(diagnosis: Diagnosis, name: str, confidence_level: float) -> Profile:
    """Return the profile of parameter `name`, out to its interval at `confidence_level`."""
    diagnosis = diagnosis.get_refit_diagnosis(name)
    refitter = Refitter(diagnosis, "profile")
    if name not in (keys := diagnosis.problem.space.keys):
        raise ValueError(f"{name!r} is not a free parameter. The free parameters are {keys}.")
    return trace_profile(diagnosis, refitter, keys.index(name), confidence_level)


def trace_profile(
    diagnosis: Diagnosis, refitter: Refitter, index: int, confidence_level: float
) -> Profile:
    """Step parameter `index` away from the estimate in both directions, refitting the others."""
    space, scale = diagnosis.problem.space, LossScale(diagnosis, index)
    increase = scale.to_increase(
        float(compute_t_quantiles(confidence_level, scale.degrees_of_freedom))
    )
    (center,) = refitter.refit_starts(
        [pad_to_batch(refitter.linearization.values[None])], refitter.is_free, [refitter.data]
    )
    estimate, min_loss = center.values[:, 0], float(center.losses[0])
    lower, upper = branches = [
        _Branch(refitter, index, estimate, min_loss, sign * scale.first_step) for sign in (-1, 1)
    ]
    is_free = refitter.is_free & (np.arange(len(space)) != index)[:, None]
    for _ in range(_MAX_ITERATIONS):
        if not any(branch.is_active for branch in branches):
            break
        starts = np.hstack([branch.predict_points() for branch in branches])
        (solution,) = refitter.refit_starts([starts], is_free, [refitter.data])
        for branch, batch in (lower, slice(_BATCH_SIZE)), (upper, slice(_BATCH_SIZE, None)):
            branch.append_points(solution.values[:, batch], solution.losses[batch], increase)

    values = np.array([point[index] for point in lower.points[:0:-1] + upper.points])
    losses = np.array(lower.losses[:0:-1] + upper.losses)
    deviates = np.sign(values - estimate[index]) * scale.to_deviates(losses - min_loss)
    interval = lower.find_crossing(increase), upper.find_crossing(increase)
    return Profile(
        space.keys[index], confidence_level, interval, min_loss + increase, values, losses, deviates
    )


class LossScale:
    """Converts between increases of the loss and Student deviates of one parameter."""

    def __init__(self, diagnosis: Diagnosis, index: int) -> None:
        linearization, covariance = diagnosis.linearization, diagnosis.sandwich_covariance
        assert linearization is not None
        assert covariance is not None
        problem, magnitude = (
            linearization.problem,
            float(estimate_typical_scales(linearization)[index]),
        )
        self.degrees_of_freedom = covariance.degrees_of_freedom[index]
        self.unit_increase, step = linearization.loss_per_unit_chi2, magnitude / 16
        if linearization.jacobian_norms[index] > 0 and not linearization.is_in_null_space[index]:
            error = math.sqrt(covariance.matrix[index, index])
            step = min(error / 2, magnitude / 4)
            if not problem.likelihood.is_density:
                # A quadratic loss then gives the linearized interval, whatever the noise model.
                self.unit_increase = (error / linearization.unit_errors[index]) ** 2
        self.first_step = 1 if problem.space.is_integer[index] else max(step, 1e-12 * magnitude)
        self.min_increase = max(problem.tolerances.negligible, 1e-200)
        # With a fitted noise level, a log-likelihood is the logarithm of a sum of squares.
        self.is_logarithmic = linearization.variance_correction > 1

    def to_increase(self, deviate: float) -> float:
        increase = float(self.unit_increase * deviate**2)
        return max(
            math.log1p(2 * increase) / 2 if self.is_logarithmic else increase, self.min_increase
        )

    def to_deviates(self, increases: Floats) -> Floats:
        increases = np.clip(np.nan_to_num(increases, nan=np.inf), 0, 1e300)
        if self.is_logarithmic:
            increases = np.expm1(2 * np.minimum(increases, 300)) / 2
        return np.asarray(np.sqrt(increases) / math.sqrt(max(self.unit_increase, 1e-300)))


class _Branch:
    """The points on one side of the estimate, ordered outward."""

    def __init__(self, refitter: Refitter, index: int, estimate: Floats, loss: float, step: float):
        self.index, self.bounds, self.step = index, refitter.bounds, step
        self.points, self.losses = [estimate], [loss]
        self.bound = float(refitter.bounds[step > 0][index])
        self.is_integer = bool(refitter.problem.space.is_integer[index])
        self.is_active = estimate[index] != self.bound
        self.backtrack_count = 0

    def predict_points(self) -> Floats:
        """Return float[free parameters, _BATCH_SIZE], on the line through the last two points."""
        last_point = self.points[-1]
        direction = np.eye(len(last_point))[self.index]
        if len(self.points) > 1:
            direction = last_point - self.points[-2]
            direction = direction / direction[self.index]
        starts = last_point + np.outer(self.step * np.arange(1, _BATCH_SIZE + 1), direction)
        return np.where(self.is_active, np.clip(starts, *self.bounds), np.nan).T

    def append_points(self, points: Floats, losses: Floats, increase: float) -> None:
        """Append refitted points. After a jump in the loss, retry with a shorter step."""
        previous_loss = self.losses[-1]
        for point, loss in zip(points.T, losses.tolist(), strict=True):
            if not self.is_active:
                return
            may_backtrack = self.backtrack_count < _MAX_BACKTRACKS and not self.is_integer
            if may_backtrack and not loss - self.losses[-1] <= 0.7 * increase:
                self.step, self.backtrack_count = self.step / 5, self.backtrack_count + 1
                return
            self.points.append(point)
            self.losses.append(loss)
            is_inside = loss < self.losses[0] + _OVERSHOOT * increase
            self.is_active = point[self.index] != self.bound and is_inside
        if not self.is_integer:
            self.step *= 4 if self.losses[-1] - previous_loss < 0.02 * increase else 2

    def find_crossing(self, increase: float) -> float:
        """Return where the loss first passes the threshold. Its root is nearly linear there."""
        increases = np.nan_to_num(np.array(self.losses) - self.losses[0], nan=np.inf, posinf=np.inf)
        roots = np.sqrt(np.maximum(increases, 0) / increase)
        if not (roots > 1).any():
            return self.bound
        outside_index = int((roots > 1).argmax())
        inside_value, outside_value = (
            float(self.points[i][self.index]) for i in (outside_index - 1, outside_index)
        )
        fraction = (1 - roots[outside_index - 1]) / (
            roots[outside_index] - roots[outside_index - 1]
        )
        return (
            inside_value
            if self.is_integer
            else inside_value + float(fraction) * (outside_value - inside_value)
        )
