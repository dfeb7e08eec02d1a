"""Reads an SBML model into initial values, rules, rates and events."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from xml.parsers import expat

from gajax.equations.algebra import (
    MAX_NODE_COUNT,
    add_nodes,
    divide_nodes,
    multiply_nodes,
    negate_node,
    validate_node_count,
)
from gajax.equations.expression import Call, Name, Node, find_names
from gajax.petab.files import import_optional_module, read_text
from gajax.petab.formulas import TIME, build_operator_call, find_dependents, substitute_names

_CONSTANTS = {
    "CONSTANT_E": math.e,
    "CONSTANT_PI": math.pi,
    "CONSTANT_TRUE": 1.0,
    "CONSTANT_FALSE": 0.0,
    "NAME_AVOGADRO": 6.02214179e23,
}
# Their elements either change no value or are rejected when encountered.
_ACCEPTED_PACKAGES = ("layout", "render", "groups", "l3v2extendedmath", "comp", "distrib")
_MAX_XML_DEPTH, _MAX_TERMS = 500, 5_000


class SbmlEvent(NamedTuple):
    """An event, which assigns `changes` to states when `trigger` becomes true."""

    trigger: Node
    changes: dict[str, Node]
    fires_at_start: bool  # Whether it fires if its trigger is true at t = 0.
    name: str
    is_persistent: bool  # If False, an earlier event that falsifies the trigger cancels it.
    uses_trigger_time_values: bool  # If False, `changes` read the results of earlier events.


@dataclass
class Kinetics:
    """An SBML model, keyed by id. A species id has the same meaning as in SBML formulas."""

    # For every id without an assignment rule.
    initial_values: dict[str, Node | None] = field(default_factory=dict)
    rules: dict[str, Node] = field(default_factory=dict)
    reactions: dict[str, Node] = field(default_factory=dict)
    rates: dict[str, Node] = field(default_factory=dict)
    events: list[SbmlEvent] = field(default_factory=list)
    # A concentration in a volume that changes is held as an amount: that state, and the volume.
    amounts: dict[str, tuple[str, Name]] = field(default_factory=dict)
    species: set[str] = field(default_factory=set)
    compartments: set[str] = field(default_factory=set)
    used_names: set[str] = field(default_factory=set)  # Every name in use.
    notes: list[str] = field(default_factory=list)

    def create_unique_name(self, base_name: str) -> str:
        """Reserve and return `base_name`, with underscores appended until it is unique."""
        while base_name in self.used_names:
            base_name += "_"
        self.used_names.add(base_name)
        return base_name

    def substitute_values(self, node: Node, values: Mapping[str, Node]) -> Node:
        """Return `node` with its rules inlined, and with `values` substituted for their names."""

        def replace_name(use: Name) -> Node:
            if use.name in values or use.name not in self.rules:
                return values.get(use.name, use)
            expanded_node = substitute_names(self.rules[use.name], replace_name)
            validate_node_count(expanded_node, use.name)
            return expanded_node

        return substitute_names(node, replace_name)


def read_sbml(path: Path, used_names: set[str]) -> Kinetics:
    """Read the SBML model at `path`. Generated names avoid `used_names`."""
    libsbml = import_optional_module("libsbml")
    text = read_text(path)
    _validate_nesting(text, path)
    document = libsbml.readSBMLFromString(text)
    errors = map(document.getError, range(document.getNumErrors()))
    fatal_errors = [error for error in errors if error.isXML() or error.isFatal()]
    if fatal_errors or document.getModel() is None:
        cause = fatal_errors[0].getShortMessage() if fatal_errors else "it contains no model"
        raise ValueError(f"Cannot read {path} as SBML: {cause}.")
    return _SbmlReader(libsbml, document, path.name, used_names).read_model()


def _validate_nesting(text: str, path: Path) -> None:
    """Reject XML on which libSBML would overflow the stack. It nests a sum's terms pairwise."""
    depths, term_counts = [0], [0]

    def enter_element(name: str, _: object) -> None:
        depths.append(depths[-1] + 1)
        term_counts.append(0)

    def leave_element(name: str) -> None:
        depth, term_count = depths.pop(), term_counts.pop()
        is_operation = name.endswith("apply")
        term_counts[-1] = max(term_counts[-1], term_count * is_operation) + 1
        if depth > _MAX_XML_DEPTH or (is_operation and term_count > _MAX_TERMS):
            raise ValueError(
                f"Line {parser.CurrentLineNumber} of {path} is nested more than {_MAX_XML_DEPTH} "
                f"elements deep, or ends a formula of more than {_MAX_TERMS:,} terms. Split the "
                "formula into several assignment rules."
            )

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = enter_element, leave_element
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise ValueError(f"Cannot read {path} as SBML: {error}.") from None


