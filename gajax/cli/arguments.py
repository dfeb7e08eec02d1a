"""The commands, and the parsing of their arguments. It loads neither JAX nor NumPy."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import gajax
from gajax.cli.flags import FLAGS
from gajax.cli.input_files import read_run_file

_ARX = '"y[k] = a*y[k-1] + b*u[k-1]"'
_COMMANDS = {
    "fit": (
        "fit an equation to data",
        'gajax fit "y = a*exp(-r*t)" decay.csv',
        f'gajax fit {_ARX} run.csv --bound a=-1:1 --column u="Heater 1"',
        "gajax fit model.txt run.csv --method ga,generations=200 --seeds 8:16 --out 1.gajax",
        "gajax fit run.toml --checkpoint run.gajax",
        "gajax fit petab/problem.yaml --bound k1=0.3",
    ),
    "discover": (
        "choose an equation's terms",
        'gajax discover "y[k] = terms(y[k-1], y[k-2], u[k-1], degree=2)" run.csv',
        'gajax discover "dx/dt = terms(x, u, degree=3)" a.csv b.csv --out best.gajax',
    ),
    "each": (
        "fit an equation to each of many data sets",
        'gajax each "y = a*exp(-r*t)" plate.csv --by well --out fits.csv',
        'gajax each "y = top/(1 + x/half)" screen.csv --wide y=D1:D4 --wide x=1,3,10,30 --by drug',
    ),
    "simulate": (
        "run a fitted model on data",
        "gajax simulate run.gajax other.csv --warmup 20 --out predicted.csv",
        "gajax simulate note.gajax note.wav --out synthetic.wav",
    ),
    "compare": (
        "compare methods at an equal budget",
        f"gajax compare {_ARX} run.csv --method ga --method adam",
    ),
    "report": ("show a saved result", "gajax report run.gajax --out run.html"),
    "resume": (
        "continue an interrupted run",
        "gajax resume run.gajax",
        "gajax resume run.gajax --method ga,generations=5000 --out longer.gajax",
    ),
    "replay": ("run a saved result again, and compare the bits", "gajax replay run.gajax"),
    "merge": ("join the results of ranges of seeds", "gajax merge 0.gajax 1.gajax --out all.gajax"),
    "translate": (
        "show a PEtab problem as an equation, or write it out to edit",
        "gajax translate problem.yaml",
        "gajax translate problem.yaml --out edited",
    ),
    "columns": ("show how a data file is read", 'gajax columns run.csv --decimal ","'),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter_class = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=formatter_class, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Return the options of one command. Flags override the values in a TOML run file."""
    parser, command_parsers = create_parsers()
    if not arguments or arguments[0] not in command_parsers:
        parser.parse_args(arguments or ["--help"])
    name, *command_arguments = arguments
    command_parser = command_parsers[name]
    options = command_parser.parse_intermixed_args(command_arguments)
    if getattr(options, "model", "").lower().endswith(".toml"):
        file = Path(options.model)
        model, data, flags = read_run_file(file)
        try:
            command_parser.parse_intermixed_args([*flags, "--", model])
        except ValueError as error:
            raise ValueError(f"In {file}, where each key corresponds to a flag: {error}") from None
        flag_options, options = (
            options,
            command_parser.parse_intermixed_args([*flags, *command_arguments]),
        )
        for option_name in (
            "column",
            "guess",
            "method",
            "out",
            "weights",
            "loss_scale",
        ):  # Repeatable flags would otherwise accumulate.
            if getattr(flag_options, option_name, None):
                setattr(
                    options,
                    option_name,
                    _apply_overrides(
                        getattr(options, option_name), getattr(flag_options, option_name)
                    ),
                )
        options.model, options.data, options.run_file = model, flag_options.data or data, file
    options.command = name
    return options


def _apply_overrides(entries: Any, overrides: Any) -> Any:
    """Return `overrides`, after the NAME=VALUE items of `entries` whose names it does not set."""
    if isinstance(overrides, str) or not all("=" in item.partition(",")[0] for item in overrides):
        return overrides
    names = {item.partition("=")[0] for item in overrides}
    retained_entries = [
        item for item in entries if "=" in item and item.partition("=")[0] not in names
    ]
    return [*retained_entries, *overrides]


def create_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top-level parser, and the parser of each command by name."""
    first_examples = [examples[0] for _, *examples in _COMMANDS.values()]
    parser = _Parser(prog="gajax", description=gajax.__doc__, epilog=_format_epilog(first_examples))
    parser.add_argument("--version", action="version", version=gajax.__version__)
    add_parser = parser.add_subparsers(required=True, metavar="COMMAND").add_parser
    command_parsers: dict[str, argparse.ArgumentParser] = {}
    for name, (summary, *examples) in _COMMANDS.items():
        add_operands, *groups = FLAGS[name]
        command_parser = command_parsers[name] = add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_format_epilog(examples),
        )
        add_operands(command_parser.add_argument)
        command_parser.usage = (
            command_parser.format_usage().removeprefix("usage: ").replace("[-h]", "[options]")
        )
        for add_flags in groups:
            add_flags(command_parser.add_argument_group(add_flags.__doc__).add_argument)
    return parser, command_parsers


def _format_epilog(examples: Sequence[str]) -> str:
    return "\n  ".join(["examples:", *examples])
