"""Every feature at its typical size and at ten times that: python -m experiments.benchmarks.sweep

The baseline is SciPy's `least_squares`, started at the true values and given a NumPy model. It does
no global search, so its time is a lower bound, and its loss is the target. Cold is the first call
in this process, or a command's run with an empty cache. Arguments select features by name.
"""

import shutil
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import integrate, io, optimize, signal, special

import gajax
from experiments.benchmarks.process import create_process_job
from experiments.benchmarks.timing import measure_seconds, print_environment, print_table

ARX = "y[k] = a*y[k-1] + b*u[k-1]"


def draw_noise(size, std=0.05, seed=0):
    return np.random.default_rng(seed).normal(0, std, size)


def create_baseline(model, truth, y):
    return lambda: optimize.least_squares(lambda p: model(p) - y, truth, method="lm")


def create_curve_case(samples=1000, peaks=1):
    x = np.linspace(0, 10 * peaks, samples)
    truth = np.ravel([(1 + i % 3, 10 * i + 4.3, 1.1) for i in range(peaks)])
    model = lambda p: sum(a * np.exp(-(((x - m) / s) ** 2)) for a, m, s in p.reshape(-1, 3))
    equation = "y = " + " + ".join(f"a{i}*exp(-((x - m{i})/s{i})^2)" for i in range(peaks))
    y = model(truth) + draw_noise(samples)
    return partial(gajax.fit, equation, {"x": x, "y": y}), create_baseline(model, truth, y)


def simulate_arx_data(samples, seed=0):
    u = draw_noise(samples, 1, seed + 1000)
    return {"u": u, "y": signal.lfilter([0, 1.5], [1, -0.5], u) + draw_noise(samples, seed=seed)}


def create_difference_case(samples=1000, experiments=1, seeds=8, **options):
    data = [simulate_arx_data(samples, seed) for seed in range(experiments)]
    u, y = (np.array([dataset[name] for dataset in data]) for name in "uy")
    model = lambda p: signal.lfilter([0, p[1]], [1, -p[0]], u).ravel()
    return partial(gajax.fit, ARX, data, seeds=seeds, **options), create_baseline(
        model, [0.5, 1.5], y.ravel()
    )


def create_taps_case(count):
    u, truth = draw_noise(2000, 1, 1), np.append(0.5, draw_noise(count, 1, 2))
    model = lambda p: signal.lfilter(p[1:], [1, -p[0]], u)
    equation = "y[k] = a*y[k-1] + " + " + ".join(f"b{i}*u[k-{i}]" for i in range(count))
    y = model(truth) + draw_noise(2000)
    return partial(gajax.fit, equation, {"u": u, "y": y}, initial="rest"), create_baseline(
        model, truth, y
    )


def create_echo_case(lag):
    u = draw_noise(5000, 1, 1)
    model = lambda p: signal.lfilter([p[1]], [1, *[0] * (lag - 1), -p[0]], u)
    y = model([0.6, 1.5]) + draw_noise(5000)
    fit = partial(gajax.fit, f"y[k] = a*y[k-{lag}] + b*u[k]", {"u": u, "y": y}, initial="rest")
    return fit, create_baseline(model, [0.6, 1.5], y)


def create_subjects_case(count):
    x, rates = np.linspace(0, 3, 12), np.exp(draw_noise(count, 0.3, 1))
    model = lambda p: (p[0] * np.exp(-p[1:, None] * x)).ravel()
    truth = np.append(5, rates)
    data = {
        "x": np.tile(x, count),
        "who": np.repeat(range(count), 12),
        "y": model(truth) + draw_noise(12 * count),
    }
    bounds = {"r": gajax.Param(per_experiment=True)}
    return partial(gajax.fit, "y = A*exp(-r*x)", data, by="who", bounds=bounds), create_baseline(
        model, truth, data["y"]
    )


def create_ode_chain_case(samples=100, states=2):
    t = np.linspace(0, 5 * states, samples)
    compute_rates = lambda x, _, p: p[0] * (np.append(p[1], np.tanh(x[:-1])) - x)
    model = lambda p: integrate.odeint(compute_rates, np.zeros(states), t, (p,))[:, -1]
    lines = [
        f"x{i}' = r*({f'tanh(x{i - 1})' if i else 'g'} - x{i}); x{i}(0) = 0" for i in range(states)
    ]
    y = model([0.7, 1.2]) + draw_noise(samples, 0.01)
    equation = "\n".join([*lines, f"y = x{states - 1}"])
    return partial(gajax.fit, equation, {"t": t, "y": y}), create_baseline(model, [0.7, 1.2], y)


