"""The block bootstrap: refits to data with resampled noise."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
lazy import pandas as pd

from gajax import backend, runner
from gajax.backend.placement import get_core_count
from gajax.inference.covariance import OutputNoise, compute_influence
from gajax.inference.diagnosis import Diagnosis
from gajax.inference.fit_summary import Intervals, validate_level
from gajax.inference.identifiability import estimate_typical_scales
from gajax.inference.information import create_observation
from gajax.inference.linear_algebra import dot
from gajax.inference.linearization import Linearization
from gajax.inference.refits import Refitter
from gajax.multistart.local_fit import pad_starts
from gajax.objective.distributions import Distribution
from gajax.objective.simulation import Samples
from gajax.records import FitWarning, Floats
from gajax.validation import check_count

_MAX_BATCH_CELLS = 2**20
_MAX_BATCH_SIZE = 50

_Resampler = Callable[[np.random.Generator, int], list[Samples]]


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """The bootstrap samples that `Fit.bootstrap` returns.

    Attributes:
        names: The free parameters.
        samples: float[refits, names], excluding refits with no finite loss.
        is_unidentifiable: A flag for each name. Refits start from the estimate and would understate
            such a parameter's error, so it is reported as inf.
        scheme: What was resampled.
    """

    names: tuple[str, ...]
    samples: Floats
    is_unidentifiable: np.ndarray
    scheme: str

    @property
    def stderr(self) -> dict[str, float]:
        """The standard deviation of each parameter over the refits."""
        errors = np.where(self.is_unidentifiable, np.inf, self.samples.std(axis=0, ddof=1))
        return dict(zip(self.names, errors.tolist(), strict=True))

    def intervals(self, level: float = 0.95) -> Intervals:
        """Return percentile intervals at confidence `level`."""
        validate_level(level)
        endpoints = np.quantile(
            self.samples, [(1 - level) / 2, (1 + level) / 2], 0, method="weibull"
        )
        lower, upper = np.where(self.is_unidentifiable, [[-np.inf], [np.inf]], endpoints).tolist()
        return dict(zip(self.names, zip(lower, upper, strict=True), strict=True))

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with a row for each refit."""
        return pd.DataFrame(self.samples, columns=list(self.names))

    def __repr__(self) -> str:
        errors = ", ".join(f"{name} ± {error:.2g}" for name, error in self.stderr.items())
        return f"<Bootstrap of {len(self.samples)} refits, resampling {self.scheme}: {errors}>"


