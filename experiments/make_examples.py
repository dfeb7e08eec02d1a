"""Write the simulated data files in examples/, and the README's figure.

Run `python -m experiments.make_examples` in the repository's root.
"""

import numpy as np
import pandas as pd
from scipy import signal

import gajax


def simulate_filter_table():
    """Return noisy samples of y[k] = 0.85 y[k-1] + 0.3 u[k-1]."""
    rng = np.random.default_rng(0)
    u = np.repeat(rng.uniform(0, 2, 20), 10).round(2)
    y = signal.lfilter([0, 0.3], [1, -0.85], u) + rng.normal(0, 0.03, u.size)
    return pd.DataFrame({"u": u, "y": y.round(3)})


def simulate_heater_table():
    """Return noisy samples of a heater with gain 0.6, dead time 13 s and time constant 45 s."""
    t, switch_times, input_values = np.arange(0, 900, 3), [30, 270, 420, 660], [70, 20, 90, 0]
    input_steps = list(zip(switch_times, np.diff(input_values, prepend=0), strict=True))
    u = sum(amplitude * (t >= switch_time) for switch_time, amplitude in input_steps)
    y = sum(
        0.6 * amplitude * -np.expm1(-np.maximum(t - switch_time - 13, 0) / 45)
        for switch_time, amplitude in input_steps
    )
    return pd.DataFrame(
        {"t": t, "u": u, "y": (y + np.random.default_rng(1).normal(0, 1, t.size)).round(2)}
    )


if __name__ == "__main__":
    simulate_filter_table().to_csv("examples/filter.csv", index=False)
    simulate_heater_table().to_csv("examples/heater.csv", index=False)
    fit = gajax.fit("dy/dt = (gain*u(t - delay) - y)/tau", "examples/heater.csv")
    fit.plot().savefig("docs/figures/readme.png", dpi=80)