def create_stiff_chain_case(states):
    """Return a chain ODE with one rate per state. Adjacent rates differ about a hundredfold."""
    t, truth = np.linspace(0, 3 * states, 50), np.resize([0.7, 90.0], states)
    compute_rates = lambda x, _, p: p * (np.append(1, x[:-1]) - x)
    model = lambda p: integrate.odeint(
        compute_rates, np.zeros(states), t, (p,), mxstep=10**5
    ).ravel()
    lines = [f"x{i}' = r{i}*({f'x{i - 1}' if i else 1} - x{i}); x{i}(0) = 0" for i in range(states)]
    y = model(truth) + draw_noise(50 * states, 0.01)
    data = {"t": t} | {f"x{i}": column for i, column in enumerate(y.reshape(50, -1).T)}
    bounds = gajax.Param(1e-4, 1e4, scale="log")
    return partial(gajax.fit, "\n".join(lines), data, bounds=bounds), create_baseline(
        model, truth, y
    )


def create_doses_case(count):
    t = np.arange(12.0 * count)

    def compute_concentration(p):
        elapsed_time = np.maximum(t[:, None] - t[::12] - p[3], 0)
        return (
            p[2]
            * p[0]
            / (p[0] - p[1])
            * (np.exp(-p[1] * elapsed_time) - np.exp(-p[0] * elapsed_time)).sum(1)
        )

    truth = [1.2, 0.15, 2, 0.4]
    data = {
        "t": t,
        "dose": 1.0 * (t % 12 == 0),
        "C": compute_concentration(truth) + draw_noise(t.size),
    }
    equation = "A' = -ka*A; C' = ka*A - ke*C; A += F*dose(t - lag); A(0) = 0; C(0) = 0"
    return partial(gajax.fit, equation, data), create_baseline(
        compute_concentration, truth, data["C"]
    )


def create_steady_state_case(count):
    u = np.geomspace(0.01, 100, count)
    model = lambda p: p[0] * u / (u + p[1])
    data = {"t": np.full(count, np.inf), "u": u, "y": model([3, 0.5]) + draw_noise(count)}
    equation = "x' = u*(1 - x) - K*x; x(0) = 0; y = a*x"
    return partial(gajax.fit, equation, data), create_baseline(model, [3, 0.5], data["y"])


def create_diode_case(samples):
    v = np.linspace(0.1, 3, samples)
    model = lambda p: special.wrightomega(np.log(p[0] * p[1] / p[2]) + v / p[2]) * p[2] / p[1]
    truth = [1e-3, 1.5, 0.1]
    data = {"V": v, "I": model(truth) + draw_noise(samples, 0.005)}
    equation = "I = Is*exp((V - I*Rs)/a)"
    return partial(gajax.fit, equation, data), create_baseline(model, truth, data["I"])


