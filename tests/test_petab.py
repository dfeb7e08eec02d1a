"""PEtab problems compared with the PEtab test suite, published likelihoods and SciPy."""

import math
import shutil
import sys
from pathlib import Path

import libsbml
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import integrate, stats

import gajax
from gajax.cli import main
from gajax.equations.expression import evaluate_expression
from gajax.equations.syntax import parse_equation
from gajax.petab.formulas import format_expression, parse_petab_formula, substitute_names

EXAMPLE = Path(__file__).parent.parent / "examples" / "petab"
# Log-likelihoods computed by AMICI at the nominal parameters.
PUBLISHED = {
    "Boehm_JProteomeRes2014": -138.222,
    "Brannmark_JBC2010": -141.889,
    "Bruno_JExpBot2016": 46.688,
    "Crauste_CellSystems2017": -190.965,
    "Elowitz_Nature2000": 63.203,
    "Fujita_SciSignal2010": 53.084,
    "Sneyd_PNAS2002": 319.792,
    "Zheng_PNAS2012": 278.334,
}


def fit_at_nominal(path):
    return gajax.fit_petab(path, bounds=gajax.read_petab(path).nominal)


@pytest.mark.slow
@pytest.mark.parametrize("case", [f"{number:04}" for number in range(1, 21)])
def test_official_test_suite_matches_solutions(case, shared_data):
    directory = shared_data / "petab" / "test_suite" / case
    solution = yaml.safe_load((directory / f"_{case}_solution.yaml").read_text())
    fit = fit_at_nominal(directory / f"_{case}.yaml")
    assert fit.log_likelihood == pytest.approx(solution["llh"], abs=solution["tol_llh"])
    assert fit.chi_squared == pytest.approx(solution["chi2"], abs=solution["tol_chi2"])


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(3))
@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_likelihoods_match_published_values(name, shared_data):
    fit = fit_at_nominal(shared_data / "petab" / name / f"{name}.yaml")
    assert fit.log_likelihood == pytest.approx(PUBLISHED[name], abs=0.01)


class SbmlBuilder:
    """A builder of SBML Level 3 models from infix formulas."""

    def __init__(self, **parameters):
        self.document = libsbml.SBMLDocument(3, 2)
        self.model = self.document.createModel()
        for name, value in parameters.items():
            self.add("Parameter", Id=name, Value=value)

    def add(self, kind, parent=None, **fields):
        item = getattr(parent or self.model, f"create{kind}")()
        for name, value in fields.items():
            if name == "Math":
                value = libsbml.parseL3FormulaWithModel(value, self.model)
            assert value is None or getattr(item, f"set{name}")(value) == 0
        return item

    def add_reaction(self, name, law, **counts):
        reaction = self.add("Reaction", Id=name)
        for species, coefficient in counts.items():
            species_role = "Product" if coefficient > 0 else "Reactant"
            self.add(species_role, reaction, Species=species, Stoichiometry=abs(coefficient))
        return self.add("KineticLaw", reaction, Math=law)

    def add_event(self, trigger, at_start=False, **changes):
        event = self.add("Event", Id=f"event{self.model.getNumEvents()}")
        self.add("Trigger", event, Math=trigger, InitialValue=not at_start, Persistent=True)
        for name, value in changes.items():
            self.add("EventAssignment", event, Variable=name, Math=value)
        return event


def create_decay_model(**parameters):
    sbml = SbmlBuilder(**{"x": 1, "r": 0.5} | parameters)
    sbml.add("RateRule", Variable="x", Math="-r*x")
    return sbml


COLUMNS = {
    "parameters": "parameterId parameterScale lowerBound upperBound nominalValue estimate "
    "objectivePriorType objectivePriorParameters",
    "observables": "observableId observableFormula noiseFormula observableTransformation "
    "noiseDistribution",
    "measurements": "observableId simulationConditionId time measurement observableParameters "
    "noiseParameters preequilibrationConditionId",
}


@pytest.fixture
def write_problem(tmp_path):
    """Return a PEtab problem writer. Rows end in a comma or newline; a dot is an empty cell."""

    def write_problem(sbml, conditions="conditionId, c", **tables):
        tables = {"parameters": "", "observables": "y x 1", "measurements": "y c 1 0.5"} | tables
        texts = {name: f"{COLUMNS[name]}\n{rows}" for name, rows in tables.items()}
        for name, text in (texts | {"conditions": conditions}).items():
            rows = (row.split() for row in text.replace(", ", "\n").splitlines())
            lines = ("\t".join(cell * (cell != ".") for cell in row) for row in rows)
            (tmp_path / f"{name}.tsv").write_text("\n".join(lines))
        libsbml.writeSBMLToFile(sbml.document, str(tmp_path / "model.xml"))
        return Path(shutil.copy(EXAMPLE / "problem.yaml", tmp_path))

    return write_problem


