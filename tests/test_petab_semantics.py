"""SBML's event semantics, PEtab's formulas and conditions, and the limits on both."""

import shutil
from pathlib import Path

import libsbml
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gajax
from gajax import backend
from gajax.equations.expression import evaluate_expression
from gajax.petab.formulas import parse_petab_formula

EXAMPLE = Path(__file__).parent.parent / "examples" / "petab"
DAILY_TIMES = 13 + 24 * np.arange(7)


class ModelBuilder:
    """An SBML Level 3 model, from infix formulas."""

    def __init__(self, **parameters):
        self.document = libsbml.SBMLDocument(3, 2)
        self.model = self.document.createModel()
        for name, value in parameters.items():
            self.add("Parameter", Id=name, Value=value, Constant=False)

    def create(self, parent, kind, **fields):
        element = getattr(parent, f"create{kind}")()
        for name, value in fields.items():
            if name == "Math":
                value = libsbml.parseL3FormulaWithModel(value, self.model)
            assert getattr(element, f"set{name}")(value) == libsbml.LIBSBML_OPERATION_SUCCESS
        return element

    def add(self, kind, **fields):
        self.create(self.model, kind, **fields)
        return self

    def add_event(self, trigger, initial=True, persistent=True, trigger_time=True, **changes):
        event = self.create(self.model, "Event", UseValuesFromTriggerTime=trigger_time)
        self.create(event, "Trigger", Math=trigger, InitialValue=initial, Persistent=persistent)
        for name, formula in changes.items():
            self.create(event, "EventAssignment", Variable=name, Math=formula)
        return self


@pytest.fixture
def simulate(tmp_path):
    def simulate(builder, formula, samples=(("c", 2, ""),), conditions="conditionId\nc"):
        """Return `formula` at each sample: a condition, a time and a pre-equilibration."""
        rows = "".join(
            f"y\t{name}\t{time}\t1\t{preequilibration}\n"
            for name, time, preequilibration in samples
        )
        tables = {
            "conditions": conditions,
            "observables": f"observableId\tobservableFormula\tnoiseFormula\ny\t{formula}\t1",
            "parameters": "parameterId",
            "measurements": "observableId\tsimulationConditionId\ttime\tmeasurement\t"
            f"preequilibrationConditionId\n{rows}",
        }
        shutil.copy(EXAMPLE / "problem.yaml", tmp_path)
        for name, text in tables.items():
            (tmp_path / f"{name}.tsv").write_text(text)
        libsbml.writeSBMLToFile(builder.document, str(tmp_path / "model.xml"))
        problem = gajax.read_petab(tmp_path / "problem.yaml")
        fit = problem.fit()
        assert fit.warnings == []
        return fit.simulate(problem.data)["y"][problem.data["y"].notna()].to_numpy()

    return simulate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trigger", "expected"),
    [
        ("time == 0.7 || time == 1.3", 2),
        ("time >= 30 && time < 30.01", 1),
        ("rem(time, 24) < 0.1", 6),
    ],
)
def test_a_brief_trigger_fires(simulate, trigger, expected):
    builder = ModelBuilder(x=0).add_event(trigger, x="x + 1")
    assert simulate(builder, "x", [("c", time, "") for time in DAILY_TIMES])[-1] == expected


