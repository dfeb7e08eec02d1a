"""An equation's noise model: lines such as y ~ normal(mu, s), priors, and terms such as e[k]."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gajax.equations.expression import Call, Line, Name, Node, find_names, get_signed_terms
from gajax.equations.tokens import truncate_text


class NoiseLine(NamedTuple):
    """A distribution, with its predicted value and its other arguments."""

    distribution: str
    predicted: Node  # Its mean, or a lognormal's median.
    arguments: dict[str, Node]  # Keyed by role, in the order that the likelihood expects.
    text: str

    @property
    def is_logarithmic(self) -> bool:
        """Whether the noise applies to the logarithm of the measurement."""
        return self.distribution.startswith("log")

    @classmethod
    def from_line(cls, line: Line) -> NoiseLine:
        """Create the distribution of a `line` of the form `name ~ distribution(...)`."""
        assert isinstance(line.expression, Call)
        name, call_arguments = line.expression
        predicted, arguments = (
            call_arguments[0],
            dict(zip(["sigma"], call_arguments[1:], strict=False)),
        )
        if name == "student_t":
            predicted, arguments = (
                call_arguments[1],
                {"sigma": call_arguments[2], "nu": call_arguments[0]},
            )
        elif name == "binomial":
            predicted, arguments = Call("*", call_arguments), {"trials": call_arguments[0]}
        elif name.startswith("log"):
            is_log = isinstance(predicted, Call) and predicted.operation == "log"
            predicted = predicted.arguments[0] if is_log else Call("exp", (predicted,))  # type: ignore[union-attr]
        return cls(name, predicted, arguments, line.text)


def extract_noise_lines(
    lines: Sequence[Line], columns: Collection[str]
) -> tuple[list[Line], dict[str, NoiseLine], dict[str, NoiseLine]]:
    """Return `lines` with each column's ~ replaced by its prediction, the noises and the priors."""
    deterministic_lines = [line for line in lines if line.kind != "noise"]
    defined_names = {line.name for line in deterministic_lines if line.kind != "start"}
    noises: dict[str, NoiseLine] = {}
    for line in (line for line in lines if line.kind == "noise"):
        if line.name in noises:
            raise ValueError(
                f"{line.name!r} has two distributions. Remove {truncate_text(line.text)!r}."
            )
        noise = noises[line.name] = NoiseLine.from_line(line)
        is_self_reference = noise.predicted in (Name(line.name), Name(line.name, timed=True))
        if line.name in columns and not (is_self_reference and line.name in defined_names):
            deterministic_lines.append(line._replace(kind="value", expression=noise.predicted))
    priors = {name: noise for name, noise in noises.items() if name not in columns}
    for name, prior in priors.items():
        if any(map(find_names, (prior.predicted, *prior.arguments.values()))):
            raise ValueError(
                f"{name!r} is not one of the columns {list(columns)}, so "
                f"{truncate_text(prior.text)!r} is a prior, whose arguments must be numbers. For "
                f"data, use columns={{{name!r}: ...}}."
            )
        if prior.distribution in ("poisson", "binomial"):
            raise ValueError(f"A prior cannot be a discrete distribution, as in {prior.text!r}.")
    return (
        deterministic_lines,
        {name: noise for name, noise in noises.items() if name in columns},
        priors,
    )


def create_argument_lines(noises: dict[str, NoiseLine], outputs: Sequence[str]) -> list[Line]:
    """Return a hidden line for each argument of each output's distribution."""
    if missing_outputs := [name for name in outputs if noises and name not in noises]:
        raise ValueError(
            f"{missing_outputs[0]!r} requires a distribution, because another output has one. Add "
            f"a line such as {missing_outputs[0]} ~ normal({missing_outputs[0]}, "
            f"s_{missing_outputs[0]})."
        )
    return [
        Line("value", f"{output}`{role}", expression, noises[output].text)
        for output in (outputs if noises else ())
        for role, expression in noises[output].arguments.items()
    ]


def find_innovations(
    lines: Sequence[Line], outputs: Sequence[str], defined_names: Collection[str]
) -> dict[str, str]:
    """Map each innovation, such as e[k] or e_y[k], that is not in `defined_names` to its output."""
    if any(line.kind == "rate" for line in lines):
        return {}
    timed_names = {use.name for line in lines for use in find_names(line.expression) if use.timed}
    candidates = {f"e_{output}": output for output in outputs}
    if "e" in timed_names and "e" not in defined_names:
        if len(outputs) > 1:
            candidate_list = " and ".join(f"{name}[k]" for name in candidates)
            raise ValueError(
                "Each output requires a separate noise term. Instead of e[k], write "
                f"{candidate_list}."
            )
        candidates = {"e": outputs[0]}
    innovations = {
        name: y
        for name, y in candidates.items()
        if name in timed_names and name not in defined_names
    }
    values = {line.name: line.expression for line in lines if line.kind == "value"}
    for name, output in innovations.items():
        if _compute_noise_coefficient(values[output], name, values, {output}) != 1:
            raise ValueError(
                f"{name}[k] is the prediction error of {output!r}, so it must be added "
                f"to {output}[k] once, with no factor: {output}[k] = ... + {name}[k]."
            )
    return innovations


def _compute_noise_coefficient(
    node: Node, noise: str, values: dict[str, Node], visited_names: set[str]
) -> float:
    """Return the coefficient of the current `noise` in the sum `node`; NaN if not additive."""
    coefficient = 0.0
    for sign, term in get_signed_terms(node):
        for use in find_names(term):
            if use.lag or use.lag_parameter or use.name in visited_names:
                continue
            term_coefficient = float(use.name == noise)
            if use.name in values:
                term_coefficient = _compute_noise_coefficient(
                    values[use.name], noise, values, visited_names | {use.name}
                )
            coefficient += (
                sign * term_coefficient if use == term or not term_coefficient else math.nan
            )
    return coefficient
