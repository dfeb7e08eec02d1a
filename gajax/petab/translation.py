"""Translates an SBML model and its PEtab tables into one equation and its data columns."""

import math
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gajax.equations.algebra import multiply_nodes, validate_node_count
from gajax.equations.expression import Call, Name, Node, find_names
from gajax.parameters import Param
from gajax.petab.events import EventTranslator
from gajax.petab.files import TsvRow, read_problem_files
from gajax.petab.formulas import (
    TIME,
    find_dependents,
    find_reachable,
    format_expression,
    parse_petab_formula,
    substitute_names,
    subtract_nodes,
)
from gajax.petab.parameters import read_parameter
from gajax.petab.rows import ColumnBuilder, create_table_rows
from gajax.petab.sbml import read_sbml

# Reserved words of the equation language.
_RESERVED = ("t", "dt", "pi", "when")
# Names that need no definition. Like all ids, they are case-sensitive.
_SYMBOLS: dict[str, Node] = {"t": TIME, "time": TIME, "pi": math.pi}
_PLACEHOLDER = re.compile(r"(observable|noise)Parameter([1-9]\d*)_(\w+)")
_UNSET_PREFIX = "`unset "  # Marks an id that has no value.
_TABLE_PREFIX = "`given "  # Marks an id's value in the parameter table.
_LINE_TEMPLATES = {"value": "{} = ", "rate": "d{}/dt = ", "start": "{}(0) = ", "noise": "{} ~ "}
_LINE_TEMPLATES |= {"jump": "{} += ", "reset": "{} = "}
Kind = Literal["value", "rate", "start", "noise", "jump", "reset"]


class TranslatedProblem(NamedTuple):
    """The arguments for `fit`, and the nominal, unused and renamed parameters."""

    equation: str
    columns: dict[str, Any]
    bounds: dict[str, Param | float]
    options: dict[str, Any]
    nominal: dict[str, float]
    unused: dict[str, Param | float]
    renamed: dict[str, str]


class _Line(NamedTuple):
    section: str
    kind: Kind
    name: str
    expression: Node
    trigger: Node | None = None

    @property
    def dependencies(self) -> list[str]:
        nodes = self.expression, self.trigger or 0.0
        return [use.name for node in nodes for use in find_names(node)]


def translate_problem(path: Path) -> TranslatedProblem:
    """Translate the PEtab problem whose YAML file is at `path`."""
    try:
        return _Translator(path).build_problem()
    except RecursionError:
        raise ValueError(
            f"The formulas of {path} have a cyclic dependency, or are nested too deeply."
        ) from None