def simulate_nominal(path):
    petab_problem = gajax.read_petab(path)
    return petab_problem.fit(bounds=petab_problem.nominal).simulate(
        petab_problem.data, by=petab_problem.options.get("by")
    )


@pytest.mark.slow
def test_amounts_volumes_functions_and_local_parameters_match_scipy(write_problem):
    sbml = SbmlBuilder(k=9, factor=0.5, total=None, count=None)
    sbml.add("FunctionDefinition", Id="hill", Math="lambda(x, k, x^2/(k^2 + x^2))")
    sbml.add("Compartment", Id="cell", Size=2)
    sbml.add("Compartment", Id="nucleus", Size=0.25)
    sbml.add("RateRule", Variable="cell", Math="0.1*cell")
    sbml.add("Species", Id="A", Compartment="cell", InitialAmount=6)
    sbml.add("Species", Id="E", Compartment="cell", InitialConcentration=1, BoundaryCondition=True)
    sbml.add("Species", Id="B", Compartment="nucleus", ConversionFactor="factor")
    sbml.add(
        "Species", Id="C", Compartment="nucleus", InitialConcentration=4, HasOnlySubstanceUnits=True
    )
    sbml.add("InitialAssignment", Symbol="B", Math="A/k + time")
    sbml.add("InitialAssignment", Symbol="total", Math="A + B")
    sbml.add("AssignmentRule", Variable="count", Math="B*nucleus + enter")
    law = sbml.add_reaction("enter", "cell*E*hill(A, k)", A=-2, E=-1, B=1)
    sbml.add("LocalParameter", law, Id="k", Value=1.5)
    sbml.add_reaction("bind", "piecewise(0, time - 1 < 0 || time >= 3, B/total)", B=-1, C=3)
    names = ["A", "B", "C", "E", "count"]
    path = write_problem(
        sbml,
        observables="\n".join(f"y{name} {name} 1" for name in names),
        measurements="\n".join(f"y{name} c {t} 1" for name in names for t in (0, 2, 5)),
    )

    def compute_fluxes(t, a, b):
        volume = 2 * np.exp(0.1 * t)
        return 2 / (1 + (1.5 * volume / a) ** 2), (t >= 1) * (t < 3) * 4 * b / (3 + 1 / 3), volume

    def compute_rates(t, y):
        enter, bind, _ = compute_fluxes(t, *y[:2])
        return -2 * enter, 0.5 * (enter - bind), 3 * bind

    run = integrate.solve_ivp(
        compute_rates, (0, 5), [6, 1 / 12, 1], t_eval=[0, 2, 5], rtol=1e-10, atol=0
    )
    (a, b, c), (enter, _, volume) = run.y, compute_fluxes(run.t, *run.y[:2])
    expected = np.column_stack([a / volume, 4 * b, c, 2 / volume, b + enter])
    np.testing.assert_allclose(simulate_nominal(path), expected, rtol=1e-3)


@pytest.mark.slow
def test_events_match_closed_form(write_problem):
    sbml = create_decay_model(dose=2, given=None, z=7)
    sbml.add_event("time >= given", x="x + dose", z="x")
    sbml.add_event("x < 0.2", r="0")
    sbml.add_event("time >= 0", z="100")  # It holds at the start, so it never turns true.
    sbml.add_event("x > 0 && given > 1", at_start=True, x="2")
    sbml.add_event("time < 3", x="100")
    path = write_problem(
        sbml,
        conditions="conditionId given, early 1, late 1.5",
        parameters="r lin 0 1 0.5 1",
        observables="y x 1, w z 1",
        measurements="y early 1 0, w early 0 0, y late 1 0, w late 2 0, y late 9 0",
    )
    assert gajax.read_petab(path).bounds.keys() == {"r"}
    early_value, late_value = math.exp(-0.5), 2 * math.exp(-0.75)
    expected = [
        (1, 7),
        (early_value + 2, early_value),
        (2 * early_value, 7),
        ((late_value + 2) / math.e**0.25, late_value),
    ]
    np.testing.assert_allclose(simulate_nominal(path), [*expected, (0.2, late_value)], rtol=1e-4)


