"""Reading a model from a text file, and a command's arguments from a TOML run file."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MAX_CHARACTERS = 1_000_000
FLAG_NAMES = {"bounds": "bound", "columns": "column", "methods": "method"}


def is_model_file(model: str) -> bool:
    """Return whether `model` names a file. Every equation has an equals sign or a tilde."""
    is_network = model.partition(",")[0].strip() == "network"
    is_equation = "=" in model or ("~" in model and "(" in model)
    return os.path.isfile(model) or not (is_equation or is_network)


def read_text(path: Path, expected_content: str) -> str:
    """Return the text of a small UTF-8 file. Errors suggest giving `expected_content`."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise ValueError(
            f"Cannot open {str(path)!r}: {error.strerror}. Specify {expected_content}."
        ) from None
    except UnicodeError:
        raise ValueError(f"{str(path)!r} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{str(path)!r} exceeds the file size limit. Specify {expected_content}.")
    return text


def read_run_file(file: Path) -> tuple[str, list[str], list[str]]:
    """Return the model, data paths and flags in `file`. Paths are relative to its directory."""
    try:
        config = tomllib.loads(read_text(file, "a run in TOML"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(
            f"{file} is not valid TOML: {error}. Strings require straight quotes, and a path with "
            "backslashes requires single quotes."
        ) from None

    def resolve_path(path: Any) -> str:
        return str(file.parent / os.path.expanduser(str(path)))

    if not isinstance(model := config.pop("model", None), str):
        raise ValueError(f'{file} requires a line such as model = "y = a*x", above any [table].')
    data = [resolve_path(path) for path in _to_list(config.pop("data", []))]
    config |= {
        key: [*map(resolve_path, _to_list(config[key]))]
        for key in ("out", "checkpoint")
        if key in config
    }
    flags = [flag for key, value in config.items() for flag in _format_flags(key, value)]
    return resolve_path(model) if is_model_file(model) else model, data, flags


def _format_flags(key: str, value: Any) -> Iterator[str]:
    name = FLAG_NAMES.get(key, key).replace("_", "-")
    if isinstance(value, bool):
        yield f"--{name}" if value else f"--no-{name}"
    elif name == "method":
        yield from (f"--method={_format_value(item, 'name')}" for item in _to_list(value))
    elif name == "outputs":
        yield f"--outputs={','.join(map(str, _to_list(value)))}"
    elif name in ("out", "derive"):
        yield from (f"--{name}={item}" for item in _to_list(value))
    elif isinstance(value, dict):
        for entry, entry_value in value.items():
            for item in _to_list(entry_value) if name == "column" else [entry_value]:
                yield f"--{name}={entry}={_format_value(item, 'lower', 'upper')}"
    else:
        yield f"--{name}={_format_value(value)}"


def _format_value(value: Any, *positional_keys: str) -> str:
    """Return `value` in flag syntax: a list as a:b, and a table as positional,setting=value."""
    if isinstance(value, list):
        return ":".join(map(str, value))
    if not isinstance(value, dict):
        return str(value)
    settings = [
        f"{key}={_format_value(item)}" for key, item in value.items() if key not in positional_keys
    ]
    return ",".join([":".join(str(value.get(key, "")) for key in positional_keys), *settings])


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
