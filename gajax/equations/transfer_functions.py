"""Converts transfer functions in s and z to differential or difference equations."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, NoReturn

from gajax.equations.algebra import (
    Relation,
    add_nodes,
    divide_nodes,
    multiply_nodes,
    negate_node,
    replace_names,
)
from gajax.equations.expression import Call, Line, Name, Node, find_names
from gajax.equations.rational import VARIABLE, Polynomial, Rational, find_common_factor
from gajax.equations.tokens import truncate_text

MAX_ORDER = 12  # Of a polynomial in s.
MAX_POWER = 10_000  # Of z.
DERIVATIVE_OPERATOR = "`s"  # An s that cannot collide with a user's name.


class _Term(NamedTuple):
    """The operand of a rational function: a signal (None if there is none) and its dead time."""

    signal: Node | None = None
    delay: Node = 0.0


_Sum = dict[_Term, Rational]


class _Path(NamedTuple):
    """The transfer path from one signal to the output, over the common denominator."""

    signal: Node
    delay: Node
    gain: Node
    numerator: Polynomial


class TransferFunction:
    """A relation that is linear in its output, with the operator `variable` (s or z)."""

    def __init__(
        self, relation: Relation, output: str, variable: str, signals: Collection[str]
    ) -> None:
        """`signals` are the names that vary with time."""
        self.text, self.output, self.variable = relation.text, output, variable
        self.signals = signals
        terms = self._collect_terms(relation.residual)
        output_factor = terms.pop(_Term(Name(output)), None)
        if output_factor is None or any(term.signal == Name(output) for term in terms):
            self._raise_error(f"A dead time in the loop of {output!r} cannot be simulated")
        if not any(self._is_time_varying(term.signal or 1.0) for term in terms):
            self._raise_error(f"A transfer function requires an input, such as u({variable})")
        normalizer = output_factor.multiply_by(Rational(-1.0)).raise_to_power(-1)
        ratios = {term: ratio.multiply_by(normalizer) for term, ratio in terms.items()}
        # In s, direct feedthrough terms do not use the common denominator.
        self.feedthrough = [
            (term, ratios.pop(term).gain)
            for term in list(ratios)
            if variable != "z" and not ratios[term].powers
        ]
        common_denominator = find_common_factor([Rational(1.0), *ratios.values()]).raise_to_power(
            -1
        )
        self.denominator = common_denominator.to_polynomial()
        self.paths = [
            _Path(
                signal or 1.0,
                delay,
                ratio.gain,
                ratio.multiply_by(common_denominator)._replace(gain=1.0).to_polynomial(),
            )
            for (signal, delay), ratio in ratios.items()
        ]
        # Sort constants last, so the first path is an input.
        self.paths.sort(key=lambda path: path.signal == 1)

    def to_difference_lines(self) -> list[Line]:
        """Return the line y[k] = ... for polynomials in 1/z."""
        leading_coefficient, *lag_coefficients = self.denominator
        if leading_coefficient == 0:
            self._raise_error(
                "The output would depend on future inputs. Reduce the numerator's degree in z"
            )
        terms = [
            multiply_nodes(negate_node(weight), Name(self.output, lag, timed=True))
            for lag, weight in enumerate(lag_coefficients, 1)
        ]
        for signal, delay, gain, numerator in self.paths:
            for lag, weight in enumerate(numerator):
                terms.append(
                    multiply_nodes(
                        multiply_nodes(gain, weight), self._apply_lag(signal, lag, delay)
                    )
                )
        return [
            Line(
                "value", self.output, divide_nodes(add_nodes(terms), leading_coefficient), self.text
            )
        ]

    def to_differential_lines(self, starts: Sequence[Node | None], at_rest: bool) -> Iterator[Line]:
        """Yield lines whose states are the output and its derivatives, minus the input terms.

        `starts` holds those derivatives just before the first row, or None if unspecified. Unless
        `at_rest`, the system was in steady state at the output's first value until then.
        """
        order, y = len(self.denominator) - 1, self.output
        if any(len(path.numerator) > order + 1 for path in self.paths):
            self._raise_error(
                "The output would depend on the input's derivative. Add a lag to the denominator"
            )
        if not 1 <= order <= MAX_ORDER:
            self._raise_error(
                f"The denominator's degree in s is {order}, and must be 1 to {MAX_ORDER}"
            )
        a = [
            divide_nodes(coefficient, self.denominator[-1])
            for coefficient in self.denominator[::-1]
        ]
        markov = [self._compute_markov_parameters(path, a) for path in self.paths]
        forcing = [multiply_nodes(path.gain, path.signal) for path in self.paths]
        feedthrough = [
            (multiply_nodes(gain, term.signal or 1.0), term.delay)
            for term, gain in self.feedthrough
        ]
        # If the feedthrough is constant, the output itself can be a state, and so be fed back.
        is_state = all(path_markov[0] == 0 for path_markov in markov) and not any(
            self._is_time_varying(w) for w, _ in feedthrough
        )
        states = [y if is_state else f"{y}°", *(y + "'" * i for i in range(1, order))]
        offset = add_nodes(w for w, _ in feedthrough) if is_state else 0.0

        # Each forcing just before the first row, and the first state's initial value.
        initial_forcing = [0.0 if at_rest else self._evaluate_at_start(term) for term in forcing]
        initial_state: Node = 0.0
        if not at_rest or starts[0] is not None:
            path_feedthrough = [
                multiply_nodes(path_markov[0], w)
                for path_markov, w in zip(markov, forcing, strict=True)
            ]
            is_delayed = self.paths[0].delay != 0
            initial_feedthrough = self._evaluate_at_start(
                add_nodes([*(w for w, _ in feedthrough), *path_feedthrough[is_delayed:]])
            )
            initial_state = add_nodes(
                [
                    Name(y, timed=True) if starts[0] is None else starts[0],
                    negate_node(initial_feedthrough),
                ]
            )
            if not at_rest:
                initial_forcing[0] = self._compute_steady_forcing(
                    initial_state, a, markov, initial_forcing, is_delayed
                )
            initial_state = add_nodes(
                [
                    initial_state,
                    negate_node(
                        multiply_nodes(markov[0][0], initial_forcing[0]) if is_delayed else 0.0
                    ),
                ]
            )

        inputs = [
            self._apply_delay(w, path.delay) for w, path in zip(forcing, self.paths, strict=True)
        ]
        if self.paths[0].delay != 0 and not at_rest:
            # The steady-state input applies until the dead time has elapsed.
            steady_input_name, has_delay_elapsed = (
                f"{y}⁻",
                Name("t", delay=self.paths[0].delay, timed=True),
            )
            inputs[0] = Call("where", (has_delay_elapsed, inputs[0], Name(steady_input_name)))
            yield Line("rate", steady_input_name, 0.0, self.text)
            yield Line("start", steady_input_name, initial_forcing[0], self.text)

        def sum_input_terms(row: int, signals: Sequence[Node]) -> Node:
            return add_nodes(
                multiply_nodes(path_markov[row], w)
                for path_markov, w in zip(markov, signals, strict=True)
            )

        values = [add_nodes([Name(states[0]), negate_node(offset)]), *map(Name, states[1:])]
        feedback = add_nodes(
            negate_node(multiply_nodes(a[order - i], x)) for i, x in enumerate(values)
        )
        for i, (name, rate) in enumerate(zip(states, [*values[1:], feedback], strict=True)):
            yield Line("rate", name, add_nodes([rate, sum_input_terms(i + 1, inputs)]), self.text)
            if i:
                start = add_nodes(
                    [starts[i] or 0.0, negate_node(sum_input_terms(i, initial_forcing))]
                )
                yield Line("start", name, start, self.text)
        if not is_state:
            feedthrough_terms = [
                sum_input_terms(0, inputs),
                *(self._apply_delay(w, delay) for w, delay in feedthrough),
            ]
            yield Line("value", y, add_nodes([values[0], *feedthrough_terms]), self.text)
            yield Line("start", states[0], initial_state, self.text)
        elif at_rest or starts[0] is not None:
            yield Line("start", y, offset if starts[0] is None else starts[0], self.text)

    def _compute_markov_parameters(self, path: _Path, a: list[Node]) -> list[Node]:
        """Return the leading coefficients of the series of `path` in 1/s."""
        padded_numerator = (*path.numerator, *[0.0] * len(a))[: len(a)]
        coefficients: list[Node] = []
        for i, b in enumerate(reversed(padded_numerator)):
            previous_terms = (
                negate_node(multiply_nodes(a[i - m], coefficient))
                for m, coefficient in enumerate(coefficients)
            )
            coefficients.append(add_nodes([divide_nodes(b, self.denominator[-1]), *previous_terms]))
        return coefficients

    def _compute_steady_forcing(
        self,
        initial_state: Node,
        a: list[Node],
        markov: list[list[Node]],
        initial_forcing: list[Node],
        is_delayed: bool,
    ) -> Node:
        """Return the first path's forcing that keeps the first state at `initial_state`."""
        constant_coefficient = self.denominator[0]
        gains = [
            add_nodes(
                [
                    path.numerator[0],
                    negate_node(multiply_nodes(constant_coefficient, path_markov[0])),
                ]
            )
            for path, path_markov in zip(self.paths, markov, strict=True)
        ]
        gain = self.paths[0].numerator[0] if is_delayed else gains[0]
        other_terms = (
            negate_node(multiply_nodes(path_gain, w))
            for path_gain, w in zip(gains[1:], initial_forcing[1:], strict=True)
        )
        return (
            0.0
            if gain == 0
            else divide_nodes(
                add_nodes([multiply_nodes(constant_coefficient, initial_state), *other_terms]), gain
            )
        )

    def _collect_terms(self, node: Node) -> _Sum:
        is_static = all(use.name not in (self.variable, self.output) for use in find_names(node))
        if is_static and not self._is_time_varying(node):
            return {_Term(): Rational(node)}
        if node == Name(self.variable):
            return {_Term(): Rational(1.0, {VARIABLE: -1 if self.variable == "z" else 1})}
        if isinstance(node, Name) and not (node.lag or node.lag_parameter):
            return {_Term(Name(node.name), node.delay or 0.0): Rational(1.0)}
        if is_static and not self._is_linear(node):  # Such as u^2, which is one more input.
            return {_Term(node): Rational(1.0)}
        match node:
            case Call("+", summands):
                return self._add_terms([*map(self._collect_terms, summands)])
            case Call("-", (operand,)):
                return self._multiply_terms({_Term(): Rational(-1.0)}, self._collect_terms(operand))
            case Call("*", (left, right)):
                return self._multiply_terms(self._collect_terms(left), self._collect_terms(right))
            case Call("/", (numerator, denominator)):
                return self._multiply_terms(
                    self._collect_terms(numerator), self._raise_to_power(denominator, -1.0)
                )
            case Call("exp", (power,)) | Call("^", (Name("e"), power)) if self.variable != "z":
                return self._parse_dead_time(power)
            case Call("^", (base, power)):
                return self._raise_to_power(base, power)
        self._raise_unsupported_form()

    def _is_linear(self, node: Node) -> bool:
        match node:
            case Call("*", factors):
                return not all(map(self._is_time_varying, factors))
            case Call("/", (_, denominator)):
                return not self._is_time_varying(denominator)
        return isinstance(node, Call) and node.operation in ("+", "-")

    def _add_terms(self, summands: list[_Sum]) -> _Sum:
        has_signal = any(term.signal is not None for summand in summands for term in summand)
        merged_terms: _Sum = {}
        for term, ratio in (item for summand in summands for item in summand.items()):
            if has_signal and term.signal is None:
                # In a sum with a signal, c is a constant input. So is c/s, the transform of a
                # constant.
                term = term._replace(signal=1.0)
                if self.variable != "z" and ratio.powers.get(VARIABLE, 0) < 0:
                    ratio = ratio.multiply_by(Rational(1.0, {VARIABLE: 1}))
            merged_terms[term] = (
                merged_terms[term].add_rational(ratio) if term in merged_terms else ratio
            )
        return {term: ratio for term, ratio in merged_terms.items() if ratio.gain != 0}

    def _multiply_terms(self, left: _Sum, right: _Sum) -> _Sum:
        products = []
        for left_term, first_ratio in left.items():
            for right_term, second_ratio in right.items():
                if left_term.signal is not None and right_term.signal is not None:
                    self._raise_unsupported_form()
                term = _Term(
                    left_term.signal or right_term.signal,
                    add_nodes([left_term.delay, right_term.delay]),
                )
                products.append({term: first_ratio.multiply_by(second_ratio)})
        return self._add_terms(products)

    def _raise_to_power(self, base: Node, power: Node) -> _Sum:
        if base == Name("z") and self.variable == "z" and not isinstance(power, float):
            return {_Term(None, add_nodes([negate_node(power)])): Rational(1.0)}
        terms = self._collect_terms(base)
        if len(terms) != 1 or next(iter(terms)).signal is not None:
            self._raise_unsupported_form()
        if not (isinstance(power, float) and power.is_integer() and abs(power) <= MAX_POWER):
            self._raise_error(f"A power of {self.variable} must be an integer up to {MAX_POWER:,}")
        ((term, ratio),) = terms.items()
        return {_Term(None, multiply_nodes(power, term.delay)): ratio.raise_to_power(int(power))}

    def _parse_dead_time(self, power: Node) -> _Sum:
        terms = self._collect_terms(power)
        if list(terms) != [_Term()] or terms[_Term()].powers != {VARIABLE: 1}:
            self._raise_error("Write a dead time as exp(-d*s)")
        delay = _factor_out_sign(negate_node(terms[_Term()].gain))
        if isinstance(delay, Call) and delay.operation == "-":
            self._raise_error(
                "The output would depend on future inputs. Write a dead time as exp(-d*s)"
            )
        return {_Term(None, delay): Rational(1.0)}

    def _is_time_varying(self, node: Node) -> bool:
        return any(use.name in self.signals or use.timed for use in find_names(node))

    def _evaluate_at_start(self, node: Node) -> Node:
        return replace_names(
            node, lambda x: Name(x.name, timed=True) if self._is_time_varying(x) else x
        )

    def _apply_delay(self, node: Node, delay: Node) -> Node:
        if delay == 0:
            return node
        if Name("t") in find_names(node):
            self._raise_error("Only an input can have a dead time, and 't' is not one")
        delayed_name = Name("", delay=delay, timed=True)
        return replace_names(
            node, lambda x: delayed_name._replace(name=x.name) if self._is_time_varying(x) else x
        )

    def _apply_lag(self, node: Node, lag: int, delay: Node) -> Node:
        summands = (
            delay.arguments if isinstance(delay, Call) and delay.operation == "+" else (delay,)
        )
        constant_lag = sum(summand for summand in summands if isinstance(summand, float))
        names = [summand.name for summand in summands if isinstance(summand, Name)]
        if (
            len(names) > 1
            or any(isinstance(summand, Call) for summand in summands)
            or constant_lag % 1
        ):
            self._raise_error("The lag must be an integer or one parameter, as in z^-2 or z^-n")
        delayed_name = Name("", lag + int(constant_lag), next(iter(names), None), timed=True)
        return replace_names(
            node, lambda x: delayed_name._replace(name=x.name) if self._is_time_varying(x) else x
        )

    def _raise_unsupported_form(self) -> NoReturn:
        if self.variable == DERIVATIVE_OPERATOR:
            self._raise_error(
                "With an input's derivative, the equation must be linear in its output"
            )
        self._raise_error(
            f"A transfer function is a ratio of polynomials in {self.variable} times an input, or "
            "a sum of those. Write anything else as a differential or difference equation"
        )

    def _raise_error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}, in {truncate_text(self.text)!r}.")


def _factor_out_sign(node: Node) -> Node:
    """Return the product `node` with at most one minus sign, at the front."""

    def split_sign(node: Node) -> tuple[int, Node]:
        if isinstance(node, Call) and node.operation in ("-", "*", "/"):
            signs, magnitudes = zip(*map(split_sign, node.arguments), strict=True)
            sign = reduce(int.__mul__, signs)
            return (
                (-sign, magnitudes[0])
                if node.operation == "-"
                else (sign, Call(node.operation, magnitudes))
            )
        return (-1, -node) if isinstance(node, float) and node < 0 else (1, node)

    sign, magnitude = split_sign(node)
    return magnitude if sign > 0 else Call("-", (magnitude,))