@pytest.mark.slow
def test_conditions_apply_before_and_after_preequilibration(write_problem):
    sbml = SbmlBuilder(x=0, supply=1, r=0.5, onset=0)
    sbml.add("Compartment", Id="cell", Size=1)
    sbml.add("Species", Id="held", Compartment="cell")
    sbml.add("InitialAssignment", Symbol="held", Math="supply")
    sbml.add("RateRule", Variable="x", Math="piecewise(supply, time >= onset, 0) - r*x")
    path = write_problem(
        sbml,
        conditions="conditionId supply x onset, rest 2 . ., a NaN x0 ., b high NaN lag",
        parameters="x0 log 1 9 3 1, high lin . . 4 0, lag lin 0 2 0.3 1",
        observables="y x+held 1",
        measurements="y a 1 0 . . rest, y b 1 0 . . rest, y b inf 0 . . rest, y b 1 0, y a inf 0",
    )
    compute_relaxation = lambda end, start, t: end + (start - end) * math.exp(-t / 2)
    expected = [
        compute_relaxation(2, 3, 1) + 2,
        compute_relaxation(8, compute_relaxation(0, 4, 0.3), 0.7) + 2,
        10,
    ]
    expected += [compute_relaxation(8, 0, 0.7) + 4, 3]
    is_measured = gajax.read_petab(path).data["y"].notna().to_numpy()
    np.testing.assert_allclose(
        simulate_nominal(path)["y"].to_numpy()[is_measured], expected, rtol=1e-4
    )


