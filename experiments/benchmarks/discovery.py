"""How often `gajax.discover` finds the true terms, beside PySINDy and SysIdentPy.

    python -m experiments.benchmarks.discovery odebench sindy cold narx noise silverbox drives

`--quick` runs a small part of each. Times are CPU seconds. Its peers pin an older NumPy, so
install them by `pip install --no-deps pysindy sysidentpy`.
"""

import argparse
import itertools
import json
import os
import time
import warnings
from collections import defaultdict

import numpy as np
from scipy.integrate import solve_ivp

import gajax
from experiments.benchmarks.timing import (
    SHARED_DATA,
    create_isolated_executor,
    print_environment,
    print_table,
)
from experiments.studies import drives as drives_study
from experiments.studies import silverbox as silverbox_study
from experiments.studies.scoring import compute_rmse

POLYNOMIAL_SYSTEM_IDS = [
    1,
    2,
    3,
    5,
    6,
    8,
    9,
    11,
    12,
    17,
    24,
    25,
    26,
    27,
    29,
    30,
    31,
    32,
    37,
    38,
    39,
    40,
    41,
]
POLYNOMIAL_SYSTEM_IDS += [45, 49, 50, 52, 54, 55, 56, 57, 58, 59, 61, 63]
NOISE_LEVELS = 0.01, 0.05
TIMES = np.linspace(0, 10, 150)
THRESHOLDS = 0.003, 0.01, 0.03, 0.1, 0.3
LAGS = "y[k-1]", "y[k-2]", "u[k-1]", "u[k-2]"
NARX = f"y[k] = terms({', '.join(LAGS)}, degree=3)"


def call_timed(job, *arguments, **options):
    start_time = time.process_time()
    return job(*arguments, **options), time.process_time() - start_time


def list_monomials(variable_count, degree=3):
    combinations = itertools.combinations_with_replacement
    return [
        factors
        for power in range(degree + 1)
        for factors in combinations(range(variable_count), power)
    ]


def get_selected_terms(discovery, names):
    """Return the terms of the best equation in `discovery`, as {(output, factors)}."""
    terms = set()
    for label in discovery.candidates[0].terms:
        left_side, _, product = label.rpartition(": ")
        powers = [factor.partition("^") for factor in product.split("*") if factor != "1"]
        factors = [names.index(name) for name, _, n in powers for _ in range(int(n or 1))]
        terms.add((names.index(left_side[1:-3]) if left_side else 0, tuple(factors)))
    return terms


def generate_ode_systems(ids):
    """Yield each system's id, true terms, and float[states, times] from its two initial states."""
    import sympy

    text = (SHARED_DATA / "odebench" / "strogatz_extended.json").read_text()
    for system in (entry for entry in json.loads(text) if entry["id"] in ids):
        states = sympy.symbols(f"x_0:{system['dim']}")
        rates = [sympy.sympify(rate) for rate in system["substituted"][0]]
        true_terms = {
            (output, tuple(np.repeat(range(len(states)), powers).tolist()))
            for output, rate in enumerate(rates)
            for powers in sympy.Poly(rate, *states).monoms()
        }
        function = sympy.lambdify([sympy.Symbol("t"), states], rates)
        options = {"t_eval": TIMES, "rtol": 1e-10, "atol": 1e-12, "method": "LSODA"}
        yield (
            system["id"],
            true_terms,
            [solve_ivp(function, (0, 10), x, **options).y for x in system["init"]],
        )


def add_noise(trajectories, system_id, noise, draw):
    rng = np.random.default_rng([system_id, round(100 * noise), draw])
    return [
        trajectory * (1 + noise * rng.normal(size=trajectory.shape)) for trajectory in trajectories
    ]


def discover_with_gajax(trajectories):
    names = [f"x{i}" for i in range(len(trajectories[0]))]
    model = "; ".join(f"d{name}/dt = terms({', '.join(names)}, degree=3)" for name in names)
    datasets = [dict(zip(names, trajectory, strict=True), t=TIMES) for trajectory in trajectories]
    with warnings.catch_warnings(action="ignore"):
        return {"gajax": get_selected_terms(gajax.discover(model, datasets), names)}


