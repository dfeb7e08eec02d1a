"""Simulated data sets with realistic noise, for tests and benchmarks."""

import numpy as np
from scipy.signal import lfilter

DRUG = "y = A*exp(-a*t) + B*exp(-b*t)"
HOURS = np.array([0.08, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 24, 36, 48, 72])
PLANT = "y[k] = a*y[k-1] + b*u[k-1]"
ARMAX = "y[k] = a*y[k-1] + b*u[k-1] + e[k] + c*e[k-1]"
BOX_JENKINS = "x[k] = a*x[k-1] + b*u[k-1]; v[k] = d*v[k-1] + e[k] + c*e[k-1]; y[k] = x[k] + v[k]"
PENDULUM = "dy/dt = v; dv/dt = g*y + b*u; v(0) = 0"


def simulate_drug(rng):
    """Return a biexponential decay with rates 1.5 and 0.06, and 10% lognormal noise."""
    concentration = 100 * np.exp(-1.5 * HOURS) + 2 * np.exp(-0.06 * HOURS)
    return {"t": HOURS, "y": concentration * rng.lognormal(0, 0.1, len(HOURS))}


def simulate_closed_loop(rng, row_count=4000, gain=1.0, pole=0.9):
    """Simulate a plant with a = 0.9 and b = 0.5 under feedback with `gain`.

    Its noise filter has a zero at -0.5 and a pole at `pole`.
    """
    noise = lfilter([1, 0.5], [1, -pole], rng.normal(0, 0.08, row_count))
    reference = np.repeat(rng.normal(size=row_count // 5), 5)
    x = lfilter([0, 0.5], [1, 0.5 * gain - 0.9], reference - gain * noise)
    return {"u": reference - gain * (x + noise), "y": x + noise}


def simulate_pendulum(rng, row_count=1000, dt=0.02):
    """Simulate y'' = 10 y + 2 u, stabilized by feedback, with actuator and sensor noise."""
    growth_rate = np.sqrt(10)
    cosh, sinh = np.cosh(growth_rate * dt), np.sinh(growth_rate * dt)
    transition_matrix = np.array([[cosh, sinh / growth_rate], [growth_rate * sinh, cosh]])
    input_matrix = 2 * np.array([(cosh - 1) / 10, sinh / growth_rate])
    state, u, y = np.zeros(2), [], []
    for reference in np.repeat(rng.normal(size=row_count // 25), 25):
        y.append(state[0] + rng.normal(0, 0.001))
        u.append(reference - 15 * y[-1] - 3 * (y[-1] - y[max(len(y) - 2, 0)]) / dt)
        state = transition_matrix @ state + input_matrix * (u[-1] + rng.normal(0, 0.3))
    return {"t": dt * np.arange(row_count), "u": u, "y": y}
