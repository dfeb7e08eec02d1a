"""Problems on which no default was tuned, for `ablation`. The data come from NumPy and SciPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import integrate, signal

import gajax


class Problem(NamedTuple):
    equation: str
    simulate: Callable  # From a random generator to the inputs and the noiseless output.
    options: dict = {}  # noqa: RUF012
    noise: float = 0.05  # As a fraction of the output's standard deviation.


def create_curve(function, first, last, count, is_even=True):
    def simulate(rng):
        x = np.linspace(first, last, count) if is_even else np.sort(rng.uniform(first, last, count))
        return {"x": x}, function(x, *rng.uniform(0.8, 1.2, 4))

    return simulate


def simulate_resonator(rng):
    u, angles = rng.normal(size=250), rng.uniform([0.2, 1.2], [0.5, 2])
    poles = np.concatenate([0.96 * np.exp(sign * 1j * angles) for sign in (1, -1)])
    return {"u": u}, signal.lfilter([0, 1, 0.4], np.poly(poles).real, u)


def simulate_saturating_filter(rng):
    u, y = 2 * rng.normal(size=200), np.zeros(200)
    for k in range(2, 200):
        y[k] = 1.3 * np.tanh(0.9 * y[k - 1]) - 0.6 * y[k - 2] + 0.7 * u[k - 1]
    return {"u": u}, y


def simulate_echo(rng):
    u = signal.lfilter([1], [1, -0.7], rng.normal(size=200))
    return {"u": u}, signal.lfilter([0] * rng.integers(8, 30) + [0.8], [1, -0.6], u)


def simulate_pendulum(rng):
    t, stiffness = np.linspace(0, 20, 80), rng.uniform(5, 9)
    compute_rates = lambda s, _: [s[1], -stiffness * np.sin(s[0]) - 0.15 * s[1]]
    return {"t": t}, integrate.odeint(compute_rates, [2, 0], t)[:, 0]


def simulate_replicates(rng):
    x, group = np.tile(np.linspace(0, 10, 25), 6), np.repeat(np.arange(6), 25)
    centers = rng.normal(6, 0.4, 6)[group]
    return {"x": x, "group": group}, 3 / (1 + ((x - centers) / 0.4) ** 2)


def compute_lorentzians(x, p, q, r, s):
    peaks = (3, 20 * p, 2), (1, 45 * q, 4), (2, 75 * r, 1.5 * s)
    return sum(height / (1 + ((x - center) / width) ** 2) for height, center, width in peaks)


def compute_six_peaks(x, p, q, r, s):
    centers = np.array([12 * p, 25 * q, 42, 50 * r, 75, 82 * s])[:, None]
    return np.array([3, 0.6, 2, 1, 0.5, 2]) @ (1 / (1 + ((x - centers) / 1.5) ** 2))


def simulate_two_echoes(rng):
    u, taps = signal.lfilter([1], [1, -0.9], rng.normal(size=400)), np.zeros(150)
    taps[rng.choice(np.arange(5, 150), 2, replace=False)] = 1, -0.5
    return {"u": u}, signal.lfilter(taps, [1], u)


LAG = gajax.Param(1, 150, integer=True)
PER_EXPERIMENT = gajax.Param(per_experiment=True)
PROBLEMS = {
    "three Lorentzians": Problem(
        "y = a/(1 + ((x - m)/s)^2) + b/(1 + ((x - n)/v)^2) + c/(1 + ((x - o)/w)^2)",
        create_curve(compute_lorentzians, 0, 100, 150),
    ),
    "chirp": Problem(
        "y = a*sin(w*x + b*x^2 + p)",
        create_curve(lambda x, p, q, r, _: 2 * np.sin(2 * p * x + 0.3 * q * x**2 + r), 0, 10, 150),
    ),
    "two tones, uneven times": Problem(
        "y = a*sin(w*x + p) + b*sin(v*x + q)",
        create_curve(
            lambda x, p, q, *_: 2 * np.sin(9 * p * x) + np.cos(2 * q * x), 0, 60, 70, False
        ),
    ),
    "rational": Problem(
        "y = (a + b*x)/(1 + c*x + d*x^2 + e*x^3)",
        create_curve(
            lambda x, p, q, *_: (1 + p * x) / (1 - 0.8 * x + q * x**2 / 4 + x**3 / 50), 0, 8, 60
        ),
    ),
    "two sigmoids": Problem(
        "y = a/(1 + exp(-k*(x - m))) + b/(1 + exp(-r*(x - n)))",
        create_curve(
            lambda x, p, q, *_: np.tanh(x - 8 * p) - 0.4 * np.tanh(3 * (x - 22 * q)), 0, 30, 90
        ),
    ),
    "two thresholds": Problem(
        "y = a*(x > m) + b*(x > n)*(x - n)",
        create_curve(lambda x, p, q, *_: 2 * (x > 3 * p) - (x > 7 * q) * (x - 7 * q), 0, 10, 200),
    ),
    "resonator": Problem(
        "y[k] = a*y[k-1] + b*y[k-2] + c*y[k-3] + d*y[k-4] + e*u[k-1] + f*u[k-2]",
        simulate_resonator,
        {"initial": "rest"},
    ),
    "saturating filter": Problem(
        "y[k] = a*tanh(b*y[k-1]) + c*y[k-2] + d*u[k-1]", simulate_saturating_filter
    ),
    "echo": Problem(
        "y[k] = a*y[k-1] + b*u[k-d]",
        simulate_echo,
        {"bounds": {"d": gajax.Param(1, 40, integer=True)}, "initial": "rest"},
    ),
    "pendulum": Problem(
        "dy/dt = v; dv/dt = -g*sin(y) - c*v; y(0) = y0; v(0) = 0",
        simulate_pendulum,
        {"steps": 4},
    ),
    "replicates": Problem(
        "y = a/(1 + ((x - m)/s)^2)",
        simulate_replicates,
        {"by": "group", "bounds": {"m": PER_EXPERIMENT}},
    ),
    "ringing, Cauchy loss": Problem(
        "y = a*exp(-r*x)*cos(w*x) + c",
        create_curve(
            lambda x, p, q, *_: 3 * np.exp(-0.2 * p * x) * np.cos(5 * q * x) + 1, 0, 10, 100
        ),
        {"loss": "cauchy", "loss_scale": 0.1},
    ),
    "peak, normal likelihood": Problem(
        "y ~ normal(a*exp(-((x - m)/s)^2) + b*exp(-x/tau), sigma)",
        create_curve(
            lambda x, p, q, *_: np.exp(-((x - 30 * p) ** 2)) + 4 * np.exp(-x / 9 / q), 0, 50, 150
        ),
    ),
    "six Lorentzians": Problem(
        "y = " + " + ".join(f"a{n}/(1 + ((x - m{n})/s)^2)" for n in range(6)),
        create_curve(compute_six_peaks, 0, 100, 120),
    ),
    "staircase": Problem(
        "y = a*floor((x - m)/s)",
        create_curve(lambda x, p, q, *_: 2 * np.floor((x - 0.7 * p) / (1.3 * q)), 0, 10, 300),
    ),
    "nested sines": Problem(
        "y = a*sin(w*x + b*sin(v*x + p) + c*sin(r*x))",
        create_curve(
            lambda x, p, q, r, _: np.sin(
                6 * p * x + 2 * np.sin(2.5 * q * x + 1) + np.sin(4 * r * x)
            ),
            0,
            6,
            100,
        ),
    ),
    "two echoes": Problem(
        "y[k] = a*u[k-m] + b*u[k-n]",
        simulate_two_echoes,
        {"bounds": {"m": LAG, "n": LAG}, "initial": "rest"},
    ),
    "rates over five decades": Problem(
        "y = a*exp(-r*x) + b*exp(-s*x) + c*exp(-w*x)",
        lambda rng: (
            {"x": (x := np.geomspace(1e-6, 10, 70))},
            np.exp(-np.outer(x, rng.uniform(0.5, 2, 3) * [1e5, 300, 1])) @ [1, -0.5, 2],
        ),
    ),
}


def draw_data(problem, seed):
    rng = np.random.default_rng([seed, len(problem.equation)])
    inputs, y = problem.simulate(rng)
    return inputs | {"y": y + rng.normal(0, problem.noise * y.std(), len(y))}
