"""The problems of `fields`, with large offsets, extreme units, uneven sampling and symmetries."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

UNIX, JULIAN, DAY = 1.75e9, 2460000.5, 86400.0
PHASE_RANGE = (-3, 3)


class Problem(NamedTuple):
    equation: str
    inputs: Callable  # From a random generator to the columns.
    truth: dict
    source: str | None = None  # A reparameterization of `equation`, used to simulate.
    noise: float = 0.03  # As a fraction of the curve's standard deviation.


def create_uniform_sampler(name, first, last, count):
    return lambda rng: {name: np.linspace(first, last, count)}


def create_log_sampler(name, first, last, count, repeats=1, include_zero=False):
    values = np.append([0.0] * include_zero, np.geomspace(first, last, count))
    return lambda rng: {name: np.repeat(values, repeats)}


def create_random_sampler(name, first, last, count):
    return lambda rng: {name: np.sort(rng.uniform(first, last, count))}


def create_jittered_sampler(name, first, slot_count, count, step=1.0, jitter=0.0):
    """Return a sampler of `count` of `slot_count` grid times, offset by up to `jitter` steps."""

    def draw_inputs(rng):
        indices = np.sort(rng.choice(slot_count, count, replace=False))
        return {name: first + step * (indices + rng.uniform(-jitter, jitter, count))}

    return draw_inputs


def create_step_input_sampler(name, low, high, first, last, count, hold_rows):
    """Return a sampler of uniform times and an input that changes every `hold_rows` rows."""

    def draw_inputs(rng):
        input_values = np.repeat(rng.uniform(low, high, count // hold_rows), hold_rows)
        return {"t": np.linspace(first, last, count), name: input_values}

    return draw_inputs


FIRST = {
    "tide_gauge": Problem(
        "y = c + a*cos(w*t) + b*sin(w*t)",
        create_random_sampler("t", UNIX, UNIX + 20 * DAY, 150),
        {"c": 3.1, "A": 1.2, "w": 1.4e-4, "phi": PHASE_RANGE},
        "y = c + A*cos(w*(t - 1.75e9) + phi)",
    ),
    "mains_hum": Problem(
        "y = A*sin(2*pi*f*t + phi) + c",
        create_uniform_sampler("t", 86000, 86000.4, 400),
        {"A": 0.02, "f": 50, "phi": PHASE_RANGE, "c": 1.65},
    ),
    "radial_velocity": Problem(
        "y = v0 + K*sin(2*pi*(t - epoch)/P)",
        create_jittered_sampler("t", JULIAN, 900, 50, jitter=0.12),
        {"v0": -33000, "K": 56, "epoch": (JULIAN, JULIAN + 4), "P": 4.23},
        noise=0.1,
    ),
    "two_pulsations": Problem(
        "y = m + A1*sin(2*pi*f1*t + phi1) + A2*sin(2*pi*f2*t + phi2)",
        create_jittered_sampler("t", 58000, 200, 120, jitter=0.2),
        {
            "m": 11,
            "A1": 0.1,
            "f1": 7.3,
            "phi1": PHASE_RANGE,
            "A2": 0.04,
            "f2": 11.9,
            "phi2": PHASE_RANGE,
        },
    ),
    "weekly_sales": Problem(
        "y = c + g*day + A*cos(2*pi*day/P + phi)",
        create_jittered_sampler("day", 45000, 700, 60),
        {"c0": 900, "g": 0.4, "A": 120, "P": 7, "phi": PHASE_RANGE},
        "y = c0 + g*(day - 45000) + A*cos(2*pi*day/P + phi)",
    ),
    "transistor_count": Problem(
        "y = a*2^(year/T)",
        create_uniform_sampler("year", 1995, 2010, 16),
        {"a0": 5e6, "T": 2.4},
        "y = a0*2^((year - 1995)/T)",
    ),
    "adoption": Problem(
        "y = K*exp(a + b*year)/(1 + exp(a + b*year))",
        create_uniform_sampler("year", 1990, 2022, 33),
        {"K": 0.9, "b": 0.3, "m": (2002, 2010)},
        "y = K*sigmoid(b*(year - m))",
    ),
    "tumour_gompertz": Problem(
        "y = K*exp(-b*exp(-r*day))",
        create_uniform_sampler("day", 730, 790, 25),
        {"K": 2400, "b0": 6, "r": 0.09},
        "y = K*exp(-b0*exp(-r*(day - 730)))",
    ),
    "clock_drift": Problem(
        "y = c0 + c1*t + c2*t^2 + c3*t^3",
        create_uniform_sampler("t", UNIX, UNIX + 60 * DAY, 120),
        {"a": 2e-3, "b": -1e-9, "c3": 4e-22},
        "y = a + b*(t - 1.7526e9) + c3*(t - 1.7526e9)^3",
    ),
    "shelf_life": Problem(
        "k = A*exp(-E/(8.314*T)); y' = -k*y; y(0) = y0",
        create_step_input_sampler("T", 300, 335, 0, 60, 60, 6),
        {"k0": 0.03, "E": 8e4, "y0": 100},
        "k = k0*exp(-E/8.314*(1/T - 1/320)); y' = -k*y; y(0) = y0",
    ),
    "glass_viscosity": Problem(
        "y = A + B/(T - T0)",
        create_uniform_sampler("T", 800, 1700, 25),
        {"A": -2.6, "B": 4300, "T0": 520},
        noise=0.01,
    ),
    "dust_spectrum": Problem(
        "nu = 2.998e14/lam; y = A*nu^4.5/(exp(4.799e-11*nu/T) - 1)",
        create_log_sampler("lam", 40, 900, 20),
        {"A": 1e-55, "T": 28},
    ),
    "binding_in_logs": Problem(
        "y = top*L/(10^logK + L) + base",
        create_log_sampler("L", 1e-12, 1e-6, 13, 2),
        {"top": 5200, "logK": (-10, -8), "base": 300},
    ),
    "luminosity_function": Problem(
        "y = log10(n*(10^x/L)^a*exp(-10^x/L))",
        create_uniform_sampler("x", 40, 43.6, 25),
        {"n": 3e-4, "L": 4e42, "a": -0.6},
    ),
    "titration": Problem(
        "y = (acid + base*K/10^(-pH))/(1 + K/10^(-pH))",
        create_uniform_sampler("pH", 6, 12, 25),
        {"acid": 0.12, "base": 0.95, "K": 6e-10},
    ),
    "immunoassay": Problem(
        "y = d + (a - d)/(1 + (x/c)^b)",
        create_log_sampler("x", 1e-13, 1e-9, 9, 3, include_zero=True),
        {"a": 0.05, "d": 3.1, "c": 2e-11, "b": 1.3},
    ),
    "oral_dose": Problem(
        "y = 320*ka/(V*(ka - ke))*(exp(-ke*t) - exp(-ka*t))",
        create_log_sampler("t", 0.25, 30, 14),
        {"ka": 1.5, "ke": 0.09, "V": 32},
    ),
    "decay_chain": Problem(
        "P' = -l1*P; D' = l1*P - l2*D; y = l2*D; P(0) = N; D(0) = 0",
        create_uniform_sampler("t", 0, 3e5, 40),
        {"l1": 3e-6, "l2": 3.2e-5, "N": 4e11},
        noise=0.01,
    ),
    "two_rc_pairs": Problem(
        "y = Rs + Ra/(1 + (w*Ra*Ca)^2) + Rb/(1 + (w*Rb*Cb)^2)",
        create_log_sampler("w", 1, 1e7, 50),
        {"Rs": 12, "Ra": 150, "Ca": 4e-8, "Rb": 400, "Cb": 1e-5},
        noise=0.01,
    ),
    "polariser": Problem(
        "y = c + I*cos((angle - phi)*pi/180)^2",
        create_uniform_sampler("angle", 0, 350, 36),
        {"c": 2e-7, "I": 4e-6, "phi": (0, 180)},
    ),
    "thin_film": Problem(
        "y = c + A*cos(4*pi*1.46*d/lam + phi)",
        create_uniform_sampler("lam", 1.2e-6, 1.6e-6, 300),
        {"c": 0.3, "A": 0.08, "d": 4e-5, "phi": PHASE_RANGE},
    ),
    "quantum_oscillation": Problem(
        "y = A*exp(-D/B)*cos(2*pi*(F/B + phi))",
        create_uniform_sampler("B", 6, 14, 400),
        {"A": 3e-3, "D": 25, "F": 310, "phi": (0, 1)},
    ),
    "ramsey_fringes": Problem(
        "y = c + A*exp(-t/T2)*cos(2*pi*f*t + phi)",
        create_random_sampler("t", 0, 4e-5, 70),
        {"c": 0.5, "A": 0.45, "T2": 2.5e-5, "f": 2.6e6, "phi": PHASE_RANGE},
        noise=0.08,
    ),
    "weir_rating": Problem(
        "y = C*max(h - h0, 0)^n",
        create_random_sampler("h", 212.3, 214.5, 40),
        {"C": 14, "h0": (212.4, 212.8), "n": 1.6},
    ),
    "magnetisation": Problem(
        "y = M*max(1 - T/Tc, 0)^b",
        create_uniform_sampler("T", 600, 640, 60),
        {"M": 5e5, "Tc": (622, 632), "b": 0.36},
    ),
    "mass_peak": Problem(
        "y = c + A*exp(-(m - m0)^2/(2*s^2))",
        create_uniform_sampler("m", 1000, 1100, 4000),
        {"c": 40, "A": 900, "m0": (1010, 1090), "s": 0.04},
        noise=0.3,
    ),
    "thermistor": Problem(
        "y = 1/(a + b*log(R) + c*log(R)^3)",
        create_log_sampler("R", 600, 3e5, 25),
        {"a": 1.1e-3, "b": 2.3e-4, "c": 9e-8},
        noise=0.002,
    ),
    "building": Problem(
        "y' = (c + A*sin(2*pi*t/P + phi) - y)/tau; y(0) = y0",
        create_uniform_sampler("t", UNIX, UNIX + 5 * DAY, 240),
        {"c": 14, "A": 6, "P": DAY, "phi": PHASE_RANGE, "tau": 2.5e4, "y0": 22},
    ),
    "sawtooth": Problem(
        "y = c + g*mod(t - epoch, P)",
        create_uniform_sampler("t", 5000, 5100, 400),
        {"c": 2, "g": 0.3, "epoch": (5000, 5007), "P": 7.3},
        noise=0.1,
    ),
    "fatigue": Problem(
        "y = C*dK^m",
        create_log_sampler("dK", 8e6, 4e7, 20),
        {"C0": 1e-8, "m": 3.2},
        "y = C0*(dK/1e7)^m",
    ),
}

SECOND = {
    "ice_core": Problem(
        "y = c + A*sin(2*pi*age/P + phi)",
        create_random_sampler("age", -1.4e6, -9e5, 80),
        {"c": -420, "A": 14, "P": 4.1e4, "phi": PHASE_RANGE},
        noise=0.3,
    ),
    "pulsar_timing": Problem(
        "y = a + b*t + A*sin(2*pi*(t - epoch)/P)",
        create_jittered_sampler("t", 55000, 2000, 70, jitter=0.3),
        {"a0": 3e-4, "b": 2e-7, "A": 9e-4, "epoch": (55000, 55001), "P": 0.32},
        "y = a0 + b*(t - 55000) + A*sin(2*pi*(t - epoch)/P)",
    ),
    "eclipsing_binary": Problem(
        "y = m + a*cos(2*pi*f*t + phi) + b*cos(2*(2*pi*f*t + phi))",
        create_jittered_sampler("t", JULIAN, 120, 70, jitter=0.18),
        {"m": 12.4, "a": 0.05, "b": 0.2, "f": 2.3, "phi": PHASE_RANGE},
    ),
    "hormone_rhythm": Problem(
        "y = M + A*cos(2*pi*(ms - epoch)/P)",
        create_jittered_sampler("ms", 1000 * UNIX, 120, 40, 3.6e6, 0.1),
        {"M": 260, "A": 140, "epoch": (1000 * UNIX, 1000 * UNIX + 8e7), "P": 8.64e7},
        noise=0.2,
    ),
    "co2_record": Problem(
        "y = c0 + c1*year + c2*year^2 + a*sin(w*year) + b*cos(w*year)",
        create_uniform_sampler("year", 1995, 2020, 301),
        {"c": 385, "g": 2, "c2": 0.013, "A": 3, "w": 6.28, "phi": PHASE_RANGE},
        "y = c + g*(year - 2007) + c2*(year - 2007)^2 + A*sin(w*(year - 2007) + phi)",
    ),
    "bridge_ringdown": Problem(
        "y = A*exp(-z*w*t)*sin(w*t + phi)",
        create_uniform_sampler("t", 300, 312, 600),
        {"A0": 0.4, "z": 0.02, "w": 14, "phi": PHASE_RANGE},
        "y = A0*exp(-z*w*(t - 300))*sin(w*t + phi)",
    ),
    "radar_chirp": Problem(
        "y = A*cos(phi + w*t + q*t^2)",
        create_uniform_sampler("t", 1e-3, 1.02e-3, 400),
        {"A": 0.7, "phi": PHASE_RANGE, "w0": 6e6, "q": 8e10},
        "y = A*cos(phi + w0*(t - 1e-3) + q*(t - 1e-3)^2)",
    ),
    "channel_beats": Problem(
        "y = c + A*sin(pi*L*nu/2.998e8 + phi)^2",
        create_uniform_sampler("nu", 1.93e14, 1.9302e14, 300),
        {"c": 0.1, "A": 0.8, "L": 0.12, "phi": PHASE_RANGE},
    ),
    "compound_interest": Problem(
        "y = a*(1 + g)^year + c",
        create_uniform_sampler("year", 1960, 2020, 61),
        {"a0": 3e9, "g": 0.05, "c": 1e10},
        "y = a0*(1 + g)^(year - 1960) + c",
    ),
    "outbreak": Problem(
        "y = K/(1 + b*exp(-r*day))^(1/nu)",
        create_uniform_sampler("day", 1400, 1490, 91),
        {"K": 8e4, "r": 0.15, "m": (1430, 1450), "nu": 0.6},
        "y = K/(1 + exp(-r*(day - m)))^(1/nu)",
        noise=0.01,
    ),
    "oil_field": Problem(
        "y = exp(a + b*year + c*year^2)",
        create_uniform_sampler("year", 1970, 2020, 51),
        {"top": 2e6, "m": (1990, 2000), "c": -0.005},
        "y = top*exp(c*(year - m)^2)",
    ),
    "capacitor_log": Problem(
        "y = V*(1 - exp(-(t - t0)/tau))",
        create_uniform_sampler("t", UNIX + 3, UNIX + 60, 58),
        {"V": 5, "t0": (UNIX, UNIX + 2), "tau": 14},
    ),
    "learning_curve": Problem(
        "y = E + B/N^alpha",
        create_log_sampler("N", 1e8, 1e11, 14),
        {"E": 1.7, "B": 400, "alpha": 0.34},
        noise=0.01,
    ),
    "thermionic": Problem(
        "y = A*T^2*exp(-W/(1.381e-23*T))",
        create_uniform_sampler("T", 1900, 2500, 20),
        {"A": 6e5, "W": 7.2e-19},
    ),
    "enzyme_optimum": Problem(
        "y = A*exp(-E/(8.314*(T + 273.15)))/(1 + exp(S - H/(8.314*(T + 273.15))))",
        create_uniform_sampler("T", 10, 70, 31),
        {"k": 40, "E": 5e4, "H": 3e5, "Tm": (315, 325)},
        "y = k*exp(E/8.314*(1/300 - 1/(T + 273.15)))/(1 + exp(H/8.314*(1/Tm - 1/(T + 273.15))))",
    ),
    "vapour_pressure": Problem(
        "y = 10^(A - B/(T + C))",
        create_uniform_sampler("T", 280, 370, 30),
        {"A": 10.2, "B": 1730, "C": -40},
        noise=0.001,
    ),
    "filter_in_decibels": Problem(
        "y = 20*log10(G/sqrt((1 - (10^x/f0)^2)^2 + (10^x/(Q*f0))^2))",
        create_uniform_sampler("x", 7, 10, 60),
        {"G": 3e-4, "f0": 4e8, "Q": 3},
    ),
    "subthreshold": Problem(
        "y = log10(I0*exp(V/s) + leak)",
        create_uniform_sampler("V", 0, 0.5, 40),
        {"I0": 2e-16, "s": 0.03, "leak": 3e-14},
    ),
    "diprotic_enzyme": Problem(
        "y = V/(1 + 10^(pK1 - pH) + 10^(pH - pK2))",
        create_uniform_sampler("pH", 3, 11, 25),
        {"V": 3e-7, "pK1": (5, 6), "pK2": (8, 9)},
    ),
    "ocean_thermocline": Problem(
        "y = (top + deep)/2 + (top - deep)/2*tanh((z - z0)/w)",
        create_random_sampler("z", -900, -5, 60),
        {"top": 24, "deep": 5, "z0": (-400, -200), "w": 70},
    ),
    "semiconductor_edge": Problem(
        "y = A*sqrt(max(h*1.602e-19 - Eg, 0))",
        create_uniform_sampler("h", 1.2, 2, 50),
        {"A": 3e15, "Eg": (2.2e-19, 2.5e-19)},
    ),
    "weibull_lifetimes": Problem(
        "y = 1 - exp(-((n - n0)/eta)^beta)",
        create_uniform_sampler("n", 2.2e6, 9e6, 40),
        {"n0": 1.5e6, "eta": 3e6, "beta": 2},
        noise=0.01,
    ),
    "clearance": Problem(
        "A' = -ka*A; y' = (ka*A - CL*y)/V; A(0) = 5e-4; y(0) = 0",
        create_uniform_sampler("t", 0, 86400, 25),
        {"ka": 2.5e-4, "CL": 1.4e-6, "V": 0.04},
    ),
    "sensor_in_a_well": Problem(
        "x' = (g*u - x)/T1; y' = (x - y)/T2; x(0) = 0; y(0) = 0",
        create_step_input_sampler("u", 0, 4e-3, UNIX, UNIX + 900, 180, 20),
        {"g": 2.5e4, "T1": 70, "T2": 14},
    ),
    "seasonal_lake": Problem(
        "y' = (r + a*cos(w*t + phi))*y*(1 - y/K); y(0) = y0",
        create_uniform_sampler("t", 2001, 2009, 97),
        {"r": 0.8, "a": 2.5, "w": 6.28, "phi": PHASE_RANGE, "K": 4e5, "y0": 2e4},
    ),
    "neutrino_survival": Problem(
        "y = 1 - s*sin(1.27*dm*180000/E)^2",
        create_uniform_sampler("E", 1.8, 8, 40),
        {"s": 0.85, "dm": 7.5e-5},
        noise=0.1,
    ),
    "double_slit": Problem(
        "y = I*exp(-((x - x0)/w)^2)*cos(pi*(x - x0)/d)^2",
        create_uniform_sampler("x", 0.240, 0.260, 400),
        {"I": 3000, "x0": (0.248, 0.252), "w": 4e-3, "d": 9e-4},
    ),
    "zeeman_doublet": Problem(
        "y = c - A/(1 + ((f - f0 - d)/w)^2) - A/(1 + ((f - f0 + d)/w)^2)",
        create_uniform_sampler("f", 2.82e9, 2.92e9, 400),
        {"c": 1, "A": 0.02, "f0": (2.865e9, 2.875e9), "d": 2e7, "w": 2e6},
        noise=0.15,
    ),
    "encoder_wobble": Problem(
        "y = g*n + A*sin(2*pi*(n/N + phi)) + c",
        create_random_sampler("n", 4e6, 4.1e6, 120),
        {"g": 1e-7, "A": 4e-3, "N": 1024, "phi": (0, 1), "c": -0.4},
    ),
    "rectified_tide": Problem(
        "y = c + A*abs(sin(w*t + phi))",
        create_jittered_sampler("t", UNIX, 1500, 90, 600.0),
        {"c": 0.1, "A": 1.4, "w": 1.4e-4, "phi": PHASE_RANGE},
        noise=0.1,
    ),
}

SETS = {"first": FIRST, "second": SECOND}