class _Translator:
    def __init__(self, path: Path) -> None:
        self.files = files = read_problem_files(path)
        self.parameters = {n: read_parameter(n, entry) for n, entry in files.parameters.items()}
        columns = dict.fromkeys(
            name for condition in files.conditions.values() for name in condition.cells
        )
        self.condition_targets = [
            n for n in columns if n not in ("conditionId", "conditionName", "")
        ]
        used_names = {*_RESERVED, *self.parameters, *self.condition_targets, *files.observables}
        self.model = model = read_sbml(files.model, used_names)
        self.ids = {*model.initial_values, *model.rules, *model.reactions}
        self.ids |= {*self.parameters, *self.condition_targets}
        self.outputs = {
            n: model.create_unique_name(n) if n in self.ids else n for n in files.observables
        }
        self.observable_identifiers = {
            word
            for entry in files.observables.values()
            for column in ("observableFormula", "noiseFormula")
            for word in re.findall(r"\w+", entry.get_text(column))
        }
        self.rows, self.columns = create_table_rows(files), ColumnBuilder(model.create_unique_name)
        self.lines: list[_Line] = []
        self.get_initial_value, self.get_cell_value = (
            cache(self._compute_initial_value),
            cache(self._parse_cell),
        )
        self.get_default_value, self.get_placeholder_value = (
            cache(self._compute_default_value),
            cache(self._resolve_placeholder),
        )

    def build_problem(self) -> TranslatedProblem:
        self.validate_targets()
        self.split_parameters()
        self.add_model()
        outputs = [name for name in self.files.observables if self.add_observable(name)]
        required_names = self.prune_lines(self.outputs[name] for name in outputs)
        for name in (name for name in self.parameters if name in required_names):
            self.add_prior(name)

        ids = {name: name.removeprefix(_TABLE_PREFIX) for name in self.parameters}
        conflicting_names = [*_RESERVED, *(id_ for name, id_ in ids.items() if name != id_)]
        new_names = {
            name: self.model.create_unique_name(name)
            for name in conflicting_names
            if name in required_names
        }
        notes = [
            *self.model.notes,
            *(f"The model's {a} is {b} here." for a, b in new_names.items()),
        ]
        renamed_parameters = {
            old_name: new_name
            for old_name, new_name in new_names.items()
            if old_name in self.parameters
        }

        def format_name(name: str) -> str:
            return "t" if name == TIME.name else new_names.get(name) or ids.get(name, name)

        columns: dict[str, Any] = {"t": [row.time for row in self.rows]}
        options: dict[str, Any] = {}
        if len({row.experiment for row in self.rows}) > 1:
            options["by"] = self.model.create_unique_name("experiment")
            columns = {options["by"]: [row.experiment for row in self.rows], **columns}
        if any(line.kind == "rate" for line in self.lines):
            options["start_time"] = 0
        columns |= {
            format_name(n): values
            for n, values in self.columns.values.items()
            if n in required_names
        }
        used_parameters = {
            format_name(n): parameter
            for n, parameter in self.parameters.items()
            if n in required_names
        }
        if unused_parameters := {
            ids[n]: parameter.bound
            for n, parameter in self.parameters.items()
            if n not in required_names
        }:
            notes.append(f"No measurement depends on {', '.join(unused_parameters)}.")
        return TranslatedProblem(
            _format_equation(notes, self.lines, format_name),
            columns,
            {name: parameter.bound for name, parameter in used_parameters.items()},
            options,
            {
                ids[n]: parameter.nominal
                for n, parameter in self.parameters.items()
                if not math.isnan(parameter.nominal)
            },
            unused_parameters,
            renamed_parameters,
        )

    def validate_targets(self) -> None:
        model = self.model
        rule_targets = {*model.rules, *model.reactions} - model.amounts.keys()
        for name in (name for name in self.parameters if name in rule_targets):
            raise ValueError(
                f"{name!r} is a parameter in {self.files.parameters[name].location}, but a rule of "
                "the model sets it. Remove that line."
            )
        valid_targets = {*model.initial_values, *self.observable_identifiers} - rule_targets
        for name in (name for name in self.condition_targets if name not in valid_targets):
            cause = (
                "a rule of the model sets"
                if name in rule_targets
                else ("the model does not define")
            )
            raise ValueError(f"The condition table has a column {name!r}, which {cause}.")

    def split_parameters(self) -> None:
        """Treat the table parameters that vary in time or by condition as initial values only."""
        model = self.model
        varying_names = {
            *model.rates,
            *model.species,
            *self.condition_targets,
        } & self.parameters.keys()
        model.initial_values |= {name: Name(_TABLE_PREFIX + name) for name in sorted(varying_names)}
        self.parameters = {
            _TABLE_PREFIX * (n in varying_names) + n: parameter
            for n, parameter in self.parameters.items()
        }

    def add_line(
        self, section: str, kind: Kind, name: str, value: Node, trigger: Node | None = None
    ) -> None:
        self.lines.append(_Line(section, kind, name, value, trigger))

    def add_model(self) -> None:
        """Add every line of the model. Lines that no measurement needs are pruned later."""
        model = self.model
        formulas = {**model.initial_values, **model.rules, **model.reactions}
        changed_targets = [
            name
            for name in self.condition_targets
            if any(
                row.follows_preequilibration
                and row.condition.get_text(name) != row.initial_condition.get_text(name)
                for row in self.rows
            )
        ]
        # Names whose value differs during pre-equilibration.
        self.condition_dependents = find_dependents(formulas, changed_targets)
        # A non-reacting species keeps the value from its initial condition.
        constant_species = [
            name
            for name in model.species - {*model.rules, *model.rates}
            if any(
                use.name in self.condition_dependents
                for use in find_names(model.initial_values[name] or 0.0)
            )
        ]
        model.rates |= dict.fromkeys(sorted(constant_species), 0.0)
        self.dynamic_names = find_dependents(
            {**model.rules, **model.reactions}, [TIME.name, *model.rates]
        )

        for name in dict.fromkeys([*self.condition_targets, *model.initial_values]):
            if name not in self.dynamic_names and name not in self.parameters:
                self.add_constant(name)
        for section, values in (("Rules", model.rules), ("Reactions", model.reactions)):
            for name, value in values.items():
                self.add_line(section, "value", name, value)
        for name, rate in model.rates.items():
            self.add_line("Rates of change", "rate", name, rate)
        states = [name for name in (*model.rates, *model.amounts) if name in model.initial_values]
        initial_values = {
            state: multiply_nodes(self.get_initial_value(name), self.evaluate_at_start(volume))
            for name in states
            for state, volume in [model.amounts.get(name, (name, 1.0))]
        }
        has_preequilibration = any(row.follows_preequilibration for row in self.rows)
        events = EventTranslator(
            model, self.evaluate_at_start, self.is_varying, has_preequilibration
        )
        for state, start in events.apply_initial_events(initial_values).items():
            self.add_line("Starts", "start", state, start)
        self.add_condition_jumps([name for name in states if name in self.condition_targets])
        for line in events.translate_events():
            self.add_line("Events", *line)

    def add_constant(self, name: str) -> None:
        """Add the line for `name`, whose value is constant within each condition."""
        if name in self.condition_targets:
            # An empty cell keeps a species' previous value.
            is_species = name in self.model.species
            value = self.columns.create_row_expression(
                name,
                [
                    self.resolve_condition_value(
                        name, row.condition, *[row.initial_condition] * is_species
                    )
                    for row in self.rows
                ],
            )
        else:
            value = self.get_default_value(name)
        if value != Name(name):
            self.add_line("Constants and conditions", "value", name, value)

    def add_condition_jumps(self, names: list[str]) -> None:
        """Add the jumps by which a condition sets the states `names` after pre-equilibration."""
        model, assignments = self.model, {}
        for name in names:
            cells = [
                self.read_condition(name, row.condition) if row.follows_preequilibration else None
                for row in self.rows
            ]
            if any(cell is not None for cell in cells):
                assignments[name] = cells
        # A concentration is held as an amount, so it needs a jump if its volume has one.
        volumes = {
            name: model.substitute_values(volume, {}) for name, (_, volume) in model.amounts.items()
        }
        volume_dependencies = {
            name: [use.name for use in find_names(volume) if use.name in assignments]
            for name, volume in volumes.items()
        }
        for name in dict.fromkeys(
            [*assignments, *(name for name in volume_dependencies if volume_dependencies[name])]
        ):
            assigned_names = [*[name] * (name in assignments), *volume_dependencies.get(name, ())]
            is_set = [
                any(x is not None for x in row)
                for row in zip(*(assignments[x] for x in assigned_names), strict=True)
            ]
            volume: Node
            state, volume = model.amounts.get(name, (name, 1.0))
            if assigned_names == [name] and all(
                isinstance(x, float | None) for x in assignments[name]
            ):
                numbers = [x if isinstance(x, float) else math.nan for x in assignments[name]]
                value: Node = self.columns.add_column(
                    model.create_unique_name(f"{name}_new"), numbers
                )
                indicator: Node = 1.0
            else:
                new_values = {
                    assigned_name: self.choose_new_value(
                        assigned_name, assignments[assigned_name], is_set
                    )
                    for assigned_name in assigned_names
                }
                value, volume = (
                    new_values.get(name, Name(name)),
                    model.substitute_values(volume, new_values),
                )
                indicator_values = [1.0 if is_row_set else math.nan for is_row_set in is_set]
                indicator = self.columns.add_column(
                    model.create_unique_name(f"{name}_is_reset"), indicator_values
                )
            jump = subtract_nodes(multiply_nodes(value, volume), Name(state))
            self.add_line("After pre-equilibration", "jump", state, multiply_nodes(indicator, jump))

    def choose_new_value(self, name: str, cells: list[Node | None], is_set: list[bool]) -> Node:
        """Return `name`'s cell in each row where `is_set`, or its present value if it has none."""
        filled_cells = [
            Name(name) if cell is None and is_needed else cell
            for cell, is_needed in zip(cells, is_set, strict=True)
        ]
        return self.columns.create_row_expression(
            self.model.create_unique_name(f"{name}_new"), filled_cells
        )

    def is_varying(self, node: Node) -> bool:
        """Return whether `node` may change within an experiment."""
        return any(
            use.name in self.dynamic_names or use.name in self.condition_dependents
            for use in find_names(node)
        )

    def resolve_condition_value(self, name: str, *conditions: TsvRow) -> Node:
        """Return `name`'s value from the first of `conditions` that sets it, or its default."""
        cells = (self.read_condition(name, condition) for condition in conditions)
        cell = next((cell for cell in cells if cell is not None), None)
        return self.get_default_value(name) if cell is None else cell

    def read_condition(self, name: str, condition: TsvRow) -> Node | None:
        """Return the value that `condition` gives `name`. Its own id means the model's value."""
        text = condition.get_text(name)
        return (
            self.get_default_value(name)
            if text == name
            else self.get_cell_value(text, condition.location)
        )

    def _parse_cell(self, text: str, location: str) -> Node | None:
        return (
            self.evaluate_at_start(self.parse_formula(text, f"A cell in {location}"))
            if text
            else None
        )

    def _compute_default_value(self, name: str) -> Node:
        start = self.model.initial_values.get(name)
        return Name(_UNSET_PREFIX + name) if start is None else self.evaluate_at_start(start)

    def _compute_initial_value(self, name: str) -> Node:
        """Return the initial value of the time-varying quantity `name`."""
        model = self.model
        if name in model.initial_values and name in self.condition_targets:
            cells = [self.resolve_condition_value(name, row.initial_condition) for row in self.rows]
            return self.columns.create_row_expression(model.create_unique_name(f"{name}_0"), cells)
        if name in model.initial_values:
            return self.get_default_value(name)
        return self.evaluate_at_start(
            model.rules[name] if name in model.rules else model.reactions[name]
        )

    def evaluate_at_start(self, node: Node) -> Node:
        """Return the value of `node` at time 0, in terms of constants."""

        def replace_name(use: Name) -> Node:
            return (
                0.0
                if use == TIME
                else self.get_initial_value(use.name)
                if use.name in self.dynamic_names
                else use
            )

        value = substitute_names(node, replace_name)
        validate_node_count(value, "an initial value")
        return value

    def parse_formula(self, text: str, location: str, observable: str | None = None) -> Node:
        """Parse `text`. Only an `observable`'s formulas may use placeholders and observables."""

        def resolve_name(use: Name) -> Node:
            if (
                observable
                and (match := _PLACEHOLDER.fullmatch(use.name))
                and match[3] == observable
            ):
                return self.get_placeholder_value(use.name)
            if use.name in self.ids:
                return use
            if observable and use.name in self.outputs:
                return Name(self.outputs[use.name])
            if (value := _SYMBOLS.get(use.name)) is None:
                raise ValueError(
                    f"{location} uses {use.name!r}, which is not in the model or the parameter "
                    "table."
                )
            return value

        return substitute_names(parse_petab_formula(text, location), resolve_name)

    def add_observable(self, name: str) -> bool:
        """Add the lines of the observable `name`, and return whether it has measurements."""
        entry, output = self.files.observables[name], self.outputs[name]
        measurements = [row.measurements.get(name) for row in self.rows]
        is_referenced = name in self.observable_identifiers and name not in self.ids
        if not (any(measurements) or is_referenced):
            return False

        def parse_column(column: str) -> Node:
            return self.parse_formula(
                entry.get_required_text(column), f"The {column} in {entry.location}", name
            )

        self.validate_overrides(name, filter(None, measurements))
        value = parse_column("observableFormula")
        if is_referenced:
            self.add_line("Observables", "value", output, value)
            value = Name(output)
        if not any(measurements):
            return False
        noise_scale = parse_column("noiseFormula")
        distribution = entry.get_choice("noiseDistribution", ["normal", "laplace"])
        scale = entry.get_choice("observableTransformation", ["lin", "log", "log10"])
        if scale != "lin":
            distribution, value = f"log{distribution}", Call("log", (value,))
            noise_scale = multiply_nodes(
                noise_scale, Call("log", (10.0,)) if scale == "log10" else 1.0
            )
        self.add_line("Observables", "noise", output, Call(distribution, (value, noise_scale)))
        self.columns.values[output] = [
            measurement.get_number("measurement") if measurement else math.nan
            for measurement in measurements
        ]
        return True

    def validate_overrides(self, name: str, measurements: Iterable[TsvRow]) -> None:
        entry = self.files.observables[name]
        text = f"{entry.get_text('observableFormula')} {entry.get_text('noiseFormula')}"
        matches = [match for match in _PLACEHOLDER.finditer(text) if match[3] == name]
        expected_counts = {
            f"{kind}Parameters": max(
                (int(match[2]) for match in matches if match[1] == kind), default=0
            )
            for kind in ("observable", "noise")
        }
        for measurement in measurements:
            for column, expected_count in expected_counts.items():
                if (override_count := len(_parse_overrides(measurement, column))) != expected_count:
                    raise ValueError(
                        f"There are {override_count} {column} in {measurement.location}, but the "
                        f"formulas of {name!r} have placeholders for {expected_count}."
                    )

    def _resolve_placeholder(self, name: str) -> Node:
        kind, number, observable = _PLACEHOLDER.findall(name)[0]
        cells = [
            self.get_cell_value(
                _parse_overrides(entry, f"{kind}Parameters")[int(number) - 1], entry.location
            )
            if (entry := row.measurements.get(observable))
            else None
            for row in self.rows
        ]
        if all(cell is None for cell in cells):
            return Name(_UNSET_PREFIX + name)
        return self.columns.create_row_expression(self.model.create_unique_name(name), cells)

    def add_prior(self, name: str) -> None:
        _, _, prior, scale = self.parameters[name]
        if prior and scale:
            parameter, name = (
                Name(name),
                self.model.create_unique_name(f"{scale}_{name.removeprefix(_TABLE_PREFIX)}"),
            )
            self.add_line("Priors", "value", name, Call(scale, (parameter,)))
        if prior:
            self.add_line("Priors", "noise", name, prior)

    def prune_lines(self, outputs: Iterable[str]) -> set[str]:
        """Remove unit volumes and lines that `outputs` do not need. Return the names left."""
        unit_volumes = {
            line.name for line in self.lines if line.kind == "value" and line.expression == 1
        }
        unit_volumes &= self.model.compartments

        def remove_unit_volumes(node: Node) -> Node:
            return substitute_names(node, lambda use: 1.0 if use.name in unit_volumes else use)

        lines = [
            line._replace(
                expression=remove_unit_volumes(line.expression),
                trigger=line.trigger and remove_unit_volumes(line.trigger),
            )
            for line in self.lines
        ]
        dependencies: dict[str, list[str]] = {}
        for line in lines:
            dependencies.setdefault(line.name, []).extend(line.dependencies)
        required_names = find_reachable(dependencies, outputs)
        for name in sorted(name for name in required_names if name.startswith(_UNSET_PREFIX)):
            raise ValueError(
                f"{name.removeprefix(_UNSET_PREFIX)!r} has no value. Specify one in the model, in "
                "the parameter table or under every condition."
            )
        self.lines = [line for line in lines if line.name in required_names]
        return required_names


def _parse_overrides(measurement: TsvRow, column: str) -> list[str]:
    return [
        override.strip() for override in measurement.get_text(column).split(";") if override.strip()
    ]


def _format_equation(
    notes: list[str], lines: Iterable[_Line], format_name: Callable[[str], str]
) -> str:
    sections = {"": [f"# {note}" for note in notes]} if notes else {}
    for line in lines:
        text = _LINE_TEMPLATES[line.kind].format(format_name(line.name)) + format_expression(
            line.expression, format_name
        )
        trigger_text = (
            "" if line.trigger is None else f" when {format_expression(line.trigger, format_name)}"
        )
        sections.setdefault(line.section, [f"# {line.section}"]).append(text + trigger_text)
    return "\n\n".join(map("\n".join, sections.values()))