def discover_with_sindy(trajectories, form):
    """Return the selected terms for each setting of `form`. The thresholds reuse one regression."""
    import pysindy as ps

    class RecordingSTLSQ(ps.STLSQ):
        def fit(self, x, y, **options):
            regressions.append((np.asarray(x), np.asarray(y)))
            return super().fit(x, y, **options)

    np.random.seed(0)  # noqa: NPY002 (PySINDy draws from it)
    cubic_library, regressions = ps.PolynomialLibrary(degree=3), []

    def create_weak_settings(width):
        library = ps.WeakPDELibrary(cubic_library, spatiotemporal_grid=TIMES, K=200, H_xt=width / 2)
        return {"feature_library": library}

    def create_derivative_settings(method):
        return {"feature_library": cubic_library, "differentiation_method": method()}

    smoothed_variants = {"smoothed": (create_derivative_settings, ps.SmoothedFiniteDifference)}
    variants = {
        "plain": {"differences": (create_derivative_settings, ps.FiniteDifference)}
        | smoothed_variants,
        "weak": {f"width {width}": (create_weak_settings, width) for width in (0.5, 1, 2)},
        "ensemble": {"weak of width 1": (create_weak_settings, 1)} | smoothed_variants,
    }[form]
    columns, terms_by_setting = list_monomials(len(trajectories[0])), {}
    for name, (create_settings, argument) in variants.items():
        model = ps.SINDy(optimizer=RecordingSTLSQ(), **create_settings(argument))
        model.fit([trajectory.T for trajectory in trajectories], t=[TIMES] * len(trajectories))
        for threshold in THRESHOLDS:
            optimizer = ps.STLSQ(threshold=threshold, alpha=1e-5)
            if form == "ensemble":
                optimizer = ps.EnsembleOptimizer(optimizer, bagging=True, n_models=20)
            nonzero_indices = np.argwhere(
                np.abs(optimizer.fit(*regressions[-1]).coef_) >= threshold
            )
            terms_by_setting[f"{name}, threshold {threshold}"] = {
                (i, columns[j]) for i, j in nonzero_indices.tolist()
            }
    return terms_by_setting


def benchmark_odebench(options, methods=None):
    """Print the number of systems whose terms are recovered exactly, as the mean over the draws."""
    methods = methods or {"gajax": discover_with_gajax}
    draw_count = options.draws or (1 if options.quick else 3)
    recovered_by_setting, seconds = defaultdict(set), defaultdict(list)
    for system_id, true_terms, trajectories in generate_ode_systems(
        options.ids or POLYNOMIAL_SYSTEM_IDS[:: 4 if options.quick else 1]
    ):
        for noise, draw, name in itertools.product(NOISE_LEVELS, range(draw_count), methods):
            terms_by_setting, elapsed_seconds = call_timed(
                methods[name], add_noise(trajectories, system_id, noise, draw)
            )
            seconds[name].append(elapsed_seconds)
            for setting, terms in terms_by_setting.items():
                recovered_by_setting[name, noise, setting] |= (
                    {(system_id, draw)} if terms == true_terms else set()
                )
            if name == "gajax" and terms_by_setting[name] != true_terms:
                changes = (
                    f"extra {terms_by_setting[name] - true_terms or ''}, lacks "
                    f"{true_terms - terms_by_setting[name] or ''}"
                )
                print(f"System {system_id}, noise {noise}, draw {draw}: {changes}", flush=True)

    def format_counts(hits):
        odd_count = sum(system_id % 2 for system_id, _ in hits)
        return (
            f"{len(hits) / draw_count:.1f} ({odd_count / draw_count:.1f} + "
            f"{(len(hits) - odd_count) / draw_count:.1f})"
        )

    rows = []
    for name, noise in itertools.product(methods, NOISE_LEVELS):
        hits_by_setting = {
            key[2]: hits for key, hits in recovered_by_setting.items() if key[:2] == (name, noise)
        }
        best_setting, all_hits = (
            max(hits_by_setting, key=lambda key: len(hits_by_setting[key])),
            set().union(*hits_by_setting.values()),
        )
        elapsed_seconds = f"{np.median(seconds[name]):.3f}"
        rows.append(
            [
                name,
                noise,
                format_counts(hits_by_setting[best_setting]),
                best_setting,
                format_counts(all_hits),
                elapsed_seconds,
            ]
        )
    header = ["method", "noise", "right (odd + even)", "best setting", "by any", "s for all"]
    print_table(header, rows)


