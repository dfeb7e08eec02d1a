"""The fitting problem, which combines a model, a data set, parameters and a likelihood."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gajax import backend
from gajax.data import Table, drop_empty_rows
from gajax.equations.explicit_form import create_initial_value_params
from gajax.models.ode.integrators import Integrator
from gajax.models.ode.system import ContinuousSystem
from gajax.models.symbolic import SymbolicSystem
from gajax.objective.dataset import DataSet, has_steady_rows, read_time_series
from gajax.objective.description import describe_problem, find_setup_warnings
from gajax.objective.likelihood_builder import create_distributions, create_priors
from gajax.objective.likelihoods import Likelihood, to_likelihood
from gajax.objective.model_analysis import ModelAnalysis, Tolerances
from gajax.objective.observers import ColoredNoise, Observer, StateGains
from gajax.objective.options import FIRST_ROW, Setup, is_positive
from gajax.objective.output_statistics import WeightedSamples
from gajax.objective.problem import Problem, cast_floats
from gajax.objective.row_selection import select_simulated_rows
from gajax.objective.simulation import Samples, Simulation
from gajax.objective.start_time import find_start_time, get_unsliced_duration
from gajax.parameters import Param, Space
from gajax.records import Floats

_PROBED_ROWS = 1024


class FitProblem(Problem):
    """The problem of fitting a model to one or more experiments.

    Attributes:
        data: The objective's traced data, scored on the training rows.
        held_out: `data` simulated to the last row, and scored only on the held-out rows.
        likelihood: The first output's likelihood, whose traits apply to all outputs.
        fitted: The problem that the model was fitted on, if this one only runs it on other data.
    """

    objective: Simulation
    data: Samples

    def __init__(
        self, setup: Setup, tables: Sequence[Table], fitted_problem: FitProblem | None = None
    ) -> None:
        """With `fitted_problem`, names keep their roles, and `tables` may lack the outputs."""
        self.fitted, for_fit = fitted_problem, fitted_problem is None
        self.roles: Any = (
            fitted_problem.roles
            if fitted_problem
            else (tables[0].names, tuple(tables[0].constants))
        )
        names, constants = self.roles
        self.system, params = system, _ = setup.bind_model(
            names, constants, has_steady_rows(tables)
        )
        params |= create_initial_value_params(
            params, setup.bounds, len(fitted_problem.dataset.tables if fitted_problem else tables)
        )
        if for_fit and setup.dt and "t" in system.inputs and "t" in tables[0].names:
            raise ValueError(
                "The time is specified twice, as dt= and as the column 't'. Remove dt=, or rename "
                "the column: columns={'row': 't'}."
            )
        unsliced_tables, tables = (
            tables,
            [select_simulated_rows(system, setup, table) for table in tables],
        )
        if not (system.is_discrete_time or setup.dt):
            tables = [drop_empty_rows(table) for table in tables]
        time_series = [
            read_time_series(system, table, setup.dt, for_fit, setup.gathers_initial_values)
            for table in tables
        ]
        self.integrator: Integrator | None = None
        if isinstance(system, ContinuousSystem):
            self.integrator = system.scheme.integrator
            # Rows that are not simulated from the first row form a separate experiment.
            is_truncated = setup.rows and setup.rows.start and tables[0].is_selected is None
            duration = 0.0 if is_truncated else min(map(get_unsliced_duration, unsliced_tables))
            start_time = find_start_time(system, setup, tables, time_series, duration)
            # As an option, FIRST_ROW means the first selected row.
            if start_time != FIRST_ROW or not any(
                table.selected_rows[:1].any() for table in tables
            ):
                setup = replace(setup, start_time=start_time)
        self.setup = setup
        likelihoods = self._create_likelihoods()
        self.likelihood = likelihoods[0]
        dataset = DataSet(system, tables, time_series, setup, self.likelihood)
        self.dataset: DataSet = dataset

        self.moments: Mapping[str, float] = (
            fitted_problem.moments
            if fitted_problem
            else system.compute_data_moments(dataset.training)
        )
        params |= {name: Param(value, value) for name, value in self.moments.items()}
        shapes = {**system.shapes, **dict.fromkeys(self.moments, ())}
        observer = self._create_observer(shapes)
        params |= dict.fromkeys(observer.shapes, Param())
        self.space = Space(params, {**shapes, **observer.shapes}, dataset.labels)
        priors = (
            create_priors(system, params, len(tables)) if isinstance(system, SymbolicSystem) else ()
        )
        if priors and not self.likelihood.is_density:
            y = system.outputs[0]
            raise ValueError(
                f"A prior requires a noise distribution for {y!r}. Add a line such as {y} ~ "
                f"normal({y}, sigma)."
            )
        uses_innovations = bool(observer.shapes)
        self.objective = Simulation(
            system, self.space.layout, likelihoods, observer if uses_innovations else None, priors
        )
        is_one_step = setup.prediction == "one_step" and system.has_feedback
        # A fit needs the innovations. A simulation is noise-free unless `prediction` says
        # otherwise.
        uses_innovations = (uses_innovations or system.has_innovations) and (
            for_fit or setup.prediction != "free_run"
        )
        self.data = Samples(
            table=dataset.table,
            weights=dataset.weights,
            row_ranges=dataset.row_ranges,
            fixed=self.space.fixed,
            loss_scale=self._compute_loss_scales(),
            smoothing=np.zeros(len(system.outputs)),
            observer_gain=np.ones(()) if is_one_step or uses_innovations else None,
            resolution=self.compute_resolution(setup.steps or 1),
            censoring=dataset.censoring if for_fit else None,
            prior_weight=np.array(1 / max(dataset.scored_count, 1)) if priors else None,
        )
        self.held_out = self.data._replace(
            weights=dataset.held_out_weights, row_ranges=dataset.full_row_ranges
        )
        self.max_row_count = int(dataset.row_ranges[:, 1].max())
        self.analysis = ModelAnalysis(
            observer,
            dataset,
            self.space,
            is_one_step or system.has_innovations,
            setup.guess if for_fit else None,
        )
        if for_fit:
            dataset.validate_samples(setup, likelihoods)
        self.description = describe_problem(self.objective, dataset, setup, self.data)
        self.warnings = tuple(
            find_setup_warnings(self.description, dataset, setup, self.space) if for_fit else ()
        )

    @property
    def options(self) -> Mapping[str, Any]:  # type: ignore[override]
        return vars(self.setup)

    def replace_options(self, **changes: Any) -> FitProblem:
        """Return a problem on the same data, with the options in `changes` replaced."""
        problem = FitProblem(replace(self.setup, **changes), self.dataset.tables, self.fitted)
        problem.device = self.device
        return problem

    @cached_property
    def tolerances(self) -> Tolerances:  # type: ignore[override]
        likelihood, dataset = self.likelihood, self.dataset
        # A stiff ODE is searched at a loose tolerance, so the losses of one minimum differ by this
        # fraction.
        roughness = 1e-3 if self.integrator and self.integrator.is_adaptive else 1e-6
        if likelihood.is_density:  # A relative change in a mean square is halved in its log.
            roughness = 0.01 if self.system.has_jumps else roughness
            return Tolerances(
                negligible=1e-10,
                relative_loss_tolerance=roughness,
                tie=likelihood.tie_tolerance,
                unit=0.5,
            )
        output_scales = (
            dataset.statistics.units if likelihood.is_robust else dataset.statistics.scales
        )
        origin = float(self._weighted_samples.compute_min_loss())
        rounding = dataset.statistics.get_rounding_errors(likelihood)
        rounding_loss, negligible = map(
            self.compute_loss_increase, (rounding, np.maximum(rounding, 1e-10 * output_scales))
        )
        tolerances = Tolerances(
            origin + rounding_loss, negligible, roughness, likelihood.tie_tolerance, origin=origin
        )
        if self.system.has_jumps:  # The position of a jump within a step adds noise to the loss.
            tolerances = tolerances._replace(
                relative_loss_tolerance=0.01,
                negligible=self.compute_loss_increase(3e-4 * output_scales),
            )
        if self.system.is_network:
            # A network has countless local minima. The noise that each one fits varies by this
            # fraction.
            noise_fraction = math.sqrt(2 * len(self.space)) / max(dataset.scored_count, 1)
            min_reduction = self.compute_loss_increase(1e-4 * dataset.statistics.units)
            tolerances = tolerances._replace(
                min_relative_reduction=min(max(0.01, noise_fraction), 0.5),
                min_reduction=min_reduction,
            )
        return tolerances

    @property
    def _weighted_samples(self) -> WeightedSamples:
        data = self.data
        return WeightedSamples(
            self.likelihood, self.dataset.measured, data.weights, data.loss_scale
        )

    def compute_loss_increase(self, errors: Floats, weights: Floats | None = None) -> float:
        """Return what residuals of float[outputs] add to the loss of a perfect fit."""
        samples = self._weighted_samples
        samples = samples if weights is None else samples._replace(weights=weights)
        return float(samples.compute_loss_increase(errors))

    def compute_surrogate_weights(self) -> list[Floats]:
        """Return one or two sets of weights under which least squares has a similar optimum."""
        samples, is_scored = self._weighted_samples, self.data.weights > 0
        precisions = samples.compute_precisions(self.objective.likelihoods, self.dataset.table)
        ratios = precisions[is_scored] / samples.weights[is_scored]
        is_uniform = np.allclose(ratios, ratios[:1], rtol=1e-12, atol=0)
        options = [samples.weights] if is_uniform else [precisions, samples.weights]
        return [samples.normalize_surrogate(x, self.dataset.statistics.units) for x in options]

    def compute_holdout_losses(self, values: Floats) -> Floats | None:
        return self.score_candidates(values, self.held_out) if self.dataset.held_out_count else None

    def find_artifacts(self, values: Floats) -> np.ndarray:
        # Near its stability limit, a fixed step makes a very fast decay appear slow.
        if self.integrator is None or self.integrator.is_adaptive:
            return super().find_artifacts(values)
        data = self.data._replace(row_ranges=self.dataset.truncate_row_ranges(_PROBED_ROWS))
        losses, reference_losses = (
            self.score_candidates(values, data),
            self.score_candidates(values, self.create_reference_data(data)),
        )
        rounding = self.compute_loss_increase(1e-4 * self.dataset.statistics.scales)
        return (
            reference_losses
            > losses + np.vectorize(self.tolerances.get_magnitude)(losses) + rounding
        )

    def prepare_search_objective(
        self, dtype: Any, choices: backend.BackendConfig
    ) -> tuple[Simulation, Samples]:
        if self.system.is_continuous:
            return self.objective, cast_floats(self.data, dtype)
        row_counts = self.data.row_ranges[:, 1]
        objective = (
            self.create_scan_objective() if row_counts.min() == row_counts.max() else self.objective
        )
        data = cast_floats(self.data, dtype)
        # An unrolled loop may overrun its row range into unscored rows.
        has_missing_values = choices.unroll > 1 or not all(
            (data.weights[first_row : first_row + row_count] > 0).all()
            for first_row, row_count, _ in data.row_ranges
        )
        return replace(
            objective, unroll=choices.unroll, has_missing_values=has_missing_values
        ), data

    def get_inexact_reason(self) -> str | None:
        if self.objective.observer or self.system.has_innovations:
            return "the model feeds back its residuals"
        if not self.likelihood.is_least_squares:
            return f"the loss is the {self.likelihood.title}"
        return self.system.get_inexact_reason()

    def create_scan_objective(self) -> Simulation:
        """Return the objective with fixed-length loops, which supports reverse-mode derivatives."""
        if not self.system.is_reversible:
            raise ValueError(
                "An ODE that is stiff, or has a dead time, a switch or a reset, does not support "
                "reverse-mode differentiation."
            )
        step_count = None
        if self.integrator:
            max_interval = self.dataset.sample_intervals.max()
            step_count = int(self.integrator.count_steps(max_interval, self.data.resolution))
        is_ragged = bool(self.data.row_ranges[:, 1].min() < self.max_row_count)
        return replace(
            self.objective, length=self.max_row_count, is_ragged=is_ragged, steps=step_count
        )

    def compute_resolution(self, step_count: int) -> Floats | None:
        """Return an ODE's `Rows.resolution` for `step_count` steps per median sample interval."""
        if self.integrator is None:
            return None
        # Sparser data must not lead to longer steps than were validated.
        median_interval = min(
            np.median(problem.dataset.sample_intervals) for problem in (self, self.fitted or self)
        )
        return self.integrator.compute_resolution(step_count, float(median_interval))

    def create_reference_data(self, data: Samples) -> Samples:
        """Return `data` with the finer resolution against which the integrator is checked."""
        assert self.integrator is not None
        step_count = self.integrator.get_reference_steps(self.setup.steps or 1)
        return data._replace(resolution=self.compute_resolution(step_count))

    def predict_outputs(self, values: Floats, data: Samples) -> Floats:
        """Return the predictions as float[rows, outputs], in the layout of `data.weights`."""
        return self.predict_outputs_and_extras(values, data)[:, : len(self.system.outputs)]

    def predict_outputs_and_extras(self, values: Floats, data: Samples) -> Floats:
        """Return the predictions as float[rows, outputs + extras], in the layout of `data`."""
        return backend.call_program(
            Simulation.compute_predictions, self.objective, values[:, None], data
        )[..., 0]

    def predict_experiments(self, values: Floats) -> list[Floats]:
        """Return each experiment's predictions, float[rows, outputs], including held-out rows.

        Rows that only supply the model's history repeat the measurements.
        """
        dataset, history_rows = self.dataset, self.dataset.history_row_count
        predictions = dataset.split_experiments(self.predict_outputs(values, self.held_out))
        pairs = zip(dataset.time_series, predictions, strict=True)
        return [
            np.vstack([series[:history_rows, dataset.outputs], predicted[history_rows:]])
            for series, predicted in pairs
        ]

    def _create_likelihoods(self) -> tuple[Likelihood, ...]:
        system, setup = self.system, self.setup
        distributions = create_distributions(system) if isinstance(system, SymbolicSystem) else ()
        if distributions and (setup.loss is not None or setup.weights is not None):
            raise ValueError(
                "The equation's ~ line defines the loss. Remove loss= and weights=, or write "
                "it with =."
            )
        output_count = len(system.outputs)
        return (
            distributions
            or (to_likelihood(setup.loss).specialize_for_outputs(output_count),) * output_count
        )

    def _create_observer(self, shapes: Mapping[str, tuple[int, ...]]) -> Observer:
        if self.setup.prediction == "filtered":
            return StateGains.from_system(self.system, shapes)
        if self.setup.noise_order:
            return ColoredNoise(self.system, self.setup.noise_order)
        return Observer(self.system)

    def _compute_loss_scales(self) -> Floats:
        loss_scale, outputs = self.setup.loss_scale, self.system.outputs
        if self.fitted:
            return self.fitted.data.loss_scale
        if self.likelihood.is_least_squares:
            return np.ones(len(outputs))
        if loss_scale is None:  # The scale is only a lower limit, or is not yet calibrated.
            dataset = self.dataset
            output_columns = zip(
                dataset.measured.T, dataset.weights.T, dataset.statistics.units, strict=True
            )
            return np.array(
                [
                    self.likelihood.compute_default_scale(y[w > 0], unit)
                    for y, w, unit in output_columns
                ]
            )
        scales = [
            loss_scale.get(name) if isinstance(loss_scale, Mapping) else loss_scale
            for name in outputs
        ]
        if not all(map(is_positive, scales)):
            raise ValueError(
                f"loss_scale must be a positive number, or a dict with one for each of "
                f"{list(outputs)}, not {loss_scale!r}."
            )
        return np.array(scales, np.float64)