@pytest.mark.slow
def test_a_daily_infusion_is_integrated(simulate):
    rate = "piecewise(1, time - 24*floor(time/24) < 0.5, 0)"
    builder = ModelBuilder(x=0).add("RateRule", Variable="x", Math=rate)
    totals = simulate(builder, "x", [("c", time, "") for time in DAILY_TIMES])
    assert_allclose(totals, 0.5 * np.arange(1, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trigger_time", "first", "second", "expected"),
    [(False, "2*x", "3*x", 6), (True, "x + 100", "x + 100", 101)],
)
def test_simultaneous_events_respect_use_values_from_trigger_time(
    simulate, trigger_time, first, second, expected
):
    builder = ModelBuilder(x=1)
    for formula in first, second:
        builder.add_event("time >= 1", trigger_time=trigger_time, x=formula)
    assert_allclose(simulate(builder, "x", [("c", 1, ""), ("c", 2, "")]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("onset", ["time >= 1", "z > 0.3"])
@pytest.mark.parametrize(("persistent", "expected"), [(False, 1), (True, 2)])
def test_an_event_cancels_one_that_is_not_persistent(simulate, onset, persistent, expected):
    builder = ModelBuilder(a=0, b=0, done=0, z=0).add("RateRule", Variable="z", Math="1 - z")
    for name in "ab":
        builder.add_event(f"{onset} && done < 1", persistent=persistent, done="1", **{name: "1"})
    assert_allclose(simulate(builder, "a + b"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "c"])
def test_an_event_at_the_start_triggers_another(simulate, before):
    builder = ModelBuilder(x=0, z=0).add_event("x < 1", initial=False, x="5")
    builder.add_event("x > 3", z="z + 1")
    assert_allclose(simulate(builder, "z", [("c", 0, before), ("c", 2, before)]), 1)


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "expected"), [("3", 3), ("", 1)])
def test_a_concentration_holds_in_a_reinitialized_volume(simulate, cell, expected):
    builder = ModelBuilder().add("Compartment", Id="V", Size=1, Constant=False, SpatialDimensions=3)
    flags = dict.fromkeys(["HasOnlySubstanceUnits", "BoundaryCondition", "Constant"], False)
    builder.add("Species", Id="S", Compartment="V", InitialConcentration=1, **flags)
    builder.add("RateRule", Variable="V", Math="1 - V")
    conditions = f"conditionId\tS\tV\na\t\t\nb\t{cell}\t2"
    actual = simulate(builder, "S", [("b", 0, "a"), ("b", 1, "a")], conditions)
    assert_allclose(actual, [expected, 2 * expected / (1 + np.exp(-1))], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("cells", "expected"), [(("1.5", "inf"), 2), (("1.5", "end"), 1)])
def test_condition_cell_may_be_infinite_or_self_referential(simulate, cells, expected):
    builder = ModelBuilder(x=0, end=1)
    builder.add("RateRule", Variable="x", Math="piecewise(1, time < end, 0)")
    conditions = "conditionId\tend\na\t{}\nb\t{}".format(*cells)
    assert_allclose(
        simulate(builder, "x", [("a", 2, ""), ("b", 2, "")], conditions), [1.5, expected]
    )


@pytest.mark.parametrize("name", ["T", "Time", "PI"])
def test_an_undefined_id_is_an_error(simulate, name):
    with pytest.raises(ValueError, match=f"uses '{name}', which is not in the model"):
        simulate(ModelBuilder(x=1), f"x + {name}")


@pytest.mark.slow
def test_formulas_match_petab_library():
    sympify_petab = pytest.importorskip("petab.v1.math").sympify_petab
    random = np.random.default_rng(0)
    operators = ["+", "-", "*", "&&", "||", "<", ">=", "==", "!="]
    texts = ["-2^2", "2^3^2", "2^-1", "2*-3^2", "8/2/2", "log(8, 2)", "arccot(-2)", "true + 1"]
    for _ in range(150):
        operands = random.choice(["0", "1", "2", "-3", "!0", "!2", "(1 - 2)", "2^2"], 4)
        texts.append(" ".join(np.column_stack([operands, random.choice(operators, 4)]).flat[:-1]))
    for text in texts:
        with backend.pin_jax_config():
            actual = float(evaluate_expression(parse_petab_formula(text, "the test"), None))
        assert actual == pytest.approx(float(sympify_petab(f"0 + ({text})"))), text


def define_functions(count):
    """Return functions of which each calls the previous one twice."""
    bodies = ["<ci>x</ci>"]
    bodies += [f"<apply><ci>f{i}</ci>" * 2 + "<ci>x</ci></apply></apply>" for i in range(count)]
    math = '<math xmlns="http://www.w3.org/1998/Math/MathML"><lambda><bvar><ci>x</ci></bvar>'
    definitions = (
        f'<functionDefinition id="f{i}">{math}{body}</lambda></math></functionDefinition>'
        for i, body in enumerate(bodies)
    )
    return f"<listOfFunctionDefinitions>{''.join(definitions)}</listOfFunctionDefinitions>"


RATE, COMPARTMENTS = "<ci> k_off </ci>", "<listOfCompartments>"
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
EXCESSIVE_INPUTS = {
    "500 elements deep": [("model.xml", RATE, "<apply><sin/>" * 9999 + RATE + "</apply>" * 9999)],
    "5,000 terms": [("model.xml", RATE, f"<apply><plus/>{RATE * 100_000}</apply>")],
    "100,000 entries": [("problem.yaml", "format_version: 1", f"{ALIASES}format_version: *a12")],
    "not a regular file": [("problem.yaml", "measurements.tsv", ".")],
    "counting called functions": [
        ("model.xml", COMPARTMENTS, define_functions(40) + COMPARTMENTS),
        ("model.xml", RATE, f"<apply><ci>f40</ci>{RATE}</apply>"),
    ],
    "more than 20,000 operations": [
        ("observables.tsv", "scale*Sp", "rem(" * 40 + "Sp" + ",7)" * 40)
    ],
}


@pytest.mark.parametrize("limit", EXCESSIVE_INPUTS)
def test_input_exceeding_limit_raises(limit, tmp_path):
    directory = shutil.copytree(EXAMPLE, tmp_path / "problem")
    for name, old_text, new_text in EXCESSIVE_INPUTS[limit]:
        (directory / name).write_text((directory / name).read_text().replace(old_text, new_text))
    with pytest.raises(ValueError, match=limit):
        gajax.read_petab(directory / "problem.yaml")


@pytest.mark.parametrize("name", ["problem.yaml", "model.xml", "conditions.tsv", "parameters.tsv"])
@pytest.mark.parametrize(
    "content", ["secret\tsecret\nsecret", "key: [secret", "format_version: secret", "<secret"]
)
def test_an_error_never_quotes_an_unrelated_file(name, content, tmp_path):
    directory = shutil.copytree(EXAMPLE, tmp_path / "problem")
    (directory / name).write_text(content)
    with pytest.raises(ValueError, match=name) as error:
        gajax.read_petab(directory / "problem.yaml")
    assert "secret" not in str(error.value).replace(str(tmp_path), "")