def create_transfer_function_case(samples):
    t, u = np.linspace(0, 50, samples), np.repeat(draw_noise(10, 1, 1), samples // 10)
    model = lambda p: signal.lsim(([p[0]], [p[1], p[2], 1]), u, t, interp=False)[1]
    data = {"t": t, "u": u, "y": model([2, 1.5, 0.8]) + draw_noise(samples)}
    fit = partial(gajax.fit, "y(s) = K/(a*s^2 + b*s + 1)*u(s)", data, initial="rest")
    return fit, create_baseline(model, [2, 1.5, 0.8], data["y"])


def create_impedance_case(samples):
    f = np.geomspace(0.1, 1e5, samples)
    model = lambda p: (p[0] + 1 / (1 / p[1] + p[2] * 2j * np.pi * f)).view(float)
    y = model([10, 200, 1e-5]) + draw_noise(2 * samples, 1)
    fit = partial(gajax.fit, "Z = R0 + 1/(1/R1 + C*2j*pi*f)", {"f": f, "Z": y.view(complex)})
    return fit, create_baseline(model, [10, 200, 1e-5], y)


def create_poisson_case(samples):
    t = np.linspace(0, 5, samples)
    data = {"t": t, "n": np.random.default_rng(0).poisson(20 * np.exp(-t / 1.2) + 1)}
    return partial(gajax.fit, "n ~ poisson(a*exp(-t/tau) + b)", data), None


def create_armax_case(samples):
    u, e = draw_noise(samples, 1, 1), draw_noise(samples, 0.3)
    y = signal.lfilter([0, 1.5], [1, -0.8], u) + signal.lfilter([1, 0.5], [1, -0.8], e)
    return partial(gajax.fit, ARX + " + e[k] + c*e[k-1]", {"u": u, "y": y}), None


def create_fit_each_case(dataset_count):
    x = np.linspace(0, 3, 24)
    y = 5 * np.exp(-np.exp(draw_noise((dataset_count, 1), 0.3, 1)) * x) + draw_noise(
        (dataset_count, 24)
    )
    return partial(gajax.fit_each, "y = A*exp(-r*x) + c", {"x": x, "y": y}), None


def create_discovery_case(samples):
    equation = "y[k] = terms(y[k-1], y[k-2], u[k], u[k-1], degree=2)"
    return partial(gajax.discover, equation, simulate_arx_data(samples)), None


def create_network_case(hidden, method):
    x = np.linspace(-2, 2, 200)
    data = {"x": x, "y": np.sin(2 * x) + draw_noise(200)}
    return partial(
        gajax.fit, gajax.Network(["x"], ["y"], hidden=[hidden]), data, method=method
    ), None


def create_rosenbrock_case(dimension):
    def compute_rosenbrock(p):
        x = jnp.stack(list(p.values()))
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    baseline = partial(
        optimize.minimize, optimize.rosen, np.zeros(dimension), jac=optimize.rosen_der
    )
    return partial(
        gajax.minimize, compute_rosenbrock, {f"x{i}": (-5, 5) for i in range(dimension)}
    ), baseline


def create_comparison_case(seeds):
    methods = {"GA": gajax.GA(), "Adam": gajax.Gradient(optax.adam)}
    options = {"bounds": (-2, 2), "evaluations": 20_000, "seeds": seeds}
    return partial(gajax.compare, ARX, simulate_arx_data(200), methods=methods, **options), None


def create_postprocessing_case(action, samples):
    """Return a job that applies `action` to a fit. Each call uses a new fit, to avoid caching."""
    fits = [gajax.fit(ARX, simulate_arx_data(samples)) for _ in range(3)]
    return lambda: action(fits.pop()), None


def save_and_load(directory, fit):
    fit.save(directory / "run.gajax")
    return gajax.load(directory / "run.gajax")


def create_read_case(directory, extension, row_count):
    frame, path = (
        pd.DataFrame(simulate_arx_data(row_count)).round(6),
        directory / f"data.{extension}",
    )
    if extension == "npz":
        np.savez(path, **frame)
        baseline = lambda: dict(np.load(path))
    elif extension == "mat":
        io.savemat(path, {name: frame[name].to_numpy() for name in frame})
        baseline = partial(io.loadmat, path)
    elif extension == "wav":
        io.wavfile.write(path, 44_100, (3000 * frame.to_numpy()).astype(np.int16))
        baseline = lambda: io.wavfile.read(path)[1] / 32768
    else:
        (frame.to_csv if extension == "csv" else frame.to_excel)(path, index=False)
        baseline = partial(pd.read_csv if extension == "csv" else pd.read_excel, path)
    return lambda: gajax.read(path).to_frame(), baseline


def create_command_case(directory, argument_templates, row_count):
    """Return a job that runs a command in a new process, on a CSV file or a saved fit of it."""
    path, create_job = directory / "rows.csv", partial(create_process_job, directory, "-m", "gajax")
    frame = pd.DataFrame(simulate_arx_data(row_count)).assign(
        t=np.arange(row_count), record=np.arange(row_count) // 50
    )
    frame.round(6).to_csv(path, index=False)
    create_job(
        "fit", ARX, path, "--out", directory / "run.gajax"
    )()  # This also caches the byte code.
    shutil.rmtree(directory / "cache")
    arguments = [template.format(data=path, folder=directory) for template in argument_templates]
    return create_job(*arguments), None


COMMANDS = {
    "fit, curve": ["fit", "y = a*tanh(b*u) + c", "{data}"],
    "fit, difference equation": ["fit", ARX, "{data}"],
    "fit, ODE": ["fit", "y' = b*u - a*y", "{data}"],
    "fit, doses": ["fit", "y' = -a*y; y += b*u", "{data}"],
    "fit, likelihood": ["fit", "y ~ normal(a*tanh(b*u) + c, s)", "{data}"],
    "each": ["each", ARX, "{data}", "--by", "record"],
    "discover": ["discover", "y[k] = terms(y[k-1], u[k], u[k-1], degree=2)", "{data}"],
    "simulate": ["simulate", "{folder}/run.gajax", "{data}", "--out", "{folder}/y.csv"],
    "report": ["report", "{folder}/run.gajax", "--out", "{folder}/run.html"],
    "columns": ["columns", "{data}"],
}


def generate_features(directory):
    """Yield each feature's name, a function from a size to (job, baseline), and the sizes."""
    yield "curve, samples", create_curve_case, (1000, 10_000, 1_000_000)
    yield "curve, peaks", partial(create_curve_case, 1000), (10,)
    yield "difference equation, samples", create_difference_case, (1000, 10_000, 100_000, 1_000_000)
    yield "difference equation, experiments", partial(create_difference_case, 200), (10, 100)
    yield "difference equation, seeds", partial(create_difference_case, 1000, 1), (80,)
    yield (
        "GA, seeds",
        partial(create_difference_case, 200, 1, method=gajax.GA(), bounds=(-2, 2)),
        (64, 4096),
    )
    yield "filter, taps", create_taps_case, (5, 50)
    yield "echo, lag", create_echo_case, (10, 1000)
    yield "per-experiment rate, experiments", create_subjects_case, (10, 100)
    yield "ODE, samples", create_ode_chain_case, (100, 1000, 100_000)
    yield "ODE, states", partial(create_ode_chain_case, 100), (20,)
    yield "stiff ODE, states and rates", create_stiff_chain_case, (2, 20)
    yield "doses, their number", create_doses_case, (5, 50)
    yield "steady states, their number", create_steady_state_case, (12, 120)
    yield "implicit equation, samples", create_diode_case, (100, 1000)
    yield "transfer function, samples", create_transfer_function_case, (500, 5000)
    yield "complex equation, samples", create_impedance_case, (100, 1000)
    yield "Poisson counts, samples", create_poisson_case, (1000, 10_000)
    yield "ARMAX, samples", create_armax_case, (1000, 10_000)
    yield "fit_each, records", create_fit_each_case, (10_000, 100_000)
    yield "discover, samples", create_discovery_case, (1000, 10_000)
    yield "network by Hybrid, hidden units", partial(create_network_case, method=None), (3, 30)
    yield (
        "network by Adam, hidden units",
        partial(create_network_case, method=gajax.Gradient(optax.adam)),
        (3, 30),
    )
    yield "minimize, parameters", create_rosenbrock_case, (4, 40)
    yield "compare, seeds", create_comparison_case, (8, 80)
    actions = {
        "summary": str,
        "bootstrap": lambda fit: fit.bootstrap(200),
        "profile": lambda fit: fit.profile("a"),
        "derive": lambda fit: fit.derive("b/(1 - a)"),
        "band": lambda fit: fit.simulate(fit.problem.dataset.tables[0], interval="prediction"),
        "plot": lambda fit: fit.plot().savefig(directory / "fit.png"),
        "report": lambda fit: fit.report(),
    }
    for name, action in (actions | {"save and load": partial(save_and_load, directory)}).items():
        yield f"{name}, samples", partial(create_postprocessing_case, action), (1000, 100_000)
    yield "read CSV, rows", partial(create_read_case, directory, "csv"), (1000, 1_000_000)
    yield "read xlsx, rows", partial(create_read_case, directory, "xlsx"), (1000, 10_000)
    for extension in ("npz", "mat", "wav"):
        yield (
            f"read {extension}, rows",
            partial(create_read_case, directory, extension),
            (1_000_000,),
        )
    for name, arguments in COMMANDS.items():
        yield (
            f"gajax {name}, rows",
            partial(create_command_case, directory, arguments),
            (1000, 100_000),
        )


def measure_rows(directory, name_filters):
    for name, create_case, problem_sizes in generate_features(directory):
        for problem_size in (
            problem_sizes
            if any(name_filter in name for name_filter in name_filters) or not name_filters
            else ()
        ):
            job, baseline = create_case(problem_size)
            start_time = time.perf_counter()
            result = job()
            cold_seconds = time.perf_counter() - start_time
            warm_seconds = min(measure_seconds(job) for _ in range(1 + (cold_seconds < 3)))
            baseline_seconds = (
                f"{min(measure_seconds(baseline) for _ in range(2)):.2g}" if baseline else ""
            )
            yield (
                name,
                f"{problem_size:,}",
                f"{cold_seconds:.2g}",
                f"{warm_seconds:.2g}",
                baseline_seconds,
                format_loss_ratio(result, baseline),
            )


def format_loss_ratio(fit, baseline):
    """Format the fit's loss divided by that of the baseline, which starts at the true values."""
    residuals = getattr(baseline(), "fun", None) if baseline else None
    return f"{fit.loss / np.mean(residuals**2):.2f}" if np.ndim(residuals) else ""


if __name__ == "__main__":
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment("scipy", "pandas")
    with tempfile.TemporaryDirectory() as temporary_directory:
        header = ["feature", "size", "cold, s", "warm, s", "baseline, s", "loss over baseline"]
        print_table(header, measure_rows(Path(temporary_directory), sys.argv[1:]))
