"""Diagnostics of one fit. Those that produce warnings run eagerly, and the others lazily."""

from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from gajax.inference import covariance, domain, linearization, uncentering, warnings
from gajax.inference.alternative_solutions import (
    AlternativeSolution,
    find_alternative_solutions,
    find_local_minima,
)
from gajax.inference.fit_summary import Alternative, Score, Traces, Uncertainty, compute_t_quantiles
from gajax.inference.identifiability import (
    Identifiability,
    analyze_identifiability,
    group_unidentifiable,
)
from gajax.inference.linearization import Linearization, MeasurementIndices
from gajax.inference.nonlinear_intervals import compute_profiles, is_at_boundary
from gajax.inference.scores import compute_scores, create_traces
from gajax.objective import FitProblem, Problem
from gajax.objective.reparameterization import Reparameterization
from gajax.records import Floats, Run

_MAX_PARAMETERS = 400
_MAX_JACOBIAN_SIZE = 25_000_000  # Each copy takes 200 MB.


def precompile_diagnostics(problem: Problem) -> None:
    """Start compiling the diagnostics' programs while the search runs."""
    if isinstance(problem, FitProblem) and not get_skip_reason(problem):
        linearization.precompile_jacobian(Reparameterization(problem).problem)  # type: ignore[arg-type]


def get_skip_reason(problem: Problem) -> str | None:
    """Return why `problem` gets no standard errors, or None if it gets them."""
    if not isinstance(problem, FitProblem):
        return "a function has no residuals to estimate the noise from"
    parameter_count = len(problem.space)
    if not parameter_count:
        return "every parameter is fixed"
    if problem.analysis.is_network:
        return "single weights have no meaning, so evaluate the model on held-out data"
    if (
        parameter_count > _MAX_PARAMETERS
        or parameter_count * problem.description.scored > _MAX_JACOBIAN_SIZE
    ):
        return (
            f"{parameter_count:,} parameters on {problem.description.scored:,} samples are too many"
        )
    return None


class _LazyProfiles(UserDict[str, Floats]):
    """A mapping that is computed on first use, so that standard errors alone cost no refits."""

    def __init__(self, compute: Callable[[], dict[str, Floats]]) -> None:
        self.compute = compute

    @cached_property
    def data(self) -> dict[str, Floats]:  # type: ignore[override]
        with np.errstate(all="ignore"):
            return self.compute()