class _SbmlReader:
    def __init__(self, libsbml: Any, document: Any, file_name: str, used_names: set[str]) -> None:
        self.libsbml, self.document, self.file_name = libsbml, document, file_name
        self.model = model = document.getModel()
        self.node_types = {
            getattr(libsbml, name): name[4:] for name in dir(libsbml) if name.startswith("AST_")
        }
        self.functions = {
            element.getId(): element for element in model.getListOfFunctionDefinitions()
        }
        self.call_stack: list[str] = []
        self.node_count = 0  # Of the formula that is being read.
        self.derivatives: dict[str, str] = {}  # The name of the line that computes each rateOf(x).
        self.references = [
            (reaction, sign, element)
            for reaction in model.getListOfReactions()
            for sign, references in (
                (-1, reaction.getListOfReactants()),
                (1, reaction.getListOfProducts()),
            )
            for element in references
        ]
        element_lists = (
            *(model.getListOfCompartments(), model.getListOfSpecies()),
            *(model.getListOfParameters(), model.getListOfReactions()),
            [element for _, _, element in self.references],
        )
        self.ids = {element.getId() for elements in element_lists for element in elements} - {""}
        self.kinetics = Kinetics(used_names=used_names | self.ids)

    def read_model(self) -> Kinetics:
        kinetics = self.kinetics
        self.validate_packages()
        self.read_initial_values()
        self.read_rules()
        self.read_events()
        self.read_reactions()
        for name, line in self.derivatives.items():
            if name in kinetics.rules:
                self.raise_unsupported(
                    f"rateOf({name}), where a rule or a changing volume sets {name!r}"
                )
            kinetics.rules[line] = kinetics.rates.get(name, 0.0)
        if self.model.getNumConstraints():
            kinetics.notes.append(
                "The model's constraints, which change no value, are not checked."
            )
        return kinetics

    def raise_unsupported(self, feature: str) -> NoReturn:
        raise ValueError(f"{self.file_name} has {feature}, which gajax cannot translate.")

    def validate_packages(self) -> None:
        document = self.document
        names = [document.getPlugin(i).getPackageName() for i in range(document.getNumPlugins())]
        unknown_packages = map(
            document.getUnknownPackageURI, range(document.getNumUnknownPackages())
        )
        for name in (*names, *unknown_packages):
            if name not in _ACCEPTED_PACKAGES and document.getPackageRequired(name):
                self.raise_unsupported(f"the SBML package {name!r}")
        if (comp := self.model.getPlugin("comp")) and comp.getNumSubmodels():
            self.raise_unsupported(f"the submodel {comp.getSubmodel(0).getId()!r}")

    def read_initial_values(self) -> None:
        model, kinetics = self.model, self.kinetics
        for element in model.getListOfCompartments():
            kinetics.compartments.add(element.getId())
            kinetics.initial_values[element.getId()] = (
                element.getSize() if element.isSetSize() else 1.0
            )
        for element in model.getListOfParameters():
            kinetics.initial_values[element.getId()] = (
                element.getValue() if element.isSetValue() else None
            )
        for element in model.getListOfSpecies():
            kinetics.species.add(element.getId())
            start: Node | None = None
            if element.isSetInitialAmount():
                start = divide_nodes(element.getInitialAmount(), self.get_volume(element))
            elif element.isSetInitialConcentration():
                compartment_size = (
                    Name(element.getCompartment()) if self.get_volume(element) == 1 else 1.0
                )
                start = multiply_nodes(element.getInitialConcentration(), compartment_size)
            kinetics.initial_values[element.getId()] = start
        for _, _, element in self.references:
            if element.isSetId():
                kinetics.initial_values[element.getId()] = _get_stoichiometry(element)
        for element in model.getListOfInitialAssignments():
            if element.isSetMath():
                name = self.validate_target(element.getSymbol())
                kinetics.initial_values[name] = self.read_math(
                    element, f"the initial assignment of {name!r}"
                )

    def get_volume(self, species: Any) -> Node:
        """Return the volume by which formulas divide the amount of `species`, or 1."""
        if (compartment := self.model.getCompartment(species.getCompartment())) is None:
            raise ValueError(
                f"The species {species.getId()!r} in {self.file_name} has no compartment."
            )
        is_amount = species.getHasOnlySubstanceUnits()
        if is_amount or compartment.getSpatialDimensionsAsDouble() == 0:
            return 1.0
        return Name(compartment.getId())

    def validate_target(self, name: str) -> str:
        if name not in self.kinetics.initial_values:
            raise ValueError(
                f"{self.file_name} sets {name!r}, which is undefined or also set by a rule."
            )
        return name

    def read_rules(self) -> None:
        for rule in self.model.getListOfRules():
            if rule.isAlgebraic():
                formula = self.libsbml.formulaToL3String(rule.getMath())
                self.raise_unsupported(f"the algebraic rule 0 = {formula}")
            if rule.isSetMath():
                name = self.validate_target(rule.getVariable())
                value = self.read_math(rule, f"the rule for {name!r}")
                if rule.isRate():
                    self.kinetics.rates[name] = value
                else:
                    self.kinetics.rules[name] = value
                    del self.kinetics.initial_values[name]

    def read_events(self) -> None:
        kinetics, events = self.kinetics, self.model.getListOfEvents()
        for number, event in enumerate(events, 1):
            location, trigger = f"the event {event.getId() or number!r}", event.getTrigger()
            if trigger is None or not trigger.isSetMath():
                continue  # SBML says that it never fires.
            delay = event.getDelay()
            if delay is not None and delay.isSetMath() and self.read_math(delay, location) != 0:
                self.raise_unsupported(f"a delay in {location}")
            if event.isSetPriority() and len(events) > 1:
                self.raise_unsupported(f"a priority in {location}")
            changes = {
                self.validate_target(element.getVariable()): self.read_math(element, location)
                for element in event.getListOfEventAssignments()
                if element.isSetMath()
            }
            kinetics.rates |= dict.fromkeys((n for n in changes if n not in kinetics.rates), 0.0)
            kinetics.events.append(
                SbmlEvent(
                    self.read_math(trigger, location),
                    changes,
                    not trigger.getInitialValue(),
                    event.getId() or f"event{number}",
                    trigger.getPersistent(),
                    event.getUseValuesFromTriggerTime(),
                )
            )

    def read_reactions(self) -> None:
        model, kinetics = self.model, self.kinetics
        fluxes = {
            element.getId(): self.read_flux(element) for element in model.getListOfReactions()
        }
        terms: dict[str, list[tuple[Node, Node, Node]]] = {}
        for reaction, sign, element in self.references:
            if element.getSpecies() not in kinetics.species:
                raise ValueError(
                    f"{self.file_name} does not define the species {element.getSpecies()!r}."
                )
            stoichiometry: Node = _get_stoichiometry(element)
            if element.isSetStoichiometryMath():
                stoichiometry = self.read_math(
                    element.getStoichiometryMath(), f"reaction {reaction.getId()!r}"
                )
            elif element.isSetId() and (
                element.getId() in kinetics.rules or self.is_assigned(element.getId())
            ):
                stoichiometry = Name(element.getId())
            terms.setdefault(element.getSpecies(), []).append(
                (
                    stoichiometry if sign > 0 else negate_node(stoichiometry),
                    *fluxes[reaction.getId()],
                )
            )
        dynamic_names = (
            TIME.name,
            *kinetics.rates,
            *terms,
            *kinetics.reactions,
            *self.derivatives.values(),
        )
        varying_names = find_dependents(kinetics.rules, dynamic_names)
        event_dependents = find_dependents(
            kinetics.rules, (name for element in kinetics.events for name in element.changes)
        )
        for species in model.getListOfSpecies():
            name, volume = species.getId(), self.get_volume(species)
            if (
                model.getRateRule(name)
                and volume != 1
                and find_names(volume)[0].name in event_dependents
            ):
                self.raise_unsupported(f"a rate rule for {name!r}, whose volume an event changes")
            if name in kinetics.rules or model.getRateRule(name):
                continue
            if isinstance(volume, Name) and volume.name in varying_names:
                amount = kinetics.create_unique_name(f"{name}_amount")
                kinetics.amounts[name], kinetics.rules[name] = (
                    (amount, volume),
                    divide_nodes(Name(amount), volume),
                )
                kinetics.rates.pop(name, None)
                name, volume, kinetics.rates[amount] = amount, 1.0, 0.0
            if species.getId() in terms and not (
                species.getBoundaryCondition() or species.getConstant()
            ):
                factor = species.getConversionFactor() or model.getConversionFactor()
                rate = _compute_net_rate(terms[species.getId()], volume)
                kinetics.rates[name] = multiply_nodes(Name(factor), rate) if factor else rate

    def is_assigned(self, name: str) -> bool:
        """Return whether a rate or an initial assignment determines the value of `name`."""
        return name in self.kinetics.rates or self.model.getInitialAssignment(name) is not None

    def read_flux(self, reaction: Any) -> tuple[Node, Node]:
        """Define a line for the rate of `reaction`; return it and the volume factored out of it."""
        kinetics, name, kinetic_law = self.kinetics, reaction.getId(), reaction.getKineticLaw()
        if reaction.isSetFast() and reaction.getFast():
            self.raise_unsupported(f"the fast reaction {name!r}")
        if kinetic_law is None or not kinetic_law.isSetMath():
            raise ValueError(f"The reaction {name!r} in {self.file_name} has no kinetic law.")
        local_parameters: dict[str, Node] = {}
        for element in kinetic_law.getListOfLocalParameters() or kinetic_law.getListOfParameters():
            local_parameters[element.getId()] = Name(
                local_name := kinetics.create_unique_name(f"{name}_{element.getId()}")
            )
            kinetics.initial_values[local_name] = (
                element.getValue() if element.isSetValue() else None
            )
        rate, volume = self.factor_out_volume(
            self.read_math(kinetic_law, f"reaction {name!r}", local_parameters)
        )
        line_name = name if volume == 1 else kinetics.create_unique_name(f"{name}_rate")
        kinetics.reactions[line_name] = rate
        if line_name != name:
            kinetics.reactions[name] = multiply_nodes(volume, Name(line_name))
        return Name(line_name), volume

    def factor_out_volume(self, node: Node) -> tuple[Node, Node]:
        """Return `node` without one compartment factor, and that factor (1 if there is none)."""
        if isinstance(node, Name) and node.name in self.kinetics.compartments:
            return 1.0, node
        if isinstance(node, Call) and node.operation in ("*", "/"):
            left, right = node.arguments
            remainder, volume = self.factor_out_volume(left)
            if volume != 1:
                return (multiply_nodes if node.operation == "*" else divide_nodes)(
                    remainder, right
                ), volume
            if node.operation == "*":
                remainder, volume = self.factor_out_volume(right)
                return multiply_nodes(left, remainder), volume
        return node, 1.0

    def read_math(
        self, element: Any, location: str, local_bindings: Mapping[str, Node] = {}
    ) -> Node:
        self.node_count = 0
        try:
            return self.convert_node(element.getMath(), location, local_bindings)
        except RecursionError:
            self.raise_unsupported(f"a formula nested too deeply in {location}")

    def convert_node(self, node: Any, location: str, local_bindings: Mapping[str, Node]) -> Node:
        self.node_count += 1
        if self.node_count > MAX_NODE_COUNT:
            self.raise_unsupported(
                f"more than {MAX_NODE_COUNT:,} operations, counting called functions, in {location}"
            )
        node_type = self.node_types.get(node.getType(), "UNKNOWN")
        if node_type == "REAL_E":  # libSBML's own product of the two parts loses a digit.
            return float(f"{node.getMantissa():.17f}e{node.getExponent()}")
        if node.isNumber():
            return float(node.getValue())
        if node_type in _CONSTANTS:
            return _CONSTANTS[node_type]
        name = node.getName()
        if node_type == "NAME" and (name in local_bindings or name in self.ids):
            return local_bindings.get(name, Name(name))
        if node_type == "NAME_TIME" or (node_type == "NAME" and name in ("t", "time")):
            return TIME
        if node_type == "NAME":
            raise ValueError(
                f"In {self.file_name}, {location} uses {name!r}, which the model does not define."
            )
        arguments = [
            self.convert_node(operand, location, local_bindings)
            for operand in _flatten_operands(node)
        ]
        if node_type == "FUNCTION":
            return self.inline_function_call(name, arguments, location)
        if node_type == "FUNCTION_RATE_OF" and isinstance(rate_target := arguments[0], Name):
            if rate_target.name not in self.derivatives:
                self.derivatives[rate_target.name] = self.kinetics.create_unique_name(
                    f"rate_of_{rate_target.name}"
                )
            return Name(self.derivatives[rate_target.name])
        operator_name = node_type.rpartition("_")[2].lower()
        if operator_name == "log":  # MathML has the base first, and 10 by default.
            is_base_10 = arguments[:-1] in ([], [10.0])
            operator_name, arguments = (
                ("log10", arguments[-1:]) if is_base_10 else (operator_name, arguments[::-1])
            )
        if (result := build_operator_call(operator_name, arguments)) is None:
            self.raise_unsupported(f"{name or operator_name}() in {location}")
        return result

    def inline_function_call(self, name: str, arguments: list[Node], location: str) -> Node:
        function = self.functions.get(name)
        if function is None or not function.isSetBody() or name in self.call_stack:
            self.raise_unsupported(f"the undefined or recursive function {name}() in {location}")
        if function.getNumArguments() != len(arguments):
            self.raise_unsupported(f"{name}() with {len(arguments)} arguments in {location}")
        argument_bindings = {
            function.getArgument(i).getName(): argument for i, argument in enumerate(arguments)
        }
        self.call_stack.append(name)
        result = self.convert_node(function.getBody(), f"the function {name!r}", argument_bindings)
        self.call_stack.pop()
        validate_node_count(result, f"{name}(...)")
        return result


