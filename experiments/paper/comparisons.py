"""Example 4.2, and the GA against gradient training of the same networks."""

from dataclasses import replace
from functools import partial

import jax
import optax

import gajax
from experiments import systems
from experiments.paper import filters, signals, tasks
from experiments.paper.common import GENE, create_panels, draw_reference_line, summarize_comparison

# The mean loss over logistic units has a tiny gradient.
SGD_RATES = (0.3, 1, 3, 10, 30, 100, 300, 1000)
METHODS = {
    "GA2": gajax.GA(),
    "SGD": gajax.Gradient(optax.sgd, SGD_RATES),
    "Adam": gajax.Gradient(optax.adam),
    "L-BFGS": gajax.Gradient(optax.lbfgs()),
}


def select_methods(*names):
    return {name: METHODS[name] for name in names}


RUGGED_METHODS = select_methods("GA2", "Adam", "L-BFGS") | {
    "L-BFGS once": gajax.Gradient(optax.lbfgs(), restarts=False),
}


def run_comparisons(settings, cases, genes=None):
    """Return results and a figure for `cases`, given as {title: (network, task, methods)}."""
    budget = {key: getattr(settings, key, None) for key in ("evaluations", "seconds")}
    figure, axes_row = create_panels(*cases)
    results = {}
    for axes, (title, (model, task, methods)) in zip(axes_row, cases.items(), strict=True):
        comparison = gajax.compare(
            model,
            task.data,
            bounds=(genes or {}).get(title, GENE),
            holdout=tasks.HOLDOUT_FRACTION,
            methods=methods,
            success=tasks.create_success_test(model, task),
            seeds=settings.seeds,
            **budget,
        )
        results[title] = summarize_comparison(comparison)
        comparison.plot(axes).label_outer()
        draw_reference_line(axes, tasks.NOISE**2 / 3, None)
        axes.set_ylim(2.5e-3, 0.5)
    return results, figure


def run_rotation_study(settings):
    """Reproduce Fig. 4, and compare the GA with gradient training."""
    cases = {
        "feed-forward, 24 parameters": (tasks.FEED_FORWARD, tasks.create_rotation_task(), METHODS),
        "recurrent, 19 parameters": (tasks.RECURRENT, tasks.create_rotation_task(), METHODS),
    }
    return run_comparisons(settings, cases)


def run_initialization_study(settings):
    """Swap the initializations: by default, gradient methods start near 0 and the GA within ±32."""
    wide_start_methods = {"Adam": replace(METHODS["Adam"], start="anywhere")}
    wide_start_methods["Adam once"] = replace(wide_start_methods["Adam"], restarts=False)
    cases = {
        "all start anywhere in ±32": (
            tasks.FEED_FORWARD,
            tasks.create_rotation_task(),
            select_methods("GA2") | wide_start_methods,
        ),
        "all stay within ±8": (
            tasks.FEED_FORWARD,
            tasks.create_rotation_task(),
            select_methods("GA2", "Adam"),
        ),
    }
    return run_comparisons(settings, cases, {"all stay within ±8": gajax.FixedPoint(4, 7)})


def run_timed_study(settings):
    """Run the rotation study with equal time budgets. Only this study depends on the machine."""
    return run_rotation_study(settings)


def run_memory_study(settings):
    """Train on a rotation input one bit per row, which a feed-forward network cannot learn."""
    task = tasks.create_serial_rotation_task()
    cases = {
        "recurrent, 15 parameters": (tasks.create_network((), recurrent=True), task, METHODS),
        "feed-forward, 18 parameters": (tasks.FEED_FORWARD, task, select_methods("GA2", "Adam")),
    }
    return run_comparisons(settings, cases)


def apply_straight_through(preactivation):
    """Apply a threshold whose gradient is a sigmoid's: the straight-through estimator."""
    sigmoid = jax.nn.sigmoid(preactivation)
    return (preactivation > 0) + (sigmoid - jax.lax.stop_gradient(sigmoid))


def run_threshold_study(settings):
    """Train on the rotation with threshold units, whose gradient is zero."""
    task = tasks.create_rotation_task()
    cases = {
        "threshold units": (
            tasks.create_network(3, unit="threshold"),
            task,
            select_methods("GA2", "Adam"),
        ),
        "the same, with a sigmoid's slope": (
            tasks.create_network(3, unit=apply_straight_through),
            task,
            select_methods("GA2", "Adam"),
        ),
    }
    return run_comparisons(settings, cases)


def run_local_minima_study(settings):
    """Train on parity with two hidden units, a problem known for its local minima."""
    model = tasks.create_network(2, tasks.OUTPUTS[:1])
    return run_comparisons(
        settings,
        {"parity of 3 bits, 11 parameters": (model, tasks.create_parity_task(), RUGGED_METHODS)},
    )


def compare_on_nonlinear_filter(methods, evaluations, seed_count):
    """Compare `methods` on (4.2) under a Cauchy loss.

    Each seed has its own data set, as the pole makes each a different problem.
    """
    return gajax.compare(
        systems.NONLINEAR,
        partial(systems.simulate_filter_data, systems.step_nonlinear_filter),
        bounds=GENE,
        initial="rest",
        loss="cauchy",
        loss_scale=1.0,
        methods=methods,
        success=filters.is_recovered,
        evaluations=evaluations,
        seeds=seed_count,
    )


def run_multimodal_study(settings):
    """Compare the methods on the paper's (4.6), which has many local minima."""
    budget = {"evaluations": settings.evaluations, "seeds": settings.seeds}
    target_loss = signals.MATCH_THRESHOLD * systems.NOISE_VARIANCE
    comparison = gajax.compare(
        systems.FM_PARALLEL,
        systems.simulate_fm_data(systems.compute_fm_parallel, 0),
        bounds=signals.GENE,
        methods={
            name: replace(method, target=target_loss) for name, method in RUGGED_METHODS.items()
        },
        success=target_loss,
        **budget,
    )
    return summarize_comparison(comparison), None


def run_baselines_study(settings):
    """Compare GA2 with evosax's algorithms and Adam, each with its default initialization."""
    from evosax import algorithms

    open_es = partial(
        algorithms.Open_ES, optimizer=optax.adam(0.1), std_schedule=optax.constant_schedule(0.1)
    )
    methods = select_methods("GA2") | {
        "CMA-ES": gajax.AskTell(algorithms.CMA_ES, restart_after=30),
        "DE": gajax.AskTell(algorithms.DifferentialEvolution, restart_after=100),
        "OpenES": gajax.AskTell(open_es, restart_after=100),
    }
    methods |= select_methods("Adam")
    task = tasks.create_rotation_task()
    networks = {"feed-forward": tasks.FEED_FORWARD, "recurrent": tasks.RECURRENT}
    results, figure = run_comparisons(
        settings, {name: (net, task, methods) for name, net in networks.items()}
    )
    results["(4.1)"] = summarize_comparison(filters.compare_on_linear_filter(methods, settings))
    results["(4.2)"] = summarize_comparison(
        compare_on_nonlinear_filter(methods, settings.evaluations, settings.seeds)
    )
    return results, figure