@pytest.mark.slow
def test_noise_and_prior_densities_include_normalization(write_problem):
    path = write_problem(
        create_decay_model(),
        parameters="""r log10 0.01 9 0.4 1 parameterScaleNormal -0.3;0.2
            s log 0.01 9 0.2 1 logLaplace -1;0.5
            gain lin 0 9 2 1 laplace 1;2
            pi log10 0.01 100 0.1 1 parameterScaleUniform -1.5;1
            idle lin 0 1 0.5 1""",
        observables="""a observableParameter1_a*x noiseParameter1_a+noiseParameter2_a*a
            b x-exp(-time)+1 s log10 normal
            c gain*x pi lin laplace
            d 1-x 0.3 log laplace""",
        measurements="""a c 0 2.2 gain s;0.1, a c 1 1.5 3 0.5;s, a c 1 1.2 gain pi;s
            b c 1 1.1, c c 2 0.7, d c 2 0.6""",
    )
    petab_problem = gajax.read_petab(path)
    assert len(petab_problem.data) == 4
    assert petab_problem.bounds["pi_"] == gajax.Param(10**-1.5, 10, scale="log")
    with pytest.warns(UserWarning, match="No measurement depends on 'idle'"):
        petab_problem.arguments()
    fit = gajax.fit_petab(path, bounds={"r": 0.4, "s": 0.2, "gain": 2, "pi": 0.1, "idle": 0.5})
    x = np.exp(-0.4 * np.arange(3))
    means = np.array([2, 3 * x[1], 2 * x[1]])
    densities = [
        *stats.norm.logpdf([2.2, 1.5, 1.2], means, [0.2, 0.5, 0.1] + means * [0.1, 0.2, 0.2]),
        stats.lognorm.logpdf(1.1, 0.2 * math.log(10), scale=x[1] - 1 / math.e + 1),
        stats.laplace.logpdf(0.7, 2 * x[2], 0.1),
        stats.loglaplace.logpdf(0.6, 1 / 0.3, scale=1 - x[2]),
    ]
    priors = [
        stats.norm.logpdf(math.log10(0.4), -0.3, 0.2),
        stats.loglaplace.logpdf(0.2, 1 / 0.5, scale=1 / math.e),
        stats.laplace.logpdf(2, 1, 2),
    ]
    assert fit.log_likelihood == pytest.approx(sum(densities), abs=1e-3)
    assert -6 * fit.loss - fit.log_likelihood == pytest.approx(sum(priors), abs=1e-6)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-a^2 + (-a)**2*3 - 2^-a^2", 8 - 1 / 16),
        ("a/(lambda*a)/-lambda - (a - (lambda - 1.5e1))", -1 / 9 - 14),
        ("log(8, a) + ln(1) + log10(1000) + Abs(-a) + Max(a, lambda) + arccot(1)*4", 11 + math.pi),
        ("piecewise(1, a > 2 || !(lambda == 3), 5, a <= 2 && lambda, 9)", 5),
        ("(a < lambda) + (1 > 2) + rem(-7, a) + quotient(-7, a)", -3),
    ],
)
def test_translated_formula_preserves_value(text, value):
    translated_formula = format_expression(
        substitute_names(parse_petab_formula(text, ""), lambda use: use), str
    )
    ((line,), _), values = parse_equation(f"y = {translated_formula}"), {"a": 2.0, "lambda": 3.0}
    assert float(
        evaluate_expression(line.expression, lambda use: values[use.name])
    ) == pytest.approx(value)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"observables": "y __import__('os').mkdir('ran') 1"}, "line 2 of obs.* not a formula"),
        ({"observables": "y x.real 1"}, "not a formula"),
        ({"observables": "y besselj(0,x) 1"}, r"besselj\(\) with 2"),
        ({"observables": "y typo*x 1"}, "'typo', which is not in the model"),
        ({"observables": "y x 1 lin cauchy"}, "noiseDistribution .* 'cauchy'"),
        ({"observables": "y x 1, y x 2"}, "'y' is in both line 2"),
        ({"observables": "y x*unset 1"}, "'unset' has no value"),
        ({"measurements": "y c 1 0.5 . 0.1"}, "1 noiseParameters in line 2"),
        ({"measurements": "y other 1 0.5"}, "does not define 'other'"),
        ({"measurements": "y c -1 0.5"}, "start at 0"),
        ({"measurements": "y c 1 high"}, "measurement in line 2 .* 'high'"),
        ({"conditions": "conditionId rate, c 1"}, "'rate', which the model does not define"),
        ({"parameters": "r lin 0 1 0.5 1 gamma 1;2"}, "objectivePriorType .* 'gamma'"),
        ({"parameters": "r log10 -1 1 0.5 1"}, "negative lower bound"),
    ],
)
def test_invalid_table_raises_with_location(write_problem, tables, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        gajax.read_petab(write_problem(create_decay_model(unset=None), **tables))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.add("AlgebraicRule", Math="r - x"), "algebraic rule 0 = r - x"),
        (lambda m: m.add("AssignmentRule", Variable="r", Math="delay(x, 1)"), r"delay\(\) in"),
        (lambda m: m.add("Delay", m.add_event("x < 0.5", x="1"), Math="2"), "delay in .* 'event0'"),
        (lambda m: m.add("AssignmentRule", Variable="r", Math="f(x)"), r"function f\(\)"),
        (lambda m: m.add("InitialAssignment", Symbol="x", Math="2*x"), "cyclic dependency"),
        (lambda m: m.add("Reaction", Id="bare"), "'bare' .* no kinetic law"),
    ],
)
def test_unsupported_sbml_feature_raises(write_problem, change, message):
    change(sbml := create_decay_model())
    with pytest.raises(ValueError, match=message):
        gajax.read_petab(write_problem(sbml))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_split_tables_and_in_memory_problem_match_single_files(tmp_path):
    import petab.v1

    expected, directory = gajax.read_petab(EXAMPLE / "problem.yaml"), tmp_path / "split"
    yaml_path = shutil.copytree(EXAMPLE, directory) / "problem.yaml"
    for name in ("conditions.tsv", "measurements.tsv"):
        table = pd.read_csv(directory / name, sep="\t")
        table[:2].to_csv(directory / name, sep="\t", index=False)
        table.iloc[2:, ::-1].to_csv(directory / f"more_{name}", sep="\t", index=False)
        yaml_path.write_text(yaml_path.read_text().replace(name, f"{name}, more_{name}"))
    for petab_problem in map(gajax.read_petab, (yaml_path, petab.v1.Problem.from_yaml(yaml_path))):
        assert (petab_problem.equation, petab_problem.bounds) == (
            expected.equation,
            expected.bounds,
        )
        assert petab_problem.data.equals(expected.data)
    yaml_path.write_text(yaml_path.read_text().replace("version: 1", "version: 2.0.0"))
    with pytest.raises(ValueError, match="reads PEtab version 1"):
        gajax.read_petab(yaml_path)


@pytest.mark.slow
def test_cli_fits_translates_and_loads_without_petab_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    yaml_path, flags = str(EXAMPLE / "problem.yaml"), ["--bound=k_off=0.3", "--seeds=2", "--stiff"]
    assert main(["fit", yaml_path, *flags, "--out=direct.gajax"]) == 0
    assert main(["translate", yaml_path, "--out=run"]) == 0
    assert main(["translate", yaml_path, "--out=run"]) == 2

    for module in ("petab", "libsbml", "yaml"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["fit", "run/run.toml", *flags, "--out=written.gajax"]) == 0
    fit = gajax.load("direct.gajax")
    assert fit.params == pytest.approx(gajax.load("written.gajax").params, rel=1e-4)
    truth = {"k_on": 0.2, "k_off": 0.3, "scale": 5}
    assert {name: fit.params[name] for name in truth} == pytest.approx(truth, rel=0.1)
    assert gajax.replay("direct.gajax")
    capsys.readouterr()
    assert main(["fit", yaml_path]) == 2
    assert 'pip install ".[petab]"' in capsys.readouterr().err
