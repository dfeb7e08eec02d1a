"""A handler for each command, dispatched by name. Returning None means exit status 0."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import gajax
from gajax.cli import columns_command, converters, output, petab, wav_output
from gajax.cli import fit_each_command as many
from gajax.cli.input_files import is_model_file
lazy from gajax.storage.archive import read_kind


def fit(options: Namespace) -> None:
    """Fit an equation to data."""
    model, data, problem_options = _load_problem(options)
    search_options = converters.parse_flags(
        options, "method seeds seed device progress checkpoint checkpoint_every"
    )
    _run_and_output(options, lambda: gajax.fit(model, data, **problem_options, **search_options))


def translate(options: Namespace) -> None:
    """Show a PEtab problem as an equation, bounds and data."""
    translation = gajax.read_petab(options.problem)
    if options.out:
        print(
            "To fit it: gajax fit "
            f"{shlex.quote(str(petab.write_run_files(translation, options.out)))}"
        )
    else:
        print(translation)


def discover(options: Namespace) -> None:
    """Select an equation's terms from the data."""
    model, data = converters.load_model(options.model), converters.read_tables(options)
    output.check_targets(options.out or [], output.FIT_FILES, _list_input_paths(options))
    settings = converters.get_problem_options(options, data) | converters.parse_flags(
        options, "seed progress"
    )
    discovery = gajax.discover(model, data, **settings)
    output.output_discovery(discovery, options.out or [], options.json)


def each(options: Namespace) -> None:
    """Fit an equation to each of many data sets."""
    many.run_fit_each(options, _list_input_paths(options))


def resume(options: Namespace) -> None:
    """Resume a saved run."""
    resume_options = _get_resume_options(options) | converters.parse_flags(
        options, "checkpoint checkpoint_every"
    )
    _run_and_output(options, lambda: gajax.resume(options.result, **resume_options))


def merge(options: Namespace) -> None:
    """Join the results of several jobs."""
    _run_and_output(options, lambda: gajax.merge(options.results))


def report(options: Namespace) -> None:
    """Show a saved result."""
    if read_kind(options.result) == "fit_each":
        output.check_targets(options.out or [], many.OUTPUT_KINDS, [])
        many.output_fits(gajax.load(options.result), options.out or [], options.json)
    else:
        _run_and_output(options, lambda: gajax.load(options.result))


def replay(options: Namespace) -> int:
    """Rerun a saved result. Return exit status 1 if the bits differ."""
    replay_result = gajax.replay(options.result, **_get_resume_options(options))
    fields = {
        name: getattr(replay_result, name) for name in ("matches", "mismatches", "differences")
    }
    print(output.to_json(fields) if options.json else replay_result)
    return 0 if replay_result else 1


def compare(options: Namespace) -> None:
    """Compare methods on one problem at an equal budget."""
    model, data, problem_options = _load_problem(options)
    methods = {
        text: converters.parse_method(text) for text in options.method or ("hybrid", "ga", "adam")
    }
    comparison_options = converters.parse_flags(
        options, "sweep evaluations seconds success seeds seed device progress"
    )
    output.check_targets(options.out or [], output.COMPARISON_FILES, _list_input_paths(options))
    comparison = gajax.compare(
        model, data, methods=methods, **comparison_options, **problem_options
    )
    output.output_comparison(comparison, options.out or [], options.json)


def simulate(options: Namespace) -> None:
    """Run a fitted model on data."""
    targets = [options.out] if options.out else []
    output.check_targets(
        targets, output.PREDICTION_FILES, [*_list_input_paths(options), options.result]
    )
    result, data = gajax.load(options.result), converters.read_tables(options)
    settings = converters.get_simulation_options(options, data) | converters.parse_flags(
        options, "warmup"
    )
    prediction_options = converters.parse_flags(options, "interval level hidden")
    frame = result.simulate(data, **settings, **prediction_options).select_dtypes(exclude="complex")
    if options.out and options.out.lower().endswith(".wav"):
        sampling_rate = options.rate
        if sampling_rate is None:
            sampling_rate = wav_output.infer_sample_rate(result, data, settings)
        wav_output.write_wav(
            frame[list(result.description.outputs)].to_numpy(), sampling_rate, options.out
        )
    else:
        output.write_table(frame, options.out, index=False)


def columns(options: Namespace) -> None:
    """Print how each data file is parsed."""
    descriptions = [
        columns_command.describe_table(table) for table in converters.read_tables(options)
    ]
    if options.json:
        print(
            output.to_json(descriptions[0] if len(descriptions) == 1 else {"files": descriptions})
        )
    else:
        print("\n\n".join(map(columns_command.format_description, descriptions)))


def _load_problem(options: Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """Return the model, the data, and the problem options that `options` specifies."""
    if petab.is_petab_problem(options.model):
        fit_arguments = petab.load_fit_arguments(options)
        return fit_arguments.pop("model"), fit_arguments.pop("data"), fit_arguments
    model, data = converters.load_model(options.model), converters.read_tables(options)
    return model, data, converters.get_problem_options(options, data)


def _get_resume_options(options: Namespace) -> dict[str, Any]:
    data = {"data": converters.read_tables(options)} if options.data else {}
    return data | converters.parse_flags(options, "method device progress")


def _list_input_paths(options: Namespace) -> list[str]:
    """Return the paths of the command's input files, which no output may overwrite."""
    option_values = vars(options)
    paths = [option_values.get("run_file"), *(option_values.get("data") or [])]
    if "model" in option_values and is_model_file(options.model):
        paths.append(options.model)
    return [str(path) for path in paths if path]


def _run_and_output(options: Namespace, compute_fit: Callable[[], gajax.Fit]) -> None:
    """Call `compute_fit`, then print and write its result, even a partial one after Ctrl-C."""
    targets, checkpoint = options.out or [], getattr(options, "checkpoint", None)
    output.check_targets(targets, output.FIT_FILES, _list_input_paths(options), checkpoint)
    try:
        result = compute_fit()
    except gajax.Interrupted as interrupt:
        non_checkpoint_targets = [
            target for target in targets if not output.is_same_file(target, checkpoint or "")
        ]
        targets = [*map(output.choose_interrupted_path, non_checkpoint_targets)]
        output.output_fit(interrupt.result, targets, options)
        result_targets = (
            target
            for target in targets
            if output.get_output_kind(target, output.FIT_FILES) == "result"
        )
        if path := checkpoint or next(result_targets, None):
            print(f"To continue: gajax resume {shlex.quote(path)}", file=sys.stderr)
        raise
    output.output_fit(result, targets, options)
