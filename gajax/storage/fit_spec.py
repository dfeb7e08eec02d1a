"""`FitSpec`: the serializable inputs of a fit, from which its problem and method are rebuilt."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from gajax.data import Table
from gajax.methods import SERIALIZABLE_METHODS, Method
from gajax.models.network.definition import Network
from gajax.objective import FitProblem, FunctionProblem, Problem, Setup
from gajax.parameters import FixedPoint, Param
from gajax.search import Budget
from gajax.storage.codec import CodePlaceholder, copy_as_stored, create_setting_codec, is_equal
from gajax.storage.experiments import (
    Experiment,
    describe_data_changes,
    extract_experiments,
    hash_experiments,
)

SETTING = create_setting_codec(
    param=Param, fixed_point=FixedPoint, network=Network, code=CodePlaceholder
)
CODE_OPTIONS = ("model", "loss", "integrator")  # The options that may be Python code.


@dataclass(frozen=True, eq=False)
class FitSpec:
    """A problem, a method and a seed. Functions are stored as placeholders, and must be resupplied.

    Attributes:
        options: The fields of the calibrated `Setup`; from `minimize`, "model" and "bounds".
        automatic: The options that the user left for gajax to choose.
        experiments: The data, of which `minimize` has none.
        method: The method's public name.
        sha256: The checksum of the formula and the data.
    """

    options: dict[str, Any]
    automatic: tuple[str, ...]
    experiments: tuple[Experiment, ...]
    method: str
    settings: dict[str, Any]
    seed: int
    sha256: str

    @classmethod
    def from_problem(
        cls, problem: Problem, method: Method, seed: int, automatic_options: tuple[str, ...]
    ) -> FitSpec:
        """Return the spec of a fit, as a copy independent of the user's bounds and arrays."""
        options, settings = _copy_settings(problem.options), _copy_settings(method.settings)
        data = extract_experiments(problem) if isinstance(problem, FitProblem) else ()
        name = type(method).__name__
        if SERIALIZABLE_METHODS.get(name, type(method)) is not type(method):
            name = f"{type(method).__module__}.{name}"
        sha256 = compute_checksum(options["model"], data)
        return cls(options, automatic_options, data, name, settings, int(seed), sha256)

    @property
    def code_options(self) -> list[str]:
        """The names of the options that are Python code."""
        return [name for name, value in self.options.items() if isinstance(value, CodePlaceholder)]

    def create_problem(
        self, code: Mapping[str, Any] | None = None, tables: Sequence[Table] | None = None
    ) -> Problem:
        """Return the problem, with no calibration. `code` and `tables` replace the stored ones."""
        if missing_options := [name for name in self.code_options if name not in (code or ())]:
            return PlaceholderProblem(missing_options[0])
        options = {**self.options, **(code or {})}
        if self.experiments:
            return FitProblem(
                Setup(**options),
                tables or [experiment.to_table() for experiment in self.experiments],
            )
        if not callable(options["model"]):
            raise ValueError(
                "This run comes from minimize. Pass its objective function, and no data."
            )
        return FunctionProblem(options["model"], options["bounds"])

    def create_method(self) -> Method:
        """Return the stored method, or a placeholder if it contains Python code."""
        has_code = any(isinstance(value, CodePlaceholder) for value in self.settings.values())
        if self.method in SERIALIZABLE_METHODS and not has_code:
            return SERIALIZABLE_METHODS[self.method](**self.settings)
        return AbsentMethod(self.method)

    def describe_changes(self, new_spec: FitSpec, step_limit: str | None = None) -> Iterator[str]:
        """Yield a phrase for each difference between this spec and `new_spec`.

        Given the method's `step_limit`, the limits that only end a run may differ.
        """
        yield from self.describe_option_changes(new_spec.options)
        yield from describe_data_changes(self.experiments, new_spec.experiments)
        yield from describe_differences({"method": self.method}, {"method": new_spec.method})
        if self.method == new_spec.method:
            # No step depends on these limits. A step does depend on `evaluations`, which truncates
            # the last one, and on whether there is a time budget at all.
            is_timed = self.settings.get("seconds") and new_spec.settings.get("seconds")
            limits = (step_limit, is_timed and "seconds") if step_limit else ()
            # A setting that the file lacks was added in a later version, so it is not compared.
            new_settings = {name: new_spec.settings.get(name) for name in self.settings}
            old_settings = {
                name: new_settings[name] if name in limits else value
                for name, value in self.settings.items()
            }
            yield from describe_differences(old_settings, new_settings, "the method's ")
        yield from describe_differences({"seed": self.seed}, {"seed": new_spec.seed})

    def describe_option_changes(self, options: Mapping[str, Any]) -> Iterator[str]:
        """Yield a phrase for each of `options` that differs. Unset automatic options are equal."""
        new_options = _copy_settings(options) | {
            name: self.options.get(name) for name in self.automatic if options.get(name) is None
        }
        # Defaults for newer options.
        old_options = {name: getattr(Setup, name, None) for name in new_options} | self.options
        for option_values in (old_options, new_options):
            model, bounds = option_values.pop("model"), option_values.get("bounds") or {}
            option_values["the formula" if isinstance(model, str) else "the model"] = model
            if isinstance(bounds, Mapping):
                option_values["bounds"] = None
                option_values |= {
                    f"bounds[{name!r}]": _normalize_bound(bound) for name, bound in bounds.items()
                }
        return describe_differences(old_options, new_options)


