"""Ten fitting problems, each as a gajax call and as a Numba model for the peers.

The peers need bounds, so each problem has a `box` that contains its optimum. gajax is given the box
only where it is part of the problem.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numba
import numpy as np
from scipy import optimize, signal

from experiments import nist, systems
from experiments.benchmarks.timing import measure_seconds

FURNACE = (
    "CO2[k] = a*CO2[k-1] + b0*InputGasRate[k-3] + b1*InputGasRate[k-4] + b2*InputGasRate[k-5] + c"
)
FM = "y = a1*sin(w1*x + a2*sin(w2*x + a3*sin(w3*x)))"
FM_TRUTH = (1, 5, -1.5, 4.8, 2, 4.9)
FM_BOX = (-6.4, 6.35)
FM_X = 2 * np.pi * np.arange(101) / 100


@dataclass
class Problem:
    name: str
    equation: str
    data: dict
    # step(p, u, y, k, xp) gives the output at row k, from NumPy, Numba or JAX arrays alike.
    step: Callable
    u: np.ndarray  # Preceded by `max_lag` initial rows, as is y.
    y: np.ndarray
    box: list[tuple[float, float]]
    truth: tuple[float, ...]  # Near the optimum. It only sets `target_loss`.
    max_lag: int = 0
    options: dict = field(default_factory=dict)
    integers: tuple[int, ...] = ()
    target_loss: float | None = None  # A loss below this counts as a success.

    def __post_init__(self):
        self.residuals, self.loss, self.losses = _compile_objective(self)
        # Numba's compile time, which a peer's first fit includes.
        self.compile_seconds = measure_seconds(lambda: self.loss(np.array(self.truth, float)))
        self.losses(np.array(self.box, float))
        self.losses(np.array(self.box, float).T.copy().T)
        if self.target_loss is None:
            self.target_loss = self.loss(self.refine_point(np.array(self.truth, float))) * (
                1 + 1e-4
            )

    def refine_point(self, start, **settings):
        """Run SciPy's least squares from `start`, with the integer parameters fixed."""
        free_indices = np.setdiff1d(np.arange(len(start)), self.integers)
        point = np.array(start, float)

        def compute_free_residuals(values):
            point[free_indices] = values
            return self.residuals(point)

        function = compute_free_residuals if self.integers else self.residuals
        if self.options.get("loss") == "cauchy":
            settings |= {"loss": "cauchy", "method": "trf"}
        if settings.setdefault("method", "trf") == "trf":
            settings["bounds"] = np.array(self.box)[free_indices].T
        point[free_indices] = optimize.least_squares(
            function, point[free_indices], x_scale="jac", **settings
        ).x
        return point


def _compile_objective(problem):
    jit = numba.njit(error_model="numpy", fastmath={"contract", "reassoc", "arcp", "afn"})
    step, max_lag, u, y = jit(problem.step), problem.max_lag, problem.u, problem.y
    is_robust = problem.options.get("loss") == "cauchy"

    @jit
    def compute_residuals(p):
        predicted, r = y.copy(), np.empty(len(y) - max_lag)
        for k in range(max_lag, len(y)):
            predicted[k] = step(p, u, predicted, k, np)
            error = predicted[k] - y[k]
            r[k - max_lag] = error if abs(error) < 1e100 else 1e100
        return r

    @jit
    def compute_loss(p):
        squares = compute_residuals(p) ** 2
        return np.log1p(squares).mean() if is_robust else squares.mean()

    @jit
    def compute_losses(columns):
        return np.array([compute_loss(p) for p in columns.T.copy()])

    return compute_residuals, compute_loss, compute_losses


def _create_zero_state_problem(name, equation, data, step, box, truth, max_lag, **fields):
    u, y = (np.concatenate([np.zeros(max_lag), data[key]]) for key in "uy")
    options = fields.pop("options", {}) | {"initial": "rest"}
    return Problem(name, equation, data, step, u, y, box, truth, max_lag, options, **fields)


