"""`Gradient` compared with reference optax loops: pytrees, batches, windows and validation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gajax
from gajax.methods.gradient.batches import Batches

RNG = np.random.default_rng(0)
X = RNG.normal(size=(48, 2))
Y = np.sin(X.sum(axis=1)) + RNG.normal(0, 0.1, 48)
DATA = {"a": X[:, 0], "b": X[:, 1], "y": Y}
NETWORK = gajax.Network(hidden=3, standardize=False)
WEIGHTS = {"w1": (2, 3), "b1": (3,), "w2": (3, 1), "b2": (1,)}
WEIGHTS = {name: RNG.normal(0, 0.5, shape) for name, shape in WEIGHTS.items()}


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


def create_mlp(key):
    return eqx.nn.MLP(2, "scalar", 3, 2, jnp.tanh, key=key)


def to_model(module):
    return gajax.Model(lambda net, s, row: (s, net(jnp.stack([row["a"], row["b"]]))), module)


def compute_network_loss(w, rows):
    predicted = jnp.tanh(X[rows] @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"]
    return jnp.mean((predicted[:, 0] - Y[rows]) ** 2)


def compute_module_loss(net, rows):
    return jnp.mean((jax.vmap(net)(X[rows]) - Y[rows]) ** 2)


def run_reference_loop(optimizer, loss, params, batches):
    """Return the parameters before each batch and after the last batch."""
    state, trajectory = optimizer.init(eqx.filter(params, eqx.is_array)), [params]
    update = eqx.filter_jit(optimizer.update)
    for batch in batches:
        gradients = eqx.filter_grad(loss)(trajectory[-1], batch)
        updates, state = update(gradients, state, eqx.filter(trajectory[-1], eqx.is_array))
        trajectory.append(eqx.apply_updates(trajectory[-1], updates))
    return trajectory


def assert_trees_close(actual, expected, tolerance=1e-9):
    arrays = (jax.tree.leaves(eqx.filter(tree, eqx.is_array)) for tree in (actual, expected))
    for actual_leaf, expected_leaf in zip(*arrays, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=tolerance)


def create_adamw(rate):
    return optax.adamw(rate, weight_decay=5, mask=lambda t: jax.tree.map(lambda a: a.ndim > 1, t))


@pytest.mark.parametrize("optimizer", [create_adamw, optax.contrib.muon])
@pytest.mark.slow
def test_optax_receives_network_arrays(optimizer):
    trajectory = run_reference_loop(
        optimizer(0.01), compute_network_loss, WEIGHTS, [np.arange(48)] * 5
    )
    method = gajax.Gradient(optimizer, 0.01, steps=6, start=WEIGHTS)
    fit = gajax.fit(NETWORK, DATA, method=method, seeds=1)
    losses = [compute_network_loss(weights, np.arange(48)) for weights in trajectory]
    np.testing.assert_allclose(fit.best.history.losses, losses, rtol=1e-6)
    assert_trees_close(NETWORK.arrays(fit.params), trajectory[-1], 1e-6)


@pytest.mark.slow
def test_module_training_matches_optax_on_same_batches():
    module = create_mlp(jax.random.key(1))
    batches = np.arange(10 * 10).reshape(10, 10) % 48
    trajectory = run_reference_loop(create_adamw(0.01), compute_module_loss, module, batches)
    method = gajax.Gradient(create_adamw, 0.01, steps=11, start=module, batch=10, shuffle=False)
    fit = gajax.fit(to_model(module), DATA, method=method, seeds=1)
    assert_trees_close(to_model(module).tree(fit.params), trajectory[-1])
    assert fit.loss == pytest.approx(compute_module_loss(trajectory[-1], np.arange(48)))
    assert fit.best.evaluations == int(1 + 11 * 3 * 10 / 48 + 2)  # A start, batches, two checks.


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-9), ("float32", 1e-5)])
@pytest.mark.slow
def test_each_seed_matches_optax_with_per_seed_shuffle(precision, tolerance):
    method = gajax.Gradient(optax.adam, 0.01, steps=9, start=WEIGHTS, batch=16, precision=precision)
    fit = gajax.fit(NETWORK, DATA, method=method, seeds=3)
    for run in fit.runs:
        key = np.random.SeedSequence(0, spawn_key=(run.index,)).generate_state(2)
        indices = Batches(16, 1, False, True).select_windows(key[:, None], jnp.arange(8), 48)
        trajectory = run_reference_loop(
            optax.adam(0.01), compute_network_loss, WEIGHTS, np.transpose(indices)
        )
        assert_trees_close(NETWORK.arrays(run.params), trajectory[-1], tolerance)
        assert run.loss == pytest.approx(
            compute_network_loss(NETWORK.arrays(run.params), np.arange(48))
        )
    assert len({run.loss for run in fit.runs}) == 3


def test_each_epoch_is_an_independent_permutation_of_rows():
    indices = Batches(7, 1, False, True).select_windows(np.uint32([[1], [2]]), jnp.arange(4000), 20)
    epochs = np.transpose(indices).reshape(-1, 20)
    assert (np.sort(epochs) == np.arange(20)).all()
    assert np.bincount(epochs[:, 0]).min() > 40  # 70 are expected.
    assert np.bincount((epochs[:, 1] - epochs[:, 0]) % 20)[1:].min() > 40


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_windows_carry_state_but_truncate_gradient():
    u, y = X[:, 0], Y

    def create_state(p, _):
        return {"level": p["first"], "pole": jnp.tanh(p["pole"])}  # The pole is computed once.

    def step(p, state, row):
        filter_state = state["pole"] * state["level"] + row["u"]
        return state | {"level": filter_state}, filter_state

    def compute_loss(p, windows, initial_states):
        total_loss, final_states = 0.0, []
        for window, initial_state in zip(windows, initial_states, strict=True):
            initial_state = p["first"] if window == 0 or initial_state is None else initial_state
            for k in range(10 * window, min(10 * window + 10, 48)):
                initial_state = jnp.tanh(p["pole"]) * initial_state + u[k]
                total_loss += (initial_state - y[k]) ** 2
            final_states.append(initial_state)
        return total_loss / 48 * 5 / 2, final_states

    initial_params = params = {"first": 2.0, "pole": 0.8}
    initial_states = [None, None]
    for n in range(6):
        gradients, initial_states = jax.grad(compute_loss, has_aux=True)(
            params, [n % 5, (n + 2) % 5], initial_states
        )
        params = {name: float(params[name] - 0.02 * gradients[name]) for name in params}
    settings = {"start": initial_params, "batch": 2, "window": 10, "shuffle": False}
    method = gajax.Gradient(optax.sgd, 0.02, steps=7, **settings)
    model = gajax.Model(step, list(initial_params), state=create_state)
    assert gajax.fit(model, {"u": u, "y": y}, method=method, seeds=1).params == pytest.approx(
        params
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("y[k] = a*y[k-1] + b*u[k-1]", {"batch": 4, "window": 16}),
        ("y[k] = a*y[k-1] + b*u[k-1]", {"batch": 1}),
        ("dy/dt = log(a)*y - log(a)*b/(1 - a)*u", {"window": 32}),
    ],
)
def test_batched_ragged_experiments_recover_parameters(model, settings):
    def create_experiment(rows):
        u, y = RNG.normal(size=rows), np.zeros(rows)
        for k in range(1, rows):
            y[k] = 0.7 * y[k - 1] + 0.5 * u[k - 1]
        return {"t": np.arange(rows), "u": u, "y": y}

    method = gajax.Gradient(optax.adam, 0.02, steps=800, **settings)
    fit = gajax.fit(
        model,
        [create_experiment(70), create_experiment(45)],
        bounds=(0.1, 0.9),
        method=method,
        seeds=1,
    )
    assert fit.params == pytest.approx({"a": 0.7, "b": 0.5}, abs=1e-3)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_validation_rows_select_step_and_rate_and_holdout_is_unused():
    rates, rows, validation_rows = (0.003, 0.3), np.arange(9), np.arange(9, 36)
    trajectories = [
        run_reference_loop(optax.adam(rate), compute_network_loss, WEIGHTS, [rows] * 39)
        for rate in rates
    ]
    losses = np.array(
        [
            [compute_network_loss(w, validation_rows) for w in trajectory]
            for trajectory in trajectories
        ]
    )
    rate, step = np.unravel_index(losses.argmin(), losses.shape)
    assert 0 < step < 39
    method = gajax.Gradient(optax.adam, rates, steps=40, start=WEIGHTS, validation=0.75)
    for outlier in (0, 100):
        data = DATA | {"y": Y + outlier * (np.arange(48) >= 36)}
        fit = gajax.fit(NETWORK, data, holdout=0.25, method=method, seeds=1)
        assert_trees_close(NETWORK.arrays(fit.params), trajectories[rate][step])
        assert fit.loss == pytest.approx(
            compute_network_loss(trajectories[rate][step], np.arange(36))
        )
    long_method = gajax.Gradient(optax.adam, rates, start=WEIGHTS, validation=0.75, steps=10**6)
    early_stopped_run = gajax.fit(NETWORK, DATA, holdout=0.25, method=long_method, seeds=1).best
    assert early_stopped_run.stop_reason == "the validation loss stopped falling"
    assert early_stopped_run.steps < 5000


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_initializer_gives_each_seed_a_different_start():
    import flax.linen as nn

    dense, initial_params = nn.Dense(1), []

    def initialize(key):
        initial_params.append(dense.init(key, X[0]))
        return initial_params[-1]

    step = lambda p, s, row: (s, dense.apply(p, jnp.stack([row["a"], row["b"]])))
    model = gajax.Model(step, dense.init(jax.random.key(0), X[0]))
    method = gajax.Gradient(optax.adam, 0.1, steps=1, start=initialize)
    runs = gajax.fit(model, DATA, method=method, seeds=2).runs
    for run, start in zip(runs, initial_params[-2:], strict=True):
        assert_trees_close(model.tree(run.params), start)
    assert runs[0].params != runs[1].params


@pytest.mark.slow
def test_start_anywhere_samples_full_bounds():
    method = gajax.Gradient(optax.adam, 0.01, steps=1, start="anywhere")
    runs = gajax.fit(NETWORK, DATA, bounds=(-32, 32), method=method, seeds=8).runs
    assert np.median(np.abs([list(run.params.values()) for run in runs])) > 8


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("y[k] = p*y[k-1] + a[k]", {"batch": 8}, "Pass window="),
        (NETWORK, {"validation": 0.001}, "no sample to validate on"),
        (NETWORK, {"start": {"w1": np.zeros(3)}}, r"shape \(2, 3\)"),
        (NETWORK, {"start": lambda key: None}, "start must be"),
        (NETWORK, {"precision": "float16"}, "precision must"),
    ],
)
def test_invalid_settings_raise(model, settings, message):
    with pytest.raises(ValueError, match=message):
        gajax.fit(model, DATA, method=gajax.Gradient(optax.adam, **settings))
