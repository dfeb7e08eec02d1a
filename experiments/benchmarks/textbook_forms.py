"""How often a textbook form reaches its long form's optimum, on random systems with no guess.

python -m experiments.benchmarks.textbook_forms [DRAWS [SEED]]
"""

import sys
import time
import warnings

import numpy as np
from scipy import signal
from scipy.integrate import solve_ivp

import gajax
from experiments.benchmarks.timing import print_environment, print_table

ROWS = 240


def draw_log_uniform(rng, min_exponent, max_exponent):
    return 10 ** rng.uniform(min_exponent, max_exponent)


def simulate_driven_system(rng, numerator, denominator, delay=0, is_step=False):
    """Simulate a transfer function for 24 time units, and rescale time and output at random."""
    t, fine_times = np.arange(ROWS) / 10, np.arange(10 * ROWS) / 100
    u = 1.0 * (t >= 2) if is_step else np.repeat(np.append(0, rng.normal(size=ROWS // 8 - 1)), 8)
    delayed_input = np.pad(np.repeat(u, 10), (round(100 * delay), 0))[: len(fine_times)]
    y = signal.lsim((numerator, denominator), delayed_input, fine_times, interp=False)[1][::10]
    return {"t": t * draw_log_uniform(rng, -3, 3), "u": u, "y": y * draw_log_uniform(rng, -3, 3)}


def simulate_two_lags(rng):
    lags = np.polymul([rng.uniform(2, 5), 1], [rng.uniform(0.4, 1.2), 1])
    return simulate_driven_system(rng, [1], lags, rng.uniform(0.5, 3), is_step=True)


def simulate_servo(rng):
    return simulate_driven_system(rng, [1], [rng.uniform(0.3, 3), 1, 0])


def simulate_inverse_response(rng):
    return simulate_driven_system(
        rng, [-rng.uniform(0.5, 2), 1], [rng.uniform(1, 3), rng.uniform(0.5, 3), 1]
    )


def simulate_third_order(rng):
    return simulate_driven_system(
        rng, [1], np.polymul([1, rng.uniform(0.3, 1), rng.uniform(2, 9)], [1, 0.5])
    )


def simulate_discrete_filter(rng):
    complex_pole = rng.uniform(0.7, 0.95) * np.exp(1j * rng.uniform(0.2, 2))
    u = rng.normal(size=ROWS)
    denominator = np.poly([complex_pole, complex_pole.conjugate(), rng.uniform(-0.8, 0.8)]).real
    return {"u": u, "y": signal.lfilter([0, *rng.normal(size=2)], denominator, u)}


def simulate_pendulum(rng):
    t, damping = np.arange(ROWS) / 10, rng.uniform(0.05, 0.4)
    squared_frequency, initial_state = (
        rng.uniform(1, 9),
        [rng.uniform(0.5, 1.5), rng.normal(0, 0.5)],
    )
    compute_rates = lambda _, x: [x[1], -damping * x[1] - squared_frequency * np.sin(x[0])]
    y = solve_ivp(compute_rates, t[[0, -1]], initial_state, t_eval=t, rtol=1e-9, atol=1e-11).y[0]
    return {"t": t * draw_log_uniform(rng, -2, 2), "y": y}


def simulate_spectrum(rng, impedance):
    """Evaluate `impedance` over six decades of frequency, and rescale both at random."""
    f = np.logspace(-3, 3, 60)
    return {
        "f": f * draw_log_uniform(rng, -1, 4),
        "Z": impedance(1j * f) * draw_log_uniform(rng, -2, 6),
    }


def simulate_randles(rng):
    r, c, w = (
        draw_log_uniform(rng, -1.5, -0.5),
        draw_log_uniform(rng, -1.5, 0),
        draw_log_uniform(rng, -2, -1),
    )
    return simulate_spectrum(rng, lambda s: r + 1 / (s * c + 1 / (1 + w / np.sqrt(s))))


def simulate_two_arcs(rng):
    slow_tau, fast_tau, weight = (
        draw_log_uniform(rng, 0.5, 2),
        draw_log_uniform(rng, -2, -0.5),
        rng.uniform(0.3, 3),
    )
    return simulate_spectrum(
        rng, lambda s: 0.2 + 1 / (1 + s * slow_tau) + weight / (1 + s * fast_tau)
    )


def simulate_cole_cole(rng):
    tau, n = draw_log_uniform(rng, -1, 1), rng.uniform(0.5, 0.95)
    return simulate_spectrum(rng, lambda s: 0.1 + 1 / (1 + (s * tau) ** n))


def simulate_resonance(rng):
    f, peak_frequency, zeta = (
        np.linspace(0.02, 3, 150),
        rng.uniform(0.5, 2),
        draw_log_uniform(rng, -1.7, -0.5),
    )
    z = 1 / (peak_frequency**2 - f**2 + 2j * zeta * peak_frequency * f)
    return {"f": f * draw_log_uniform(rng, 0, 4), "Z": z * draw_log_uniform(rng, -6, 2)}


# The long form of a complex equation has its parts in the columns re and im.
FORMS = {
    simulate_two_lags: (
        "y(s) = K*exp(-d*s)/((T1*s + 1)*(T2*s + 1))*u(s)",
        "dy/dt = v; dv/dt = (K*u(t - d) - y - (T1 + T2)*v)/(T1*T2); v(0) = 0",
    ),
    simulate_servo: ("y(s) = K/(s*(tau*s + 1))*u(s)", "dy/dt = v; dv/dt = (K*u - v)/tau; v(0) = 0"),
    simulate_inverse_response: (
        "y(s) = (b1*s + b0)/(s^2 + a1*s + a0)*u(s)",
        "dy/dt = x - a1*y + b1*u; dx/dt = b0*u - a0*y; x(0) = a1*y(0)",
    ),
    simulate_third_order: (
        "y''' + a*y'' + b*y' + c*y = g*u",
        "dy/dt = v; dv/dt = w; dw/dt = g*u - a*w - b*v - c*y; v(0) = v0; w(0) = w0",
    ),
    simulate_discrete_filter: (
        "y(z) = (b1*z^2 + b2*z)/(z^3 + a1*z^2 + a2*z + a3)*u(z)",
        "y[k] = b1*u[k-1] + b2*u[k-2] - a1*y[k-1] - a2*y[k-2] - a3*y[k-3]",
    ),
    simulate_pendulum: (
        "d2y/dt2 + c*dy/dt + w^2*sin(y) = 0",
        "dy/dt = v; dv/dt = -c*v - w^2*sin(y); v(0) = v0",
    ),
    simulate_randles: (
        "s = 2j*pi*f; Z = Rs + 1/(s*C + 1/(Rct + W/sqrt(s)))",
        "q = W/sqrt(4*pi*f); n = (Rct + q)^2 + q^2; a = (Rct + q)/n; b = q/n + 2*pi*f*C; "
        "re = Rs + a/(a^2 + b^2); im = -b/(a^2 + b^2)",
    ),
    simulate_two_arcs: (
        "Z = R0 + R1/(1 + 2j*pi*f*R1*C1) + R2/(1 + 2j*pi*f*R2*C2)",
        "a = 2*pi*f*R1*C1; b = 2*pi*f*R2*C2; re = R0 + R1/(1 + a^2) + R2/(1 + b^2); "
        "im = -R1*a/(1 + a^2) - R2*b/(1 + b^2)",
    ),
    simulate_cole_cole: (
        "Z = high + step/(1 + (2j*pi*f*tau)^n)",
        "p = (2*pi*f*tau)^n; a = 1 + p*cos(n*pi/2); b = p*sin(n*pi/2); "
        "re = high + step*a/(a^2 + b^2); im = -step*b/(a^2 + b^2)",
    ),
    simulate_resonance: (
        "w = 2*pi*f; Z = 1/(k - m*w^2 + 1j*c*w)",
        "w = 2*pi*f; a = k - m*w^2; re = a/(a^2 + (c*w)^2); im = -c*w/(a^2 + (c*w)^2)",
    ),
}


def add_noise(rng, data):
    """Return `data` with noise of 1% of its standard deviation, and the noise's mean square."""
    name = "Z" if "Z" in data else "y"
    noise_std, row_count = 0.01 * np.std(data[name]), len(data[name])
    noise = noise_std * rng.normal(size=(2, row_count))
    if name == "Z":
        return data | {"Z": data["Z"] + noise[0] + 1j * noise[1]}, np.mean(noise**2)
    noise[0, : 1 if "t" in data else 3] = 0  # A noisy start would raise every form's loss alike.
    return data | {"y": data["y"] + noise[0]}, np.mean(noise[0] ** 2)


def main(draws=1, seed=0):
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment()
    rows = []
    for index, (simulate, models) in enumerate(FORMS.items()):
        success_counts, no_worse_count, seconds = np.zeros(2, int), 0, np.zeros(2)
        for draw in range(draws):
            rng = np.random.default_rng([seed, index, draw])
            data, noise_loss = add_noise(rng, simulate(rng))
            long_form_data = (
                {"f": data["f"], "re": data["Z"].real, "im": data["Z"].imag}
                if "Z" in data
                else data
            )
            losses = []
            for form_index, (model, form_data) in enumerate(
                zip(models, (data, long_form_data), strict=True)
            ):
                start_time = time.process_time()
                losses.append(gajax.fit(model, form_data, loss="mse").loss)
                seconds[form_index] += (time.process_time() - start_time) / draws
            success_counts += np.array(losses) <= 1.02 * noise_loss
            no_worse_count += losses[0] <= 1.001 * losses[1]
        rows.append(
            [
                simulate.__name__,
                *(f"{n}/{draws}" for n in (*success_counts, no_worse_count)),
                *seconds.round(1),
            ]
        )
    header = ["System", "Textbook", "Long", "No worse", "CPU s, textbook", "CPU s, long"]
    print_table(header, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