def benchmark_sindy(options):
    """Run `odebench` with gajax and with PySINDy's plain, weak and ensemble forms."""
    forms = ["plain", "weak", "ensemble"]
    peers = {
        formulation: lambda trajectories, formulation=formulation: discover_with_sindy(
            trajectories, formulation
        )
        for formulation in forms
    }
    benchmark_odebench(options, {"gajax": discover_with_gajax} | peers)


def _time_first_call(trajectories):
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    start_time = time.perf_counter()
    return call_timed(discover_with_gajax, trajectories)[1], time.perf_counter() - start_time


def benchmark_cold(options):
    """Time each system in a new process, which includes importing JAX and all compilation."""
    rows = []
    with create_isolated_executor() as executor:
        for system_id, _, trajectories in generate_ode_systems(
            options.ids
            or (POLYNOMIAL_SYSTEM_IDS[3::14] if options.quick else POLYNOMIAL_SYSTEM_IDS)
        ):
            elapsed_seconds = executor.submit(
                _time_first_call, add_noise(trajectories, system_id, 0.05, 0)
            ).result()
            rows.append([system_id, len(trajectories[0]), *np.round(elapsed_seconds, 1)])
    rows.append(["median", "", *np.median([row[2:] for row in rows], axis=0)])
    print_table(["system", "states", "CPU s", "wall s"], rows)


def draw_arbitrary_terms(rng):
    """Draw 3 to 6 of the 35 terms. The response of such a system usually decays in a few rows."""
    library = list_monomials(len(LAGS))
    indices = rng.choice(len(library), rng.integers(3, 7), False)
    weights = rng.uniform(0.2, 0.9, len(indices)) * rng.choice([-1, 1], len(indices))
    return {library[index]: weight for index, weight in zip(indices, weights, strict=True)}


def draw_resonant_terms(rng):
    """Draw a damped linear resonance with one input term, and 1 to 3 of the 30 nonlinear terms."""
    radius, angle = rng.uniform(0.7, 0.95), rng.uniform(0.2, 1.2)
    terms = {(0,): 2 * radius * np.cos(angle), (1,): -(radius**2)}
    terms[(int(rng.integers(2, 4)),)] = rng.uniform(0.1, 0.3)
    nonlinear = list_monomials(len(LAGS))[5:]
    for index in rng.choice(len(nonlinear), rng.integers(1, 4), False):
        terms[nonlinear[index]] = rng.uniform(0.05, 0.3) * rng.choice([-1, 1])
    return terms


