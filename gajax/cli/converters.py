"""Conversion of flag text to the arguments of `gajax.fit` and the other entry points."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

lazy import optax

import gajax
from gajax.cli.input_files import is_model_file, read_text
from gajax.data import Table, load_experiments

# The optimizers that need only a learning rate. A flag cannot select any other optax function.
OPTIMIZERS = (
    *("adabelief", "adagrad", "adam", "adamax", "adamw", "amsgrad", "lion"),
    *("nadam", "radam", "rmsprop", "rprop", "sgd", "yogi"),
)
_LITERALS = {"true": True, "false": False, "none": None, "": None}
_FIXED_POINT = re.compile(r"(U?)Q(\d{1,3})\.(\d{1,3})", re.IGNORECASE)


def parse_flags(options: Namespace, names: str) -> dict[str, Any]:
    """Return the parsed flags among the space-separated `names`, omitting those that are unset."""
    values = {name: getattr(options, name) for name in names.split()}
    return {
        name: _FLAG_PARSERS.get(name, lambda value: value)(value)
        for name, value in values.items()
        if value is not None
    }


def load_model(text: str) -> Any:
    """Return the model that `text` specifies: an equation, its file, or `network,hidden=8,...`."""
    if is_model_file(text):
        text = read_text(Path(text), 'an equation such as "y = a*x", or a file that holds one')
    base_name, *settings = text.split(",")
    return (
        _create_from_settings(gajax.Network, text, settings)
        if base_name.strip() == "network"
        else text
    )


def read_tables(options: Namespace) -> list[Table]:
    """Return a table for each file in `options.data`."""
    if not options.data:
        raise ValueError(
            'The data argument is missing. Specify a file after the model: "y = a*x" run.csv.'
        )
    return [gajax.read(path, **get_reading_options(options)) for path in options.data]


def get_reading_options(options: Namespace) -> dict[str, Any]:
    """Return the options for `gajax.read`."""
    return parse_flags(
        options, "separator decimal header skip date_order encoding sheet table timezone"
    )


def get_simulation_options(options: Namespace, data: Sequence[Table]) -> dict[str, Any]:
    """Return the options that `fit` shares with `simulate`."""
    settings = parse_flags(options, "rows by long dt initial prediction between")
    if options.column:  # In long form, a name such as 1 is no position.
        table = load_experiments(list(data), long=settings.get("long"))[0]
        settings["columns"] = _parse_column_mapping(options.column, table)
    return settings


def get_problem_options(options: Namespace, data: Sequence[Table]) -> dict[str, Any]:
    """Return the options that define a fitting problem."""
    bounds = (
        {"bounds": parse_named_values(options.bound, "--bound", _parse_bound)}
        if options.bound
        else {}
    )
    other_options = parse_flags(
        options, "guess outputs loss loss_scale weights holdout steps stiff start_time"
    )
    return bounds | other_options | get_simulation_options(options, data)


def parse_method(text: str) -> Any:
    """Return the method for `text` such as `ga,generations=200`."""
    base_name, *settings = text.split(",")
    if (name := base_name.strip().lower() or "hybrid") in ("hybrid", "ga"):
        return _create_from_settings(gajax.GA if name == "ga" else gajax.Hybrid, text, settings)
    if name not in (*OPTIMIZERS, "lbfgs"):
        method_names = ", ".join(("hybrid", "ga", "lbfgs", *OPTIMIZERS))
        raise ValueError(f"There is no method {base_name!r}. Specify one of {method_names}.")
    optimizer = optax.lbfgs() if name == "lbfgs" else getattr(optax, name)
    return _create_from_settings(gajax.Gradient, text, settings, optimizer)


def parse_sweep(items: Sequence[str]) -> dict[str, list[Any]]:
    """Return the values of each setting, from `items` such as `mutation=0.01:0.03`."""
    return {
        name: [*map(_parse_scalar, text.split(":"))]
        for name, text in _split_assignments(items, "--sweep")
    }


def _parse_scalar(text: str) -> Any:
    for number_type in (int, float):
        with suppress(ValueError):
            value = number_type(text)
            return int(value) if "e" in text.lower() and value % 1 == 0 and value < 1e16 else value
    return _LITERALS.get(text.strip().lower(), text.strip())


def _create_from_settings(
    cls: Any, text: str, settings: Sequence[str], *positional_arguments: Any
) -> Any:
    """Instantiate `cls` with `settings` such as `bits=12`, `integer` (true) or `hidden=8:8`."""
    field_names = [field.name for field in fields(cls)][len(positional_arguments) :]
    values = {}
    for setting in settings:
        name, separator, value = ("scale=log" if setting.strip() == "log" else setting).partition(
            "="
        )
        if (name := name.strip().replace("-", "_")) not in field_names:
            raise ValueError(
                f"In {text!r}, {name!r} is not a setting. Valid settings: "
                f"{', '.join(field_names)}. Use a period as the decimal separator."
            )
        items = [*map(_parse_scalar, value.split(":"))]
        values[name] = True if not separator else items[0] if len(items) == 1 else items
        if isinstance(getattr(cls, name, None), bool) and not isinstance(values[name], bool):
            raise ValueError(f"In {text!r}, {name} must be true or false.")
    try:
        return cls(*positional_arguments, **values)
    except TypeError as error:
        raise ValueError(f"In {text!r}, a setting is of the wrong type: {error}.") from None


def _parse_bound(text: str) -> Any:
    range_text, *settings = text.split(",")
    if not settings and (fixed_point_match := _FIXED_POINT.fullmatch(range_text.strip())):
        return gajax.FixedPoint(
            int(fixed_point_match[2]), int(fixed_point_match[3]), signed=not fixed_point_match[1]
        )
    try:
        lower, *remaining_limits = (
            float(limit) if limit.strip() else None for limit in range_text.split(":")
        )
        (upper,) = remaining_limits or [float(range_text)]
    except ValueError:
        raise ValueError(
            f"The bounds {text!r} are not LOW:HIGH or one number. For example: --bound a=-1:1."
        ) from None
    if not settings:
        return lower, upper
    param = _create_from_settings(gajax.Param, text, settings, lower, upper)
    if not isinstance(param.accuracy, int | float | None):
        raise ValueError(f"In {text!r}, accuracy must be a number.")
    return param


def parse_named_values(items: Sequence[str], flag: str, parse_value: Any = _parse_scalar) -> Any:
    """Parse `items` as a single value for all names, or as a dict of NAME=VALUE entries."""
    if len(items) == 1 and "=" not in items[0].partition(",")[0]:
        return parse_value(items[0])
    return {name: parse_value(text) for name, text in _split_assignments(items, flag)}


def _split_assignments(items: Sequence[str], flag: str) -> Iterator[tuple[str, str]]:
    for item in items:
        name, separator, value = item.partition("=")
        if not separator:
            raise ValueError(f"{flag} {item} requires the form NAME=VALUE.")
        yield name.strip(), value.strip()


def _parse_column_mapping(items: Sequence[str], table: Table) -> Any:
    """Return the `columns` mapping, or one per experiment if a name has several columns."""
    columns_by_name: dict[str, list[str | int]] = {}
    for name, column in _split_assignments(items, "--column"):
        is_position = column.isdecimal() and column not in table.names
        columns_by_name.setdefault(name, []).append(int(column) if is_position else column)
    experiment_count = max(map(len, columns_by_name.values()))
    if any(len(columns) not in (1, experiment_count) for columns in columns_by_name.values()):
        raise ValueError(
            f"--column must specify each name once, or {experiment_count} times (once per "
            "experiment)."
        )
    mappings = [
        {name: columns[i % len(columns)] for name, columns in columns_by_name.items()}
        for i in range(experiment_count)
    ]
    return mappings if experiment_count > 1 else mappings[0]


def _parse_integers(text: str, flag: str, example: str, allowed_lengths: range) -> list[int | None]:
    with suppress(ValueError):
        numbers = [
            int(field_text) if field_text.strip() else None for field_text in text.split(":")
        ]
        if len(numbers) in allowed_lengths and (flag == "--rows" or None not in numbers):
            return numbers
    raise ValueError(f"{flag} {text} requires integers, as in {flag} {example}.")


def _parse_seeds(text: str) -> Any:
    numbers: Any = _parse_integers(text, "--seeds", "8, or 8:16", range(1, 3))
    return numbers[0] if len(numbers) == 1 else range(*numbers)


_FLAG_PARSERS: dict[str, Any] = {
    "method": parse_method,
    "seeds": _parse_seeds,
    "rows": lambda text: slice(*_parse_integers(text, "--rows", "100:500", range(2, 4))),
    "long": lambda text: tuple(name.strip() for name in text.split(",")),
    "outputs": lambda text: [name.strip() for name in text.split(",")],
    "weights": lambda items: parse_named_values(items, "--weights"),
    "loss_scale": lambda items: parse_named_values(items, "--loss-scale"),
    "guess": lambda items: {
        name: _parse_scalar(text) for name, text in _split_assignments(items, "--guess")
    },
    "start_time": _parse_scalar,
    "sweep": parse_sweep,
    "sheet": lambda text: int(text) if text.isdecimal() else text,
    "separator": lambda text: "\t" if text in (r"\t", "tab") else text,
}