def create_linear_filter(draw=0):
    def compute_output(p, u, y, k, xp):
        return p[0] * y[k - 1] + p[1] * y[k - 2] + p[2] * u[k - 1] + p[3] * u[k - 2]

    data, truth = (
        systems.simulate_filter_data(systems.step_linear_filter, draw),
        systems.FILTER_TRUTH.values(),
    )
    options = {"bounds": (-32, 32)}
    return _create_zero_state_problem(
        "(4.1)",
        systems.LINEAR,
        data,
        compute_output,
        [(-32, 32)] * 4,
        (*truth,),
        2,
        options=options,
    )


def create_nonlinear_filter(draw=0, is_robust=True):
    def compute_output(p, u, y, k, xp):
        ratio = (3 + p[0] * y[k - 1] * u[k - 2]) / (5 + p[1] * y[k - 2] * u[k - 1] ** 2)
        logarithm = xp.log(xp.abs(p[2] * u[k - 2] ** 2 + p[3] * u[k] ** 2))
        return ratio**2 + (p[2] * u[k - 1] ** 2 + p[3] * u[k] ** 2) * logarithm

    data, truth = (
        systems.simulate_filter_data(systems.step_nonlinear_filter, draw),
        systems.FILTER_TRUTH.values(),
    )
    options = {"bounds": (-32, 32)} | ({"loss": "cauchy", "loss_scale": 1} if is_robust else {})
    return _create_zero_state_problem(
        "(4.2), Cauchy" if is_robust else "(4.2)",
        systems.NONLINEAR,
        data,
        compute_output,
        [(-32, 32)] * 4,
        (*truth,),
        2,
        options=options,
    )


def create_gas_furnace(data_directory):
    def compute_output(p, u, y, k, xp):
        return p[0] * y[k - 1] + p[1] * u[k - 3] + p[2] * u[k - 4] + p[3] * u[k - 5] + p[4]

    path = data_directory / "gas_furnace" / "gas_furnace.csv"
    u, y = np.loadtxt(path, delimiter=",", skiprows=1).T.copy()
    box, approximate_optimum = [(-1, 1), *[(-2, 2)] * 3, (0, 60)], (0.58, -0.6, -0.3, -0.4, 22)
    return Problem(
        "gas furnace",
        FURNACE,
        {"InputGasRate": u, "CO2": y},
        compute_output,
        u,
        y,
        box,
        approximate_optimum,
        5,
    )


def create_reduced_order_filter(draw=0):
    def compute_output(p, u, y, k, xp):
        return p[0] * y[k - 1] + p[1] * u[k]

    u = np.random.default_rng(draw).normal(size=2000)
    data = {"u": u, "y": signal.lfilter([0.05, -0.4], [1, -1.1314, 0.25], u)}
    equation = "y[k] = p*y[k-1] + b*u[k]"
    return _create_zero_state_problem(
        "reduced order", equation, data, compute_output, [(-1, 1), (-2, 2)], (0.9, -0.3), 1
    )


def compute_fm_output(p, u, y, k, xp):
    return p[0] * xp.sin(p[1] * u[k] + p[2] * xp.sin(p[3] * u[k] + p[4] * xp.sin(p[5] * u[k])))


def create_fm_problem(truth=FM_TRUTH):
    y = compute_fm_output(truth, FM_X, None, slice(None), np)
    options = {"bounds": FM_BOX}
    return Problem(
        "FM",
        FM,
        {"x": FM_X, "y": y},
        compute_fm_output,
        FM_X,
        y,
        [FM_BOX] * 6,
        truth,
        0,
        options,
        target_loss=1e-3 / 101,
    )


def create_parallel_fm_problem(draw=0):
    def compute_output(p, u, y, k, xp):
        t = u[k]
        return xp.sin(p[0] * t + p[1] * xp.sin(p[2] * t)) + xp.sin(
            p[3] * t + p[4] * xp.sin(p[5] * t)
        )

    data, truth = (
        systems.simulate_fm_data(systems.compute_fm_parallel, draw),
        systems.FM_PARALLEL_TRUTH.values(),
    )
    box, target_loss = [(0, 512)] * 6, 1.5 * systems.NOISE_VARIANCE
    options = {"bounds": box[0]}
    return Problem(
        "(4.6)",
        systems.FM_PARALLEL,
        data,
        compute_output,
        *data.values(),
        box,
        (*truth,),
        0,
        options,
        target_loss=target_loss,
    )


