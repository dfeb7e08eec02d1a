"""`fit` and `minimize`: create the problem, restore any checkpoint, and solve."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from gajax.api.resume import restore_checkpoint
from gajax.methods import Method
from gajax.models.ode.integrators import Integrator
from gajax.objective import FunctionProblem, Setup
from gajax.objective.options import AnyModel
from gajax.parameters import Bounds
from gajax.parameters.spec import Bound
from gajax.pipeline.calibration import get_automatic_options
from gajax.pipeline.context import FitContext, emit_warnings, read_problem
from gajax.pipeline.solve import solve_problem
from gajax.result.fit import Fit
from gajax.storage.atomic import AnyPath
from gajax.storage.checkpoint import CHECKPOINT_SECONDS, lock_checkpoint


def fit(
    model: AnyModel,
    data: Any,
    *,
    bounds: Bounds = None,
    guess: Mapping[str, float] | None = None,
    columns: Mapping[str, str | int] | Sequence[Mapping[str, str | int]] | None = None,
    outputs: Sequence[str] | None = None,
    rows: slice | None = None,
    by: str | None = None,
    long: tuple[str, str] | None = None,
    dt: float | None = None,
    initial: Literal["measured", "rest", "fitted"] = "measured",
    prediction: Literal["free_run", "one_step", "filtered"] = "free_run",
    between: Literal["hold", "linear"] = "hold",
    steps: int | None = None,
    stiff: bool | None = None,
    integrator: Integrator | None = None,
    start_time: float | Literal["first_row"] | None = None,
    loss: str | Callable[[Any, Any], Any] | None = None,
    loss_scale: float | Mapping[str, float] | None = None,
    weights: Any = None,
    holdout: float | None = None,
    method: Method | None = None,
    seeds: int | range = 8,
    seed: int = 0,
    device: Any = None,
    progress: bool | None = None,
    checkpoint: AnyPath | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
) -> Fit:
    """Find the parameters with which a model best reproduces the data.

    Args:
        model: An equation such as "y[k] = a*y[k-1] + b*u[k-1]", or a `Model`.
        data: A path, DataFrame or dict of arrays. A list is several experiments.
        bounds: For each name a pair (lower, upper), a number that fixes it, a `Param` or a
            `FixedPoint`. One such value in place of the dict serves every parameter.
        guess: Initial values of some parameters. They are added starts, not constraints.
        columns: The column that each of the model's names stands for, where they differ.
        outputs: The names to score. By default, each left side that is a column.
        rows: The rows of each experiment to score. Earlier doses and inputs still act.
        by: A column whose values split the data into experiments.
        long: For data with one row to a measurement, the column that names its output and the
            column of its value.
        dt: The sample spacing, for a model that uses `t` on data with no time column.
        initial: "measured" takes the outputs' past from the first rows, which are not scored.
            "rest" starts from zero before the first row, as the paper does. "fitted" fits the
            start of each of an ODE's outputs, in each experiment.
        prediction: "free_run" feeds the model its own past outputs; "one_step", the measured ones.
            "filtered" corrects every state from each innovation, by fitted observer gains.
        between: What an ODE's inputs do between samples.
        steps: An ODE's integration steps to a sample. By default, enough for an accurate fit.
        stiff: Whether to integrate with the stiff method. By default, if that is needed.
        integrator: An `Integrator` of your own, in place of those.
        start_time: When an ODE's starting values hold. By default at 0 if they are written out and
            the data begins soon after, and else at the first row. For any model, "first_row" is
            the first row that `rows` selects.
        loss: "mse", "mae", "huber", "cauchy", "relative", "cross_entropy", or a JAX function
            `(predicted, measured)` of one sample. By default it is "mse", unless the equation has
            a ~ line or the data clearly indicate another noise model.
        loss_scale: The residual at which "huber" and "cauchy" stop being quadratic, or one for
            each output. By default it comes from the residuals of a first fit.
        weights: A number, a column's name or an array with a weight for each row; a dict of those
            by output; or "balanced", which makes outputs of any size count alike.
        holdout: The final fraction of each experiment, which is scored separately and not fitted.
        method: How to search. The default is `Hybrid()`.
        seeds: The number of independent runs, or a range of their numbers.
        seed: With a run's number, it fixes every random draw.
        device: "cpu", "gpu", "tpu", "interpreter" (the GPU's programs, on the CPU) or a
            `jax.Device`. By default it is chosen by the amount of work.
        progress: Whether to show a bar. By default, only on a terminal.
        checkpoint: A file that is kept up to date with the search, and ends as its saved result.
            If it exists, the search resumes from it.
        checkpoint_every: The seconds between its updates.

    Raises:
        ValueError: For invalid input, or if no candidate has a finite loss.
        Interrupted: On Ctrl-C. Its `result` holds the best so far.
    """
    setup = Setup(
        model=model,
        bounds=bounds,
        guess=guess,
        columns=columns,
        outputs=outputs,
        rows=rows,
        by=by,
        long=long,
        dt=dt,
        initial=initial,
        prediction=prediction,
        between=between,
        steps=steps,
        stiff=stiff,
        integrator=integrator,
        start_time=start_time,
        loss=loss,
        loss_scale=loss_scale,
        weights=weights,
        holdout=holdout,
    )
    context = FitContext.from_problem(
        read_problem(setup, data), method, seeds, seed, get_automatic_options(setup)
    )
    with lock_checkpoint(checkpoint, checkpoint_every) as checkpoint_file:
        return emit_warnings(
            solve_problem(
                restore_checkpoint(checkpoint_file, context.set_device(device)),
                progress,
                checkpoint_file,
            )
        )


def minimize(
    function: Callable[[dict[str, Any]], Any],
    bounds: Mapping[str, Bound],
    *,
    method: Method | None = None,
    seeds: int | range = 8,
    seed: int = 0,
    device: Any = None,
    progress: bool | None = None,
    checkpoint: AnyPath | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
) -> Fit:
    """Minimize `function`, which takes a dict of parameters and may use JAX or NumPy.

    `bounds` names every parameter. None leaves one unbounded, and a `Param` with a `shape` makes
    an array. The other arguments are as for `fit`.
    """
    problem = FunctionProblem(function, bounds)
    context = FitContext.from_problem(problem, method, seeds, seed)
    with (
        problem.configure_callbacks(),
        lock_checkpoint(checkpoint, checkpoint_every) as checkpoint_file,
    ):
        return emit_warnings(
            solve_problem(
                restore_checkpoint(checkpoint_file, context.set_device(device)),
                progress,
                checkpoint_file,
            )
        )
