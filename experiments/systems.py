"""The paper's example systems, simulated in plain NumPy."""

import numpy as np

LINEAR = "y[k] = a*y[k-1] + b*y[k-2] + c*u[k-1] + d*u[k-2]"  # (4.1)
NONLINEAR = (  # (4.2)
    "y[k] = ((3 + a*y[k-1]*u[k-2])/(5 + b*y[k-2]*u[k-1]^2))^2"
    " + (c*u[k-1]^2 + d*u[k]^2)*log(abs(c*u[k-2]^2 + d*u[k]^2))"
)
FILTER_TRUTH = {"a": -0.3, "b": 0.4, "c": 1.25, "d": -2.5}

FM_CASCADE = "y = sin(w11*t + I11*sin(w12*t + I12*sin(w13*t)))"  # (4.5)
FM_CASCADE_TRUTH = {"w11": 30, "I11": 20, "w12": 200, "I12": 50, "w13": 150}
FM_PARALLEL = "y = sin(w21*t + I21*sin(w22*t)) + sin(w23*t + I22*sin(w24*t))"  # (4.6)
FM_PARALLEL_TRUTH = {"w21": 40, "I21": 50, "w22": 50, "w23": 45, "I22": 30, "w24": 45}

NOISE = 0.25  # Half-width of the uniform measurement noise.
NOISE_VARIANCE = NOISE**2 / 3


def step_linear_filter(p, y1, y2, u0, u1, u2, xp=np):
    return p[0] * y1 + p[1] * y2 + p[2] * u1 + p[3] * u2


def step_nonlinear_filter(p, y1, y2, u0, u1, u2, xp=np):
    ratio = (3 + p[0] * y1 * u2) / (5 + p[1] * y2 * u1**2)
    logarithm = xp.log(xp.abs(p[2] * u2**2 + p[3] * u0**2))
    return ratio**2 + (p[2] * u1**2 + p[3] * u0**2) * logarithm


def run_filter(step, params, u):
    """Return the noise-free response of the filter `step` to `u`, from a zero initial state."""
    u, y = np.concatenate([[0, 0], u]), np.zeros(len(u) + 2)
    for k in range(2, len(u)):
        y[k] = step(params, y[k - 1], y[k - 2], u[k], u[k - 1], u[k - 2])
    return y[2:]


def simulate_filter_data(step, draw, samples=200):
    """Return the data set of Example 4.1 for the random seed `draw`. Fit it with initial="rest"."""
    rng = np.random.default_rng(draw)
    u = rng.uniform(-2.5, 2.5, samples)
    noise_free_output = run_filter(step, list(FILTER_TRUTH.values()), u)
    return {"u": u, "y": noise_free_output + rng.uniform(-NOISE, NOISE, samples)}


def compute_fm_cascade(p, t):
    return np.sin(p[0] * t + p[1] * np.sin(p[2] * t + p[3] * np.sin(p[4] * t)))


def compute_fm_parallel(p, t):
    return np.sin(p[0] * t + p[1] * np.sin(p[2] * t)) + np.sin(p[3] * t + p[4] * np.sin(p[5] * t))


def simulate_fm_data(signal, draw):
    """Return the data set of Example 4.3 for the random seed `draw`.

    `signal` is `compute_fm_cascade` or `compute_fm_parallel`.
    """
    truth, sample_rate = (
        (FM_CASCADE_TRUTH, 1e7) if signal is compute_fm_cascade else (FM_PARALLEL_TRUTH, 1e5)
    )
    t = np.arange(1, 1001) / sample_rate
    noise = np.random.default_rng(draw).uniform(-NOISE, NOISE, t.size)
    return {"t": t, "y": signal(list(truth.values()), t) + noise}
