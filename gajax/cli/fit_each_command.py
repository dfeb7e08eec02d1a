"""The command `gajax each`, which fits every data set separately."""

from argparse import Namespace
from contextlib import suppress
from typing import Any

import gajax
from gajax.cli import converters, output
from gajax.cli.error_formatting import format_for_cli

OUTPUT_KINDS = {
    ending: kind for ending, kind in output.FIT_FILES.items() if kind in ("plot", "result")
}
OUTPUT_KINDS |= {".csv": "table of fits"}


def run_fit_each(options: Namespace, input_paths: list[str]) -> None:
    """Run `fit_each`, then print and write the result, even a partial one after Ctrl-C."""
    targets, model = options.out or [], converters.load_model(options.model)
    output.check_targets(targets, OUTPUT_KINDS, input_paths, options.checkpoint)
    # When given paths, `fit_each` confines a read error to that file's data set.
    can_pass_paths = len(options.data) > 1 and not (
        options.column or converters.get_reading_options(options)
    )
    data: Any = options.data if can_pass_paths else converters.read_tables(options)
    settings = converters.get_problem_options(options, data)
    settings |= converters.parse_flags(
        options, "effort seed device progress checkpoint checkpoint_every"
    )
    if options.wide:
        settings["wide"] = converters.parse_named_values(options.wide, "--wide", _parse_wide_value)
    is_single_table = len(data) == 1 and not isinstance(settings.get("columns"), list)
    try:
        fits = gajax.fit_each(model, data[0] if is_single_table else data, **settings)
    except gajax.Interrupted as interrupt:
        non_checkpoint_targets = [
            target
            for target in targets
            if not output.is_same_file(target, options.checkpoint or "")
        ]
        output_fits(
            interrupt.result,
            [*map(output.choose_interrupted_path, non_checkpoint_targets)],
            options.json,
        )
        raise
    output_fits(fits, targets, options.json)


def _parse_wide_value(text: str) -> Any:
    """Return `text` as a list of comma-separated numbers, or unchanged if it is not one."""
    with suppress(ValueError):
        return [float(item) for item in text.split(",")]
    return text


def output_fits(fits: Any, targets: list[str], use_json: bool) -> None:
    """Write `targets`, the saved result first, and print the summary or every fit as JSON."""
    try:
        for target in sorted(
            targets, key=lambda name: output.get_output_kind(name, OUTPUT_KINDS) != "result"
        ):
            match output.get_output_kind(target, OUTPUT_KINDS):
                case "result":
                    fits.save(target)
                case "plot":
                    output.write_figure(fits.plot(output.create_figure()), target)
                case _:
                    fits.to_csv(target)
    except ValueError as error:
        raise ValueError(f"{error}{output.save_fallback_copy(fits)}") from None
    finally:
        print(output.to_json(_to_json_fields(fits)) if use_json else fits)


def _to_json_fields(fits: gajax.Fits) -> dict[str, Any]:
    def to_lists(arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: array.tolist() for name, array in arrays.items()}

    return {
        "params": to_lists(fits.params),
        "stderr": to_lists(fits.stderr),
        **to_lists({"loss": fits.loss, "status": fits.status}),
        **to_lists({} if fits.holdout_loss is None else {"holdout_loss": fits.holdout_loss}),
        "labels": to_lists({axis: x.astype(str) for axis, x in fits.collection.labels.items()}),
        "warnings": [format_for_cli(message, "each") for message in fits.warnings],
    }