def _flatten_operands(node: Any) -> list[Any]:
    """Return the operands of `node`, flattening the sums that libSBML nests as (a + b) + c."""
    trailing_operands: list[Any] = []
    while True:
        children = [node.getChild(i) for i in range(node.getNumChildren())]
        if not (
            children and node.getCharacter() in "+*" and children[0].getType() == node.getType()
        ):
            return children + trailing_operands
        node, trailing_operands = children[0], children[1:] + trailing_operands


def _get_stoichiometry(reference: Any) -> float:
    value = reference.getStoichiometry()
    return 1.0 if math.isnan(value) else value / reference.getDenominator()


def _compute_net_rate(terms: list[tuple[Node, Node, Node]], volume: Node) -> Node:
    """Sum the (stoichiometry, rate, rate volume) `terms`. A species on both sides cancels."""
    stoichiometries: dict[tuple[Node, Node], list[Node]] = {}
    for stoichiometry, rate, rate_volume in terms:
        stoichiometries.setdefault((rate, rate_volume), []).append(stoichiometry)
    rate_terms = []
    for (rate, rate_volume), coefficients in stoichiometries.items():
        rate_term = multiply_nodes(add_nodes(coefficients), rate)
        rate_terms.append(
            rate_term
            if rate_volume == volume
            else divide_nodes(multiply_nodes(rate_term, rate_volume), volume)
        )
    return add_nodes(rate_terms)
