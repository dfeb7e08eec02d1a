"""`compare`: run several methods on one problem, at an equal budget."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from gajax import runner
from gajax.inference.method_statistics import MethodComparison, MethodResult, run_rank_tests
from gajax.methods import Method
from gajax.methods.protocol import DEFAULT_EVALUATIONS
from gajax.objective import FunctionProblem, Problem, Setup
from gajax.objective.options import AnyModel
from gajax.pipeline.calibration import Calibration, get_automatic_options
from gajax.pipeline.comparison_case import (
    ComparisonCase,
    MethodRuns,
    SuccessCriterion,
    describe_success_criterion,
    run_comparison_case,
)
from gajax.pipeline.context import read_problem
from gajax.records import FitWarning
from gajax.report import comparison_plot
from gajax.report.comparison import format_summary
from gajax.runs import prepare_search
from gajax.search import Budget
from gajax.validation import check_count, check_number

Methods = Method | Iterable[Method] | Mapping[str, Method]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(MethodComparison):
    """The result of `compare`. Print it for a table and a conclusion; index it by method name.

    Attributes:
        evaluations: Each seed's budget, or None if that was in seconds.
        seconds: Each method's budget for all its seeds, or None.
        success: A description of the success criterion.
        standings: Each method's runs and statistics.
        tests: For each ordered pair of names, a rank test's `p_value` and `effect`.
        judge: "training" or "holdout": the loss that the tests use.
        is_paired: Whether each seed had a separate data set.
        warnings: Warnings about the problem's specification.
    """

    warnings: list[str]

    def __getitem__(self, name: str) -> MethodResult:
        if name not in self.method_results:
            raise KeyError(
                f"There is no method {name!r}. Valid names: {list(self.method_results)}."
            )
        return self.method_results[name]

    def __repr__(self) -> str:
        return format_summary(self)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each method. `effect` and `p_value` compare `leader` with it."""
        rows = {}
        for name, method_result in self.method_results.items():
            lower, median, upper = method_result.quartiles
            success_lower, success_upper = method_result.success_interval
            p_value, effect = self.tests.get((self.leader, name), (math.nan, math.nan))
            rows[name] = {
                "median": median,
                "lower_quartile": lower,
                "upper_quartile": upper,
                "holdout_median": method_result.holdout_median,
                "accuracy": method_result.accuracy,
                "success_rate": method_result.success_rate,
                "success_lower": success_lower,
                "success_upper": success_upper,
                "failed": len(method_result.failed),
                "evaluations": method_result.evaluations,
                "seconds": method_result.seconds,
                "compile_seconds": method_result.compile_seconds,
                "effect": effect,
                "p_value": p_value,
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    def plot(self, axes: Axes | None = None) -> Axes:
        """Draw each method's median best loss against its cost, with a band for the quartiles."""
        return comparison_plot.plot_comparison(self, axes)


def compare(
    model: AnyModel | Callable[[dict[str, Any]], Any],
    data: Any = None,
    *,
    methods: Methods,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    evaluations: int | None = None,
    seconds: float | None = None,
    success: SuccessCriterion = None,
    judge: Literal["training", "holdout"] = "training",
    seeds: int | range = 32,
    seed: int = 0,
    device: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Run several methods on one problem at an equal budget, and test their differences.

    Args:
        model: As for `fit`; or, with no data, a function as for `minimize`.
        data: As for `fit`; or a function from a run's number to its data. Each seed then has a
            separate data set, which all methods share, and the tests are paired.
        methods: A dict of methods by name, a list, or one.
        sweep: Values for settings, such as `{"mutation": [0.01, 0.03]}`. Each method that has
            such settings is run at every combination.
        evaluations: The budget for each seed, which replaces the methods' own limits. By default
            it is the minimum of those limits, or 100,000 if there are none.
        seconds: Instead, a budget for all of a method's seeds together, without compilation.
        success: The loss at or below which a run succeeds, or a test of a `Run`. By default a
            run must end within 10% of the best of all. It stops no run.
        judge: The loss that the tests, the conclusion and `success` use.
        **options: Those of `fit` that define the problem, such as `bounds` and `holdout`.
    """
    methods_by_name = _expand_sweep(_name_methods(methods), sweep or {})
    check_count("evaluations", evaluations, 1, optional=True)
    check_number("seconds", seconds, 1e-3, 1e9, optional=True)
    if evaluations and seconds:
        raise ValueError(
            f"Specify one budget, not both evaluations={evaluations!r} and seconds={seconds!r}."
        )
    if not callable(success):
        check_number("success", success, -math.inf, math.inf, optional=True)
    if judge not in ("training", "holdout"):
        raise ValueError(f"judge must be 'training' or 'holdout', not {judge!r}.")
    if judge == "holdout" and not options.get("holdout"):
        raise ValueError("judge='holdout' requires held-out rows. Specify holdout=, such as 0.25.")
    run_indices = runner.resolve_run_indices(seeds)
    runner.create_run_keys(seed, run_indices[:1])
    seed_groups = (
        [range(run_index, run_index + 1) for run_index in run_indices]
        if callable(data)
        else [seeds]
    )
    cases: list[ComparisonCase] = []
    for seed_group in seed_groups:
        problem, automatic_options = _create_problem(
            model,
            data(seed_group[0]) if callable(data) else data,  # type: ignore[index]
            options,
        )
        problem.device = device
        if not evaluations and not seconds:
            evaluations, seconds = _find_min_budget(methods_by_name.values(), problem)
        budget = Budget(None, evaluations, seconds and seconds / len(seed_groups))
        cases.append(
            run_comparison_case(
                problem, automatic_options, methods_by_name, budget, seed_group, seed, progress
            )
        )
    messages = list(
        dict.fromkeys(message for comparison_case in cases for message in comparison_case.warnings)
    )
    for message in messages:
        warnings.warn(message, FitWarning, stacklevel=2)

    is_held_out, description = judge == "holdout", cases[0].description
    successes = [
        comparison_case.evaluate_successes(success, is_held_out) for comparison_case in cases
    ]
    method_results = {
        name: _create_method_result(
            [comparison_case.entries[name] for comparison_case in cases],
            [case_successes[1][name] for case_successes in successes],
        )
        for name in methods_by_name
    }
    ranks = [comparison_case.rank_losses(is_held_out) for comparison_case in cases]
    ranks_by_method = {
        name: np.concatenate([case_ranks[name] for case_ranks in ranks]) for name in methods_by_name
    }
    return Comparison(
        model=description.model,
        loss=", ".join(filter(None, (description.loss, description.simulation))),
        evaluations=evaluations,
        seconds=seconds,
        success=successes[0][0]
        if len(cases) == 1
        else describe_success_criterion(success, description),
        method_results=method_results,
        tests=run_rank_tests(ranks_by_method, is_paired=callable(data)),
        judge=judge,
        is_paired=callable(data),
        warnings=messages,
    )


def _create_method_result(entries: list[MethodRuns], success_masks: list[Any]) -> MethodResult:
    def concatenate_parts(arrays: list[Any]) -> Any:
        return None if arrays[0] is None else np.concatenate(arrays)

    return MethodResult(
        runs=tuple(run for entry in entries for run in entry.runs),
        holdout_losses=concatenate_parts([entry.holdout_losses for entry in entries]),
        succeeded=concatenate_parts(success_masks),
        seconds=sum(entry.seconds for entry in entries),
        compile_seconds=sum(entry.compile_seconds for entry in entries),
        notes=tuple(entries[0].get_notes([state for entry in entries for state in entry.states])),
        accuracies=concatenate_parts([entry.accuracies for entry in entries]),
    )


def _name_methods(methods: Any) -> dict[str, Method]:
    if isinstance(methods, Mapping):
        pairs = [(str(name), method) for name, method in methods.items()]
    else:
        is_list = np.iterable(methods) and not isinstance(methods, str)
        pairs = [(str(method), method) for method in (methods if is_list else [methods])]
    if not pairs or not all(isinstance(method, Method) for _, method in pairs):
        raise ValueError(
            f"methods must contain Method instances such as {{'GA2': gajax.GA()}}, not {methods!r}."
        )
    if len(dict(pairs)) < len(pairs):
        raise ValueError("Two methods have the same name. Pass methods as a dict with unique keys.")
    return dict(pairs)


def _expand_sweep(methods: Mapping[str, Any], sweep: Mapping[str, Any]) -> dict[str, Method]:
    values = {}
    for setting, argument in sweep.items():
        if setting in (
            "evaluations",
            "seconds",
            *(method.step_limit for method in methods.values()),
        ):
            raise ValueError(f"{setting!r} cannot be swept, as all methods use the same budget.")
        if not any(setting in method.settings for method in methods.values()):
            raise ValueError(f"sweep specifies {setting!r}, but no method has such a setting.")
        sequence = argument.tolist() if isinstance(argument, np.ndarray) else argument
        values[setting] = list(sequence) if np.iterable(sequence) else []
        if not values[setting] or isinstance(argument, str):
            raise ValueError(f"sweep requires a list of values for {setting!r}, not {argument!r}.")
    variants = {}
    for name, method in methods.items():
        swept_settings = [setting for setting in values if setting in method.settings]
        for combination in itertools.product(*(values[setting] for setting in swept_settings)):
            changes = dict(zip(swept_settings, combination, strict=True))
            assignments = [f"{setting}={value}" for setting, value in changes.items()]
            label = ", ".join(
                [name, *assignments] if len(methods) > 1 or not assignments else assignments
            )
            variants[label] = replace(method, **changes)
    return variants


def _create_problem(
    model: Any, data: Any, options: dict[str, Any]
) -> tuple[Problem, tuple[str, ...]]:
    """Return the calibrated problem, and the names of the options that gajax chose for it."""
    is_function = data is None and callable(model)
    allowed_options = (
        {"bounds"} if is_function else {field.name for field in fields(Setup)} - {"model"}
    )
    if unknown_options := sorted(set(options) - allowed_options):
        raise ValueError(
            f"compare has no option {unknown_options[0]!r} in this call. Valid options: "
            f"{sorted(allowed_options)}."
        )
    if is_function:
        return FunctionProblem(model, options.get("bounds", {})), ()
    setup = Setup(model=model, **options)
    return Calibration(Budget()).resolve_options(read_problem(setup, data)), get_automatic_options(
        setup
    )


def _find_min_budget(
    methods: Iterable[Method], problem: Problem
) -> tuple[int | None, float | None]:
    """Return the smallest budget of `methods` as (evaluations, seconds). Seconds have priority."""
    if time_limits := [limit for method in methods if (limit := method.budget.seconds)]:
        return None, min(time_limits)
    evaluation_limits = (
        [_get_evaluation_limit(method, problem) for method in methods] if len(problem.space) else []
    )
    return min(filter(None, evaluation_limits), default=DEFAULT_EVALUATIONS), None


def _get_evaluation_limit(method: Method, problem: Problem) -> int | None:
    max_steps, evaluations, _ = method.budget
    return evaluations or (
        max_steps and prepare_search(problem, method).count_evaluations(max_steps)
    )