def draw_narx_system(rng, draw_terms, row_count=500):
    """Return a bounded system's input and feedback terms, and data with 10% output noise."""
    while True:
        terms, u, y = draw_terms(rng), rng.uniform(-1, 1, row_count), np.zeros(row_count)
        for k in range(2, row_count):
            lagged_values = np.array([y[k - 1], y[k - 2], u[k - 1], u[k - 2]])
            y[k] = np.clip(
                sum(c * lagged_values[list(term)].prod() for term, c in terms.items()), -10, 10
            )
        used_signals = {factor // 2 for term in terms for factor in term}
        if np.abs(y).max() < 10 and y[100:].std() > 0.1 and used_signals == {0, 1}:
            y += 0.1 * y.std() * rng.normal(size=row_count)
            return {(0, term) for term in terms}, {"u": u, "y": y}


def fit_frols(data, lags, degree, **settings):
    from sysidentpy.basis_function import Polynomial
    from sysidentpy.model_structure_selection import FROLS
    from sysidentpy.parameter_estimation import LeastSquares

    is_unbiased = settings.pop("unbiased", False)
    model = FROLS(
        ylag=lags,
        xlag=settings.pop("xlag", lags),
        basis_function=Polynomial(degree),
        estimator=LeastSquares(unbiased=is_unbiased),
        **settings,
    )
    return model.fit(X=data["u"][:, None], y=data["y"][:, None])


def discover_with_frols(data, **settings):
    index_by_code = {1001: 0, 1002: 1, 2001: 2, 2002: 3}
    codes = fit_frols(data, 2, 3, **settings).final_model.tolist()
    return {(0, tuple(sorted(index_by_code[code] for code in term if code))) for term in codes}


def create_narx_methods(term_count):
    return {
        "gajax": lambda data: get_selected_terms(gajax.discover(NARX, data), list(LAGS)),
        **{
            f"FROLS, by {name}": lambda data, name=name: discover_with_frols(
                data, order_selection=True, info_criteria=name, n_info_values=10
            )
            for name in ("bic", "lilc")
        },
        "FROLS, told the size": lambda data: discover_with_frols(
            data, order_selection=False, n_terms=term_count
        ),
    }


def benchmark_narx(options):
    """Print how many random NARX systems each method recovers exactly."""
    rows, system_count = [], 5 if options.quick else 50
    for draw_terms in draw_arbitrary_terms, draw_resonant_terms:
        rng, recovered_counts, seconds = (
            np.random.default_rng(2024),
            defaultdict(int),
            defaultdict(list),
        )
        for _ in range(system_count):
            true_terms, data = draw_narx_system(rng, draw_terms)
            for name, method in create_narx_methods(len(true_terms)).items():
                terms, elapsed_seconds = call_timed(method, data)
                recovered_counts[name] += terms == true_terms
                seconds[name].append(elapsed_seconds)
        rows += [
            [draw_terms.__name__, n, recovered_counts[n], f"{np.median(seconds[n]):.3f}"]
            for n in recovered_counts
        ]
    print_table(["systems", "method", f"exact, of {system_count}", "median s"], rows)


def benchmark_noise(options):
    """Print how many draws of pure noise lead to no selected term."""
    rng, rows = np.random.default_rng(2025), []
    draw_count = 5 if options.quick else 50
    for model, row_count in [
        (NARX, 500),
        ("y = terms(u, degree=5)", 30),
        ("dy/dt = terms(y, u, degree=3)", 150),
    ]:
        options = {"dt": 0.1} if model.startswith("d") else {}
        draws = (
            {"u": rng.uniform(-1, 1, row_count), "y": rng.normal(size=row_count)}
            for _ in range(draw_count)
        )
        empty_count = sum(
            not gajax.discover(model, d, **options).candidates[0].terms for d in draws
        )
        rows.append([f"`{model}`", row_count, empty_count])
    print_table(["model", "rows", f"no terms, of {draw_count}"], rows)


def format_lagged_model(lags, degree, first_input_lag=1):
    lagged_terms = [f"y[k-{i}]" for i in range(1, lags + 1)]
    lagged_terms += [f"u[k-{i}]" if i else "u[k]" for i in range(first_input_lag, lags + 1)]
    return f"y[k] = terms({', '.join(lagged_terms)}, degree={degree})"


def compute_frols_rmse(model, u, y, warmup_rows):
    predicted = model.predict(X=u[:, None], y=y[: model.max_lag, None])[:, 0]
    return compute_rmse((predicted - y)[warmup_rows:])


def benchmark_silverbox(options):
    """Compare gajax and FROLS on the Silverbox, with 4 lags, u[k] and degree 3."""
    data, rows = silverbox_study.load_data(SHARED_DATA), silverbox_study.TRAINING
    rows = slice(rows.start, rows.start + 4096) if options.quick else rows
    columns = {"u": "V1", "y": "V2"}
    discovery, elapsed_seconds = call_timed(
        gajax.discover, format_lagged_model(4, 3, 0), data, columns=columns, rows=rows
    )
    table = [
        [
            "gajax",
            len(discovery.best.params),
            silverbox_study.format_score(discovery.best, data),
            f"{elapsed_seconds:.0f}",
        ]
    ]
    u, y = np.roll(data.numbers("V1"), -1), data.numbers("V2")  # FROLS's input lags begin at 1.
    settings = {"xlag": 5, "order_selection": False, "n_terms": 15}
    model, elapsed_seconds = call_timed(fit_frols, {"u": u[rows], "y": y[rows]}, 4, 3, **settings)
    errors = (
        1e3 * compute_frols_rmse(model, u[test], y[test], 50) for test in silverbox_study.TESTS
    )
    table.append(
        ["FROLS", 15, " / ".join(f"{e:.3f}" for e in errors) + " mV", f"{elapsed_seconds:.0f}"]
    )
    print_table(["method", "terms", "multisine / arrow / no extrapolation", "s"], table)


def benchmark_drives(options):
    """Compare gajax and FROLS on the coupled drives.

    Each method uses the lags and degree that minimize its free-run BIC on the training rows.
    """
    data, columns = drives_study.load_data(SHARED_DATA), drives_study.COLUMNS
    datasets = [
        {name: data.numbers(column) for name, column in mapping.items()} for mapping in columns
    ]
    grid = [(4, 2)] if options.quick else [(4, 2), (7, 2), (10, 2), (4, 3), (7, 3)]

    def compute_errors(simulate, rows):
        """Return each data set's RMSE on `rows`. The first ten set the state and are not scored."""
        return [
            simulate(i, {name: x[rows] for name, x in dataset.items()})
            for i, dataset in enumerate(datasets)
        ]

    def fit_with_gajax(lags, degree):
        best_fit = gajax.discover(
            format_lagged_model(lags, degree), data, columns=columns, rows=slice(400)
        ).best
        return len(best_fit.params), lambda _, d: compute_rmse(
            (best_fit.simulate(d, columns=None)["y"] - d["y"])[10:]
        )

    def fit_with_frols(lags, degree, term_count):
        """Fit a separate model to each data set, as FROLS accepts only one."""
        training = ({name: x[:400] for name, x in dataset.items()} for dataset in datasets)
        models = [
            fit_frols(dataset, lags, degree, order_selection=False, n_terms=term_count)
            for dataset in training
        ]
        return 2 * term_count, lambda i, d: compute_frols_rmse(models[i], d["u"], d["y"], 10)

    def compute_bic(term_count, simulate):
        squares = np.nan_to_num(np.square(compute_errors(simulate, slice(400))), nan=np.inf)
        return 780 * np.log(squares.mean()) + term_count * np.log(780)

    frols_grid = [(*setting, term_count) for setting in grid for term_count in (5, 10, 15, 20, 30)]
    table = []
    for name, method, settings in [
        ("gajax", fit_with_gajax, grid),
        ("FROLS", fit_with_frols, frols_grid),
    ]:
        start_time, models = time.process_time(), {}
        for setting in settings:
            models[setting] = method(*setting)
        best_setting = min(models, key=lambda setting: compute_bic(*models[setting]))
        term_count, simulate = models[best_setting]
        scores = (
            " / ".join(f"{e:.3f}" for e in compute_errors(simulate, rows))
            for rows in (slice(400), slice(400, 500))
        )
        table.append(
            [
                name,
                *best_setting[:2],
                term_count,
                *scores,
                f"{time.process_time() - start_time:.0f}",
            ]
        )
    print_table(["method", "lags", "degree", "terms", "training", "test", "s"], table)


def main():
    benchmarks = {
        benchmark.__name__.removeprefix("benchmark_"): benchmark
        for benchmark in (
            benchmark_odebench,
            benchmark_sindy,
            benchmark_cold,
            benchmark_narx,
            benchmark_noise,
            benchmark_silverbox,
            benchmark_drives,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=benchmarks)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--ids", type=int, nargs="+", help="of ODEBench's systems")
    parser.add_argument("--draws", type=int, help="of their noise")
    options = parser.parse_args()
    print_environment("pysindy", "sysidentpy")
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for name in options.parts:
            benchmarks[name](options)


if __name__ == "__main__":
    main()