def run_bootstrap(
    diagnosis: Diagnosis, resample_count: int, block_length: int | None, seed: int
) -> Bootstrap:
    """Run `resample_count` refits. Each batch has a separate random stream, for reproducibility."""
    check_count("samples", resample_count, 2)
    check_count("block", block_length, 1, optional=True)
    check_count("seed", seed, 0)
    original_diagnosis, diagnosis = diagnosis, diagnosis.get_refit_diagnosis()
    refitter = Refitter(diagnosis, "bootstrap")
    linearization = refitter.linearization
    resample, scheme = _choose_scheme(diagnosis, refitter, block_length)
    get_starts = _create_start_function(diagnosis, refitter)
    batch_size = int(np.clip(_MAX_BATCH_CELLS // refitter.data.table.size, 1, _MAX_BATCH_SIZE))
    batches: dict[int, list[Floats]] = {}

    def refit_batch(offset: int, _: Any) -> list[Floats]:
        batch = resample(
            np.random.default_rng([seed, offset]), min(batch_size, resample_count - offset)
        )
        solutions = refitter.refit_starts([*map(get_starts, batch)], refitter.is_free, batch)
        return [x.values[:, 0] for x in solutions if np.isfinite(x.losses[0])]

    worker_pool = runner.WorkerPool(backend.get_devices()[:1] * _count_workers(refitter))
    worker_pool.map_tasks(refit_batch, range(0, resample_count, batch_size), batches.__setitem__)
    samples = [sample for offset in sorted(batches) for sample in batches[offset]]
    if len(samples) < 2:
        raise ValueError("The model diverged on the resampled data. Use .profile() or .stderr.")
    if len(samples) < 0.95 * resample_count:
        warnings.warn(
            f"The model diverged on {resample_count - len(samples)} of {resample_count} "
            "resamples, so these errors are too small. Use .profile() or .stderr.",
            FitWarning,
            stacklevel=3,
        )
    if diagnosis is not original_diagnosis:
        samples = [
            original_diagnosis.centered.to_original_near(sample, linearization.values)
            for sample in samples
        ]
    return Bootstrap(
        tuple(linearization.problem.space.keys),
        np.array(samples),
        original_diagnosis.is_unidentifiable,
        scheme,
    )


def _count_workers(refitter: Refitter) -> int:
    """Return the thread count. A short refit is mostly Python, so threads would contend."""
    is_short = refitter.linearization.basis.size < 500 and not refitter.problem.system.is_continuous
    return 1 if is_short else min(get_core_count(), 8)


def _create_start_function(diagnosis: Diagnosis, refitter: Refitter) -> Callable[[Samples], Floats]:
    """Return a function from data to refit starts: one Gauss-Newton step if nearly linear."""
    linearization = refitter.linearization
    is_well_determined = (
        linearization.classical_errors < 0.05 * estimate_typical_scales(linearization)
    ).all()
    if (
        diagnosis.is_unidentifiable.any()
        or not is_well_determined
        or not refitter.problem.likelihood.is_least_squares
    ):
        return lambda data: pad_starts([linearization.values])
    influence = compute_influence(linearization)
    columns = len(refitter.problem.system.inputs) + linearization.cells.outputs
    flat_indices = np.ravel_multi_index(
        (linearization.cells.rows, columns), refitter.data.table.shape
    )

    def compute_starts(data: Samples) -> Floats:
        step = linearization.inverse_information_root @ dot(
            data.table.take(flat_indices) - linearization.predicted, influence
        )
        return pad_starts([np.clip(linearization.values + step, *refitter.bounds)])

    return compute_starts


def _choose_scheme(
    diagnosis: Diagnosis, refitter: Refitter, block_length: int | None
) -> tuple[_Resampler, str]:
    linearization, experiment_count = (
        refitter.linearization,
        len(refitter.problem.dataset.time_series),
    )
    if refitter.problem.likelihood.is_density and block_length is None:
        if refitter.data.censoring is None and refitter.problem.data.observer_gain is None:
            return partial(_resample_parametric, refitter), "the fitted distributions"
        block_length = 1
    if refitter.problem.likelihood.is_density and block_length:
        return partial(
            _resample_weights, refitter, linearization.cells.rows // block_length
        ), f"blocks of {block_length} rows"
    if (
        diagnosis.sandwich_covariance is not None
        and diagnosis.sandwich_covariance.experiments_differ
        and block_length is None
    ):
        return partial(
            _resample_weights, refitter, linearization.cells.experiments
        ), "whole experiments"
    block_length = block_length or max(
        round(
            (linearization.sample_count / experiment_count / len(diagnosis.output_noises))
            ** (1 / 3)
        ),
        1,
    )
    # The measured outputs are also inputs, so they cannot be resampled.
    if refitter.problem.data.observer_gain is not None:
        return partial(
            _resample_weights, refitter, linearization.cells.rows // block_length
        ), f"blocks of {block_length} rows"
    innovation_pools = [
        _compute_innovations(linearization, output_noise)
        for output_noise in diagnosis.output_noises
    ]
    resample = partial(
        _resample_residuals, refitter, diagnosis.output_noises, innovation_pools, block_length
    )
    return resample, f"blocks of {block_length} whitened residuals"


def _resample_parametric(
    refitter: Refitter, rng: np.random.Generator, resample_count: int
) -> list[Samples]:
    problem, tables = refitter.problem, np.repeat(refitter.data.table[None], resample_count, axis=0)
    for output, likelihood in enumerate(problem.objective.likelihoods):
        assert isinstance(likelihood, Distribution)
        rows = np.flatnonzero(problem.data.weights[:, output])
        sample = create_observation(
            problem, refitter.linearization.table, output, np.tile(rows, (resample_count, 1))
        )
        tables[:, rows, len(problem.system.inputs) + output] = likelihood.draw_measurements(
            rng, sample
        )
    return [refitter.data._replace(table=table) for table in tables]


def _resample_weights(
    refitter: Refitter, groups: np.ndarray, rng: np.random.Generator, resample_count: int
) -> list[Samples]:
    """Draw Rubin's Bayesian bootstrap weights. None is zero, so no parameter loses all its data."""
    cells = refitter.linearization.cells
    group_labels, groups = np.unique(groups, return_inverse=True)
    # This shape gives a mean over the groups the variance of its unbiased estimate.
    shape = max(len(group_labels) - 2, 0.5) / len(group_labels)
    batch = []
    for factors in rng.gamma(shape, size=(resample_count, len(group_labels))) + 1e-6:
        weights = np.zeros_like(refitter.data.weights)
        weights[cells.rows, cells.outputs] = cells.weights * factors[groups]
        batch.append(refitter.data._replace(weights=weights / weights.sum()))
    return batch


def _compute_innovations(linearization: Linearization, output_noise: OutputNoise) -> Floats:
    """Return centered innovations, rescaled for the fitted degrees of freedom, with outliers."""
    cells, series, noise = output_noise
    raw_innovations, dof = noise.compute_innovations(series)
    outlier_excess = noise.whiten(
        (linearization.raw_residuals - linearization.residuals)[cells, None]
    )[:, 0]
    innovations = raw_innovations * (len(raw_innovations) / max(dof, 1)) ** 0.5 + outlier_excess
    return innovations - (
        np.median(innovations) if linearization.problem.likelihood.is_robust else innovations.mean()
    )


def _resample_residuals(
    refitter: Refitter,
    output_noises: list[OutputNoise],
    innovation_pools: list[Floats],
    block_length: int,
    rng: np.random.Generator,
    resample_count: int,
) -> list[Samples]:
    """Return data sets of the predictions plus resampled noise, initial values included."""
    linearization, input_count = refitter.linearization, len(refitter.problem.system.inputs)
    tables = np.repeat(refitter.data.table[None], resample_count, axis=0)
    # Outputs share their block offsets, which preserves cross-correlation.
    block_starts = rng.random((max(map(len, innovation_pools)) // block_length + 1, resample_count))
    for (cells, _, noise), innovations in zip(output_noises, innovation_pools, strict=True):
        blocks, block_offsets = np.divmod(np.arange(len(innovations)), block_length)
        indices = (
            (block_starts[blocks] * len(innovations)).astype(int) + block_offsets[:, None]
        ) % len(innovations)
        outputs = linearization.predicted[cells, None] - noise.unwhiten(innovations[indices])
        tables[
            :, linearization.cells.rows[cells], input_count + linearization.cells.outputs[cells]
        ] = outputs.T
    return [refitter.data._replace(table=table) for table in tables]