class Diagnosis:
    """Computes the `Diagnostics` of a fit from its problem.

    An equation whose inputs have a large offset is analyzed in its `centered` form. Public results
    are in the original parameters.
    """

    def __init__(
        self,
        problem: Problem,
        runs: tuple[Run, ...],
        best_run: Run,
        holdout_loss: float | None,
        is_on_grid: bool,
        is_interrupted: bool,
    ) -> None:
        """Run the eager checks. `is_on_grid` marks a GA's solution that had no local solve."""
        self.problem, self.runs, self.best, self.is_on_grid = problem, runs, best_run, is_on_grid
        self.values = problem.space.to_values(best_run.params)
        self.skip_reason = (
            "the search was interrupted" if is_interrupted else get_skip_reason(problem)
        )
        self.linearization: Linearization | None = None
        self.centered_linearization: Linearization | None = None  # Of the centered problem.
        self.identifiability = Identifiability(np.zeros(len(self.values), bool), {})
        self.active_bounds = np.zeros(len(self.values), int)
        self.alternative_solutions: list[AlternativeSolution] = []
        self.warnings: list[str] = []
        if is_interrupted:
            return
        try:
            with np.errstate(all="ignore"):
                self.warnings.extend(self._run_checks(holdout_loss))
        except Exception as error:  # For example, a user's model may have no derivative.
            self.linearization = self.centered_linearization = None
            self.skip_reason = f"the checks failed with {_format_exception(error)}"
            self.warnings.append(
                f"There are no standard errors, as {self.skip_reason}. Compare the seeds in "
                ".runs, and evaluate the model on held-out data."
            )

    def _run_checks(self, holdout_loss: float | None) -> Iterator[str]:
        problem, space = self.problem, self.problem.space
        if isinstance(problem, FitProblem) and holdout_loss is not None:
            yield from warnings.check_holdout_loss(problem, self.best.loss, holdout_loss)
        if not len(space):
            return
        grid_steps = warnings.compute_grid_steps(problem, self.values) if self.is_on_grid else 0.0
        self.active_bounds = warnings.find_active_bounds(space, self.values, grid_steps)
        if isinstance(problem, FitProblem) and not self.skip_reason:
            messages = list(self._run_local_checks(problem, grid_steps))
            if messages and (uncentered_columns := self.centered.uncentered_columns):
                messages[0] += (
                    " The cause may be that "
                    f"{uncentering.format_centering_advice(uncentered_columns)}"
                )
            yield from messages
        yield from warnings.format_bound_warnings(
            space, self.active_bounds, self._find_binding_bounds()
        )
        if not problem.analysis.is_network:
            yield from warnings.check_seed_agreement(
                problem, self.runs, self.best, self.linearization
            )

    @cached_property
    def centered(self) -> Reparameterization:
        """The centered form of the problem, on which the diagnostics run."""
        return Reparameterization(self.problem)

    def _run_local_checks(self, problem: FitProblem, grid_steps: Floats | float) -> Iterator[str]:
        centered_model = self._linearize_centered()
        self.identifiability, self.centering_jacobian = (
            analyze_identifiability(centered_model),
            self.centered.compute_jacobian(centered_model.values),
        )
        self._find_alternatives(centered_model)
        boundary_warnings = []
        if boundary := domain.find_domain_boundary(centered_model):
            centered_model, boundary_warnings = (
                boundary.linearization,
                list(domain.check_domain_boundary(boundary)),
            )
        self.centered_linearization = local_model = self.linearization = centered_model
        if self.centered:
            local_model = self.linearization = uncentering.to_original_parameters(
                centered_model, problem, self.values, self.centering_jacobian
            )
            yield from uncentering.check_float64_range(
                self.centered, self.runs, self.best, centered_model.loss_per_unit_chi2
            )
        yield from boundary_warnings

        is_unidentifiable = self.identifiability.is_unidentifiable
        if is_unidentifiable.any():
            yield from warnings.format_identifiability_warnings(
                local_model,
                group_unidentifiable(centered_model, is_unidentifiable),
                self.alternative_solutions,
            )
        elif local_model.degrees_of_freedom < 1:
            yield (
                f"There are only {local_model.sample_count} samples for as many parameters, so "
                "the noise cannot be estimated, and the standard errors are infinite. Give more "
                "data."
            )
        yield from warnings.format_alternative_warnings(
            problem.space, self.values, self.alternative_solutions, is_unidentifiable
        )
        # Away from the optimum, residual patterns do not indicate a misspecified model.
        convergence_warnings = list(
            warnings.check_convergence(local_model, self.active_bounds, grid_steps)
        )
        if (
            convergence_warnings
            and not boundary_warnings
            and (self.is_on_grid or not is_unidentifiable.any())
        ):
            yield from convergence_warnings
        elif not convergence_warnings and not boundary_warnings:
            yield from warnings.check_residual_patterns(local_model)

    def _linearize_centered(self) -> Linearization:
        problem, values = self.centered.problem, self.centered.from_original(self.values)
        assert isinstance(problem, FitProblem)
        local_model = Linearization(problem, values, MeasurementIndices.from_problem(problem))
        if (
            self.centered
            and local_model.loss > self.best.loss + local_model.loss_per_unit_chi2 / 100
        ):
            # Rounding the original parameters moved the point away from the search's solution.
            return Linearization(
                problem, find_local_minima(local_model, [values])[0, :-1], local_model.cells
            )
        return local_model

    def _find_alternatives(self, centered_model: Linearization) -> None:
        reparameterization, parameter_count = self.centered, len(self.values)

        def to_centered(rows: Floats | list[Floats]) -> Floats:
            table = np.array(rows, np.float64).reshape(-1, parameter_count + 1)
            for row in table if reparameterization else ():
                row[:-1] = reparameterization.from_original(row[:-1].copy())
            return np.asarray(table[np.isfinite(table).all(axis=1)])

        other_runs = [run for run in self.runs if run is not self.best]
        other_values = self.problem.space.to_values_array([run.params for run in other_runs])
        run_solutions = np.column_stack([other_values, [run.loss for run in other_runs]])
        local_minima = [row for run in self.runs if run.valleys is not None for row in run.valleys]
        alternatives = find_alternative_solutions(
            centered_model,
            self.best.loss,
            to_centered(run_solutions),
            to_centered(local_minima),
            self.identifiability,
            not self.is_on_grid,
        )
        for alternative in alternatives:
            values, differs = (
                reparameterization.to_original(alternative.values),
                (self.centering_jacobian != 0) @ alternative.differs,
            )
            if (self.problem.space.project_values(values) == values).all():
                self.alternative_solutions.append(
                    alternative._replace(values=values, differs=differs)
                )

    def get_refit_diagnosis(self, name: str | None = None) -> Diagnosis:
        """Return the centered problem's diagnosis, or `self` if centering changes `name`."""
        transformed_keys = np.compress(self.centered.is_transformed, self.problem.space.keys)
        if (
            not self.centered
            or self.centered_linearization is None
            or name in transformed_keys
            or self.active_bounds.any()
        ):
            return self
        problem = self.centered_linearization.problem
        best_run = replace(
            self.best,
            params=problem.space.to_params(self.centered_linearization.values),
            valleys=None,
        )
        return Diagnosis(problem, (best_run,), best_run, None, self.is_on_grid, False)

    def _find_binding_bounds(self) -> list[int]:
        """Return the indices of the parameters whose bounds are binding."""
        is_binding = self.active_bounds != 0
        if self.linearization is not None and is_binding.any():
            if warnings.compute_relative_residuals(self.linearization).max() < 1e-9:
                return []
            # An unidentifiable parameter may end at a bound by accident.
            loss_reduction = self.linearization.predict_loss_reduction(
                np.zeros_like(is_binding)
            ) - self.linearization.predict_loss_reduction(is_binding)
            if not loss_reduction > self.linearization.loss_per_unit_chi2:
                is_binding &= ~self.identifiability.is_unidentifiable
        return np.flatnonzero(is_binding).tolist()

    @cached_property
    def is_unidentifiable(self) -> np.ndarray:
        """bool[free parameters]: those that are not identifiable within the estimate's mode."""
        connected_masks = [
            alternative.differs
            for alternative in self.alternative_solutions
            if alternative.is_connected
        ]
        if self.linearization is None:
            return self.identifiability.is_unidentifiable
        is_unidentifiable = (self.centering_jacobian != 0) @ self.identifiability.is_unidentifiable
        return np.any([is_unidentifiable, *connected_masks], axis=0) | (
            self.linearization.degrees_of_freedom < 1
        )

    @cached_property
    def output_noises(self) -> list[covariance.OutputNoise]:
        """The fitted noise model of each output."""
        assert self.centered_linearization is not None
        with np.errstate(all="ignore"):
            return covariance.fit_output_noises(self.centered_linearization)

    @cached_property
    def _centered_covariance(self) -> covariance.Covariance | None:
        """The sandwich covariance of the centered problem, or the classical one if that fails."""
        local_model = self.centered_linearization
        if local_model is None:
            return None
        if (
            local_model.degrees_of_freedom > 0
            and local_model.residual_sum_of_squares
            and local_model.inverse_information_root.size
        ):
            with np.errstate(all="ignore"), suppress(ArithmeticError, ValueError, LookupError):
                estimate = covariance.compute_sandwich_covariance(local_model, self.output_noises)
                if np.isfinite(estimate.matrix).all():
                    return estimate
        return covariance.compute_classical_covariance(local_model)  # Its `basis` says so.

    @cached_property
    def sandwich_covariance(self) -> covariance.Covariance | None:
        """The covariance of the original parameters, which gives the default errors."""
        estimate = self._centered_covariance
        if estimate is None or not self.centered:
            return estimate
        with np.errstate(all="ignore"):
            return estimate._replace(
                matrix=self.covariance_root @ self.covariance_root.T,
                degrees_of_freedom=self._transform_dof(estimate),
            )

    @cached_property
    def covariance_root(self) -> Floats:
        """R, with R Rᵀ = `sandwich_covariance`. Multiplying gradients by R avoids cancellation."""
        assert self._centered_covariance is not None
        return uncentering.compute_covariance_root(
            self._centered_covariance.matrix, self.centering_jacobian
        )

    def _transform_dof(self, estimate: covariance.Covariance) -> Floats:
        return np.asarray(
            np.where(self.centering_jacobian != 0, estimate.degrees_of_freedom, np.inf).min(axis=1)
        )

    @cached_property
    def uncertainty(self) -> Uncertainty:
        profiles = _LazyProfiles(lambda: compute_profiles(self))
        uncertainty = replace(
            self._create_uncertainty(self._centered_covariance), profiles=profiles
        )
        if self.centered_linearization is None or not is_at_boundary(self.centered_linearization):
            return uncertainty
        # The information is unreliable there, so derive each error from the profile's longer side.
        lengths = np.abs(np.array([*uncertainty.intervals().values()]).T - uncertainty.values)
        errors = lengths.max(axis=0) / compute_t_quantiles(0.95, uncertainty.freedom)
        is_replaced = np.isin(uncertainty.names, [*profiles]) & np.isfinite(errors)
        errors = np.where(is_replaced, np.maximum(errors, uncertainty.errors), uncertainty.errors)
        return replace(uncertainty, errors=errors)

    @cached_property
    def band_root(self) -> Floats:
        """`covariance_root`, with each row scaled to the reported standard error."""
        if self.centered_linearization is None or not is_at_boundary(self.centered_linearization):
            return self.covariance_root
        errors = np.array([self.uncertainty.stderr[key] for key in self.problem.space.keys])
        ratios = errors / np.hypot.reduce(self.covariance_root, axis=1)
        return np.asarray(self.covariance_root * np.where(np.isfinite(ratios), ratios, 1)[:, None])

    @cached_property
    def classical_uncertainty(self) -> Uncertainty:
        """The uncertainty under white noise of constant variance."""
        return self._create_uncertainty(
            None
            if self.centered_linearization is None
            else covariance.compute_classical_covariance(self.centered_linearization)
        )

    def _create_uncertainty(self, estimate: covariance.Covariance | None) -> Uncertainty:
        entries = self.problem.space.entries
        is_free = np.array([not entry.param.is_fixed for entry in entries], bool)
        errors, dof = np.where(is_free, np.nan, 0), np.full(len(entries), np.inf)
        correlations = None
        if estimate is not None:
            matrix, row_scales = estimate.matrix, np.ones(len(self.values))
            if self.centered:
                root = uncentering.compute_covariance_root(matrix, self.centering_jacobian)
                row_scales = np.abs(root).max(axis=1) + 1e-307
                matrix = (root / row_scales[:, None]) @ (root / row_scales[:, None]).T
            free_errors = np.sqrt(np.maximum(matrix.diagonal(), 0))
            scales = np.where((free_errors > 0) & ~self.is_unidentifiable, free_errors, np.nan)
            free_errors *= row_scales
            free_errors[list(self.identifiability.probed_errors)] = list(
                self.identifiability.probed_errors.values()
            )
            errors[is_free] = np.where(self.is_unidentifiable, np.inf, free_errors)
            dof[is_free] = self._transform_dof(estimate)
            correlations = np.full((len(entries), len(entries)), np.nan)
            ratios = matrix / scales / scales[:, None]
            correlations[np.ix_(is_free, is_free)] = np.clip(ratios, -1, 1)
        return Uncertainty(
            names=tuple(self.best.params),
            values=np.array(list(self.best.params.values())),
            errors=errors,
            freedom=dof,
            correlations=correlations,
            bounds=np.array([entry.param.limits for entry in entries]).reshape(-1, 2).T,
            basis=f"none: {self.skip_reason}" if estimate is None else estimate.method_description,
        )

    @cached_property
    def alternatives(self) -> tuple[Alternative, ...]:
        return tuple(map(self._describe_alternative, self.alternative_solutions))

    def _describe_alternative(self, alternative: AlternativeSolution) -> Alternative:
        space, params = self.problem.space, self.problem.space.to_params(alternative.values)
        keys = [space.keys[index] for index in np.flatnonzero(alternative.differs)]
        errors = self.uncertainty.stderr
        if not alternative.is_connected and alternative.kind != "sign":
            run = replace(self.best, params=params, loss=alternative.loss, valleys=None)
            errors = Diagnosis(self.problem, (run,), run, None, True, False).uncertainty.stderr
        changes, stderr = ({key: mapping[key] for key in keys} for mapping in (params, errors))
        return Alternative(alternative.kind, changes, alternative.loss, stderr)

    @cached_property
    def remarks(self) -> dict[str, str]:
        space = self.problem.space
        remarks = {entry.key: "fixed" for entry in space.entries if entry.param.is_fixed}
        for key, is_integer, active_bound, is_unidentifiable in zip(
            space.keys, space.is_integer, self.active_bounds, self.is_unidentifiable, strict=True
        ):
            notes = (
                ["not identifiable"] if is_unidentifiable else ["an integer"] if is_integer else []
            )
            notes += (
                [f"at its {'lower' if active_bound < 0 else 'upper'} bound"] if active_bound else []
            )
            if notes:
                remarks[key] = ", ".join(notes)
        return remarks

    @cached_property
    def _scores_and_traces(self) -> tuple[tuple[Score, ...], Traces]:
        if not isinstance(self.problem, FitProblem):
            return (), Traces()
        with np.errstate(all="ignore"):
            if self.centered_linearization is None:
                problem, values = self.problem, self.values
                predicted = problem.predict_outputs_and_extras(values, problem.held_out)
            else:
                problem, values = (
                    self.centered_linearization.problem,
                    self.centered_linearization.values,
                )
                predicted = linearization.predict_candidates(
                    problem, values[None], problem.held_out
                )[..., 0]
            return tuple(compute_scores(problem, predicted, values)), create_traces(
                problem, predicted
            )

    @property
    def scores(self) -> tuple[Score, ...]:
        return self._scores_and_traces[0]

    @property
    def curves(self) -> Traces:
        return self._scores_and_traces[1]


def _format_exception(error: Exception) -> str:
    return f"{type(error).__name__}({str(error).partition(chr(10))[0][:100]!r})"