def compute_checksum(model: Any, experiments: Sequence[Experiment]) -> str:
    """Return the SHA-256 of `model`, if it is a formula, and of `experiments`."""
    formula = model if isinstance(model, str) else ""
    return hashlib.sha256(
        f"{formula}\n{hash_experiments(experiments)}".encode(errors="replace")
    ).hexdigest()


def validate_code_options(code: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `code` that are not None. Raise TypeError for an unknown option."""
    if unknown_options := code.keys() - set(CODE_OPTIONS):
        raise TypeError(
            f"{min(unknown_options)!r} cannot be overridden. Valid options: {CODE_OPTIONS}."
        )
    return {name: value for name, value in code.items() if value is not None}


def describe_differences(
    old_values: Mapping[str, Any], new_values: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    """Yield a phrase, starting with `prefix`, for each entry that differs from `old_values` to
    `new_values`.
    """
    for name in dict.fromkeys([*old_values, *new_values]):
        if not is_equal(old_value := old_values.get(name), new_value := new_values.get(name)):
            yield f"{prefix}{name} was {old_value!r:.200}, and is now {new_value!r:.200}"


def _copy_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: copy_as_stored(value, SETTING) for name, value in values.items()}


def _normalize_bound(bound: Any) -> Any:
    """Return `bound` as (lower, upper) if it is only a range, so equal ranges compare equal."""
    bound = bound.to_param() if isinstance(bound, FixedPoint) else bound
    if isinstance(bound, Param) and bound == Param(bound.lower, bound.upper):
        bound = bound.lower, bound.upper
    bound = bound.tolist() if hasattr(bound, "tolist") else bound
    return (bound, bound) if isinstance(bound, int | float | None) else bound


class PlaceholderProblem(Problem):
    """A placeholder for a loaded problem whose `option` is Python code that was not resupplied."""

    def __init__(self, option: str) -> None:
        self.message = (
            f"This run's {option} is Python code, which is not serialized. Pass it again, "
            f"as in gajax.load(path, {option}=...). resume, replay and merge accept {option}= too."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ValueError(self.message)


@dataclass(frozen=True)
class AbsentMethod(Method):
    """A placeholder for a method that holds code, such as a `Gradient` with its optimizer."""

    text: str

    def __str__(self) -> str:
        return self.text

    def prepare(self, problem: Problem, budget: Budget) -> NoReturn:
        raise ValueError(
            f"This run's method, {self.text}, contains Python code, which is not serialized. Pass "
            "it again as method=."
        )