def create_sixth_order_filter(draw=0):
    def compute_output(p, u, y, k, xp):
        output_value = p[6] * u[k]
        for lag in range(1, 7):
            output_value += p[lag - 1] * y[k - lag] + p[6 + lag] * u[k - lag]
        return output_value

    rng = np.random.default_rng(draw)
    b, a = signal.ellip(3, 1, 30, [0.25, 0.6], "bandpass")
    u = rng.normal(size=500)
    data = {"u": u, "y": signal.lfilter(b, a, u) + rng.normal(0, 0.02, u.size)}
    terms = [f"a{i}*y[k-{i}]" for i in range(1, 7)] + [f"b{i}*u[k-{i}]" for i in range(7)]
    box = [(-2, 2)] * 6 + [(-1, 1)] * 7
    return _create_zero_state_problem(
        "sixth-order IIR",
        "y[k] = " + " + ".join(terms),
        data,
        compute_output,
        box,
        (*-a[1:], *b),
        6,
    )


def create_hammerstein_problem(draw=0):
    def compute_output(p, u, y, k, xp):
        x = u[k - xp.int32(p[4] + 0.5)]
        return p[0] * y[k - 1] + p[1] * y[k - 2] + p[2] * xp.tanh(p[3] * x)

    rng = np.random.default_rng(draw)
    u = rng.uniform(-2, 2, 400)
    noise_free_output = signal.lfilter([0] * 7 + [0.8], [1, -1.4, 0.6], np.tanh(1.5 * u))
    data = {"u": u, "y": noise_free_output + rng.normal(0, 0.1, u.size)}
    equation = "y[k] = a1*y[k-1] + a2*y[k-2] + b*tanh(c*u[k-n])"
    box, truth = [(-2, 2), (-1, 1), (-5, 5), (0, 5), (1, 20)], (1.4, -0.6, 0.8, 1.5, 7)
    options = {"bounds": {"n": (1, 20)}}
    return _create_zero_state_problem(
        "Hammerstein",
        equation,
        data,
        compute_output,
        box,
        truth,
        20,
        options=options,
        integers=(4,),
    )


def _compute_thurber_output(p, u, y, k, xp):
    x = u[k]
    return (p[0] + x * (p[1] + x * (p[2] + x * p[3]))) / (1 + x * (p[4] + x * (p[5] + x * p[6])))


def _compute_peaks_output(p, u, y, k, xp):
    z1, z2 = (u[k] - p[3]) / p[4], (u[k] - p[6]) / p[7]
    return p[0] * xp.exp(-p[1] * u[k]) + p[2] * xp.exp(-(z1**2)) + p[5] * xp.exp(-(z2**2))


def create_nist_problem(data_directory, name, step):
    """Return a NIST problem, bounded by 0 and the power of ten above twice each certified value."""
    reference = nist.load_problem(data_directory / "nist", name)
    truth = tuple(reference.params.values())
    box = [(0, 10 ** np.ceil(np.log10(2 * value))) for value in truth]
    x, y = reference.data["x"].copy(), reference.data["y"].copy()
    return Problem(name, reference.equation, reference.data, step, x, y, box, truth)


def generate_problems(data_directory: Path) -> Iterator[Problem]:
    yield create_linear_filter()
    yield create_nonlinear_filter()
    yield create_gas_furnace(data_directory)
    yield create_reduced_order_filter()
    yield create_fm_problem()
    yield create_parallel_fm_problem()
    yield create_sixth_order_filter()
    yield create_hammerstein_problem()
    yield create_nist_problem(data_directory, "Thurber", _compute_thurber_output)
    yield create_nist_problem(data_directory, "Gauss3", _compute_peaks_output)
