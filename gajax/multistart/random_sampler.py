"""A stiff ODE's starts. They are drawn at random, as a GA would cost more than the local solve."""

import numpy as np

from gajax.multistart.config import SearchConfig
from gajax.records import Floats


def draw_starts(
    config: SearchConfig,
    random: np.random.Generator,
    search_width: float,
    incumbent: Floats,
    is_independent: Floats,
) -> Floats:
    """Return float[parameters, starts]. Those not `is_independent` perturb `incumbent`."""
    space, axes, start_count = config.problem.space, config.continuation.axes, len(is_independent)
    assert axes is not None
    sampled_values = _draw_near_scales(config, random, search_width, start_count)
    if not is_independent.all():
        # Alternately, some values are redrawn, and all are moved part of the way to a draw.
        priorities = random.random(sampled_values.shape)
        is_redrawn = priorities <= np.maximum(
            random.random(start_count) ** 2 / 2, priorities.min(axis=0)
        )
        points = axes.to_points(incumbent[:, None])
        interpolated_values = axes.to_values(
            points
            + random.uniform(0.1, 0.6, start_count) * (axes.to_points(sampled_values) - points)
        )
        mixed_values = np.where(is_redrawn, sampled_values, incumbent[:, None])
        sampled_values = np.where(
            is_independent,
            sampled_values,
            np.where(np.arange(start_count) % 2, interpolated_values, mixed_values),
        )
    return space.project_values(sampled_values.T).T


def _draw_near_scales(
    config: SearchConfig, random: np.random.Generator, search_width: float, start_count: int
) -> Floats:
    """Draw values about their typical scales. Far from those, a rate has no gradient."""
    space, symmetries = config.problem.space, config.symmetries
    scales = np.clip(symmetries.scales, *config.bounds)[:, None]
    sampled_values = config.problem.sample(random, start_count, search_width).T
    # A logistic distribution in the logarithm, truncated at the bounds.
    exponent = 1.5 * search_width
    is_log = np.array([[entry.param.scale == "log"] for entry in space.free])
    with np.errstate(all="ignore"):
        lower_quantile, upper_quantile = (
            1 / (1 + (scales / bound[:, None]) ** (1 / exponent)) for bound in config.bounds
        )
        quantiles = lower_quantile + (upper_quantile - lower_quantile) * random.random(
            sampled_values.shape
        )
        sampled_values = np.where(
            is_log, scales * (quantiles / (1 - quantiles)) ** exponent, sampled_values
        )
    # Among a dozen constants, one with the wrong sign makes the model diverge.
    is_magnitude = np.array(
        [
            [not parameter_scale.value_range and not parameter_scale.is_phase]
            for parameter_scale in symmetries.parameter_scales
        ]
    )
    is_positive = (
        is_magnitude & (np.arange(start_count) % 4 < 3) & (-sampled_values <= space.upper[:, None])
    )
    sampled_values = np.where(is_positive, np.abs(sampled_values), sampled_values)
    return np.asarray(np.where(config.is_noise[:, None], scales, sampled_values))
