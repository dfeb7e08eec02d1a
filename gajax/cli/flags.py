"""Each command's operands and flags. A function's docstring is its heading in `--help`."""

from argparse import BooleanOptionalAction
from collections.abc import Callable
from typing import Any

AddArgument = Callable[..., Any]


def _add_model_and_data(add: AddArgument) -> None:
    add(
        "model",
        metavar="MODEL",
        help="an equation in quotes or in a file, a run in .toml, or a PEtab problem in .yaml",
    )
    add("data", nargs="*", default=[], metavar="DATA", help="a data file for each experiment")


def _add_petab_operand(add: AddArgument) -> None:
    add("problem", metavar="PROBLEM", help="a PEtab problem's .yaml file")


def _add_output_directory_flag(add: AddArgument) -> None:
    """output"""
    add("--out", metavar="DIR", help="write model.txt, data.csv and run.toml, to edit and fit")


def _add_result_operand(add: AddArgument) -> None:
    add("result", metavar="RESULT", help="a saved result or a checkpoint")


def _add_result_and_data(add: AddArgument) -> None:
    _add_result_operand(add)
    add("data", nargs="+", metavar="DATA", help="a data file for each experiment")


def _add_result_operands(add: AddArgument) -> None:
    add("results", nargs="+", metavar="RESULT", help="the saved result of each job")


def _add_data_operands(add: AddArgument) -> None:
    add("data", nargs="+", metavar="DATA", help="a data file")


def _add_reading_flags(add: AddArgument) -> None:
    """reading a file whose layout is unclear"""
    add("--separator", metavar="CHAR", help='between fields; " " is any run of blanks')
    add("--decimal", metavar="CHAR", help='the decimal mark, "." or ","')
    add("--header", action=BooleanOptionalAction, help="whether the first row holds the names")
    add("--skip", type=int, metavar="N", help="lines to ignore at the top")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="for dates like 01/02/03")
    add("--encoding", metavar="NAME", help="if not UTF-8, UTF-16 or Windows-1252")
    add("--sheet", metavar="NAME", help="a workbook's sheet, or its position from 0")
    add("--table", type=int, metavar="N", help="which of several tables in a file, from 0")
    add("--timezone", metavar="ZONE", help="of dates that name none, such as Europe/Berlin")


def _add_simulation_flags(add: AddArgument) -> None:
    """data and simulation"""
    add(
        "--column",
        action="append",
        metavar="NAME=COLUMN",
        help="the column, or position from 0, that a name stands for; "
        "give a name twice for experiments side by side",
    )
    add("--rows", metavar="FIRST:END", help="the rows to score, such as 100:")
    add("--by", metavar="COLUMN", help="one experiment for each value in this column")
    add(
        "--long", metavar="NAMES,VALUES", help="the two columns of data with a row to a measurement"
    )
    add("--dt", type=float, help="the sample spacing, if there is no time column")
    add(
        "--initial",
        choices=["measured", "rest", "fitted"],
        help="start from the first rows, from zero, or fit an ODE's starts",
    )
    add(
        "--prediction",
        choices=["free_run", "one_step", "filtered"],
        help="feed back own or measured outputs, or correct every state from them",
    )
    add("--between", choices=["hold", "linear"], help="an ODE's inputs between samples")


def _add_problem_flags(add: AddArgument) -> None:
    """parameters and loss"""
    add(
        "--bound",
        action="append",
        metavar="NAME=LOW:HIGH",
        help="also a=0: (open), a=0.5 (fixed), a=1e-3:1e3,log, n=1:9,integer, "
        "a=:,per_experiment, a=0:1,bits=12, a=Q6.7; --bound=-1:1 serves every parameter",
    )
    add("--guess", action="append", metavar="NAME=VALUE", help="an extra start for the search")
    add("--outputs", metavar="NAME,...", help="what to score; by default, left sides with a column")
    add("--loss", metavar="NAME", help="mse, relative, mae, huber, cauchy or cross_entropy")
    add("--loss-scale", action="append", metavar="[OUTPUT=]SIZE", help="of huber and cauchy")
    add("--weights", action="append", metavar="[OUTPUT=]W", help="a number, a column or balanced")
    add("--holdout", type=float, metavar="FRACTION", help="hold out the last rows, such as 0.3")
    add("--steps", type=int, metavar="N", help="an ODE's integration steps to a sample")
    add("--start-time", metavar="T", help="when an ODE's starting values hold, or first_row")
    add("--stiff", action=BooleanOptionalAction, help="integrate with the stiff method")


def _add_method_flag(add: AddArgument, **options: Any) -> None:
    kinds = "hybrid, ga, lbfgs or an optax optimiser such as adam"
    add("--method", help=f"{kinds}; settings follow, as in ga,generations=200", **options)


def _add_execution_flags(add: AddArgument) -> None:
    add("--device", metavar="KIND", help="cpu, gpu or tpu")
    add("--progress", action=BooleanOptionalAction, help="show a bar; by default, on a terminal")


def _add_seed_flags(add: AddArgument, default_seed_count: int) -> None:
    add(
        "--seeds",
        metavar="N",
        help=f"independent runs (default {default_seed_count}), or a range such as 8:16",
    )
    add("--seed", type=int, metavar="N", help="fixes every random draw (default 0)")
    _add_execution_flags(add)


def _add_search_flags(add: AddArgument) -> None:
    """search"""
    _add_method_flag(add)
    _add_seed_flags(add, 8)


def _add_dataset_flags(add: AddArgument) -> None:
    """data sets: a file each, or a table with --by or --wide"""
    add(
        "--wide",
        action="append",
        metavar="NAME=FIRST:LAST",
        help="for one data set per row, the columns of a quantity's samples; "
        "also x=1,2,4 for an input that all share, or x=header",
    )
    add("--effort", type=int, metavar="N", help="search N times as long")
    add("--seed", type=int, metavar="N", help="fixes every random draw (default 0)")
    _add_execution_flags(add)


def _add_discovery_flags(add: AddArgument) -> None:
    """search"""
    add("--seed", type=int, metavar="N", help="fixes every random draw (default 0)")
    add("--progress", action=BooleanOptionalAction, help="count rounds; by default, on a terminal")


def _add_comparison_flags(add: AddArgument) -> None:
    """comparison"""
    _add_method_flag(add, action="append")
    add("--sweep", action="append", metavar="SETTING=A:B:...", help="try each of these values")
    add("--evaluations", type=int, metavar="N", help="each seed's budget")
    add("--seconds", type=float, help="instead, each method's budget for all its seeds")
    add("--success", type=float, metavar="LOSS", help="the loss at which a run succeeds")
    _add_seed_flags(add, 32)


def _add_resume_flags(add: AddArgument) -> None:
    """replacements for saved settings"""
    _add_method_flag(add)
    add("--data", action="append", metavar="FILE", help="compare this with the saved data")
    _add_execution_flags(add)


def _add_checkpoint_flags(add: AddArgument) -> None:
    """checkpoints"""
    add("--checkpoint", metavar="FILE", help="keep the search in this file, and resume from it")
    add("--checkpoint-every", type=float, metavar="SECONDS", help="default 10")


def _add_json_flag(add: AddArgument) -> None:
    """output"""
    add("--json", action=BooleanOptionalAction, help="print one JSON object")


def _create_output_group(formats: str) -> Callable[[AddArgument], None]:
    def add_flags(add: AddArgument) -> None:
        """output"""
        _add_json_flag(add)
        add("--out", action="append", metavar="FILE", help=f"write {formats}; may be repeated")

    return add_flags


def _add_report_flags(add: AddArgument) -> None:
    """more of the result"""
    add("--derive", action="append", metavar="EXPR", help='such as "log(2)/r", with its error')
    add("--plot", choices=["fit", "search", "bode", "nyquist"], help="what a plot's file shows")


def _add_prediction_flags(add: AddArgument) -> None:
    """predictions"""
    add("--warmup", type=int, metavar="N", help="refit the starting values on the first N rows")
    add("--interval", choices=["confidence", "prediction"], help="add y_lower and y_upper")
    add("--level", type=float, help="of the interval (default 0.95)")
    add("--hidden", action=BooleanOptionalAction, help="add the hidden quantities")
    add("--out", metavar="FILE", help="write a .wav, or else CSV, and print nothing")
    add("--rate", type=int, metavar="HZ", help="of the WAV; by default, from the data's time")


_RESULT_OUTPUT = _create_output_group(
    ".html, a plot (.png, .pdf, .svg), .csv, .json, or else the result"
)
_TERMS_OUTPUT = _create_output_group(
    "a plot of the sizes, .json, or the best fit as .html, .csv or a result"
)
_EACH_OUTPUT = _create_output_group("a plot (.png, .pdf, .svg), .csv, or else the result")
_COMPARISON_OUTPUT = _create_output_group(
    "a plot (.png, .pdf, .svg), .json, or else the table as CSV"
)

# The first function adds the operands.
FLAGS: dict[str, tuple[Callable[[AddArgument], None], ...]] = {
    "fit": (
        _add_model_and_data,
        _add_problem_flags,
        _add_simulation_flags,
        _add_search_flags,
        _RESULT_OUTPUT,
        _add_report_flags,
        _add_checkpoint_flags,
        _add_reading_flags,
    ),
    "discover": (
        _add_model_and_data,
        _add_problem_flags,
        _add_simulation_flags,
        _add_discovery_flags,
        _TERMS_OUTPUT,
        _add_reading_flags,
    ),
    "each": (
        _add_model_and_data,
        _add_dataset_flags,
        _add_problem_flags,
        _add_simulation_flags,
        _EACH_OUTPUT,
        _add_checkpoint_flags,
        _add_reading_flags,
    ),
    "simulate": (
        _add_result_and_data,
        _add_prediction_flags,
        _add_simulation_flags,
        _add_reading_flags,
    ),
    "compare": (
        _add_model_and_data,
        _add_comparison_flags,
        _add_problem_flags,
        _add_simulation_flags,
        _COMPARISON_OUTPUT,
        _add_reading_flags,
    ),
    "report": (_add_result_operand, _RESULT_OUTPUT, _add_report_flags),
    "resume": (
        _add_result_operand,
        _add_resume_flags,
        _RESULT_OUTPUT,
        _add_checkpoint_flags,
        _add_reading_flags,
    ),
    "replay": (_add_result_operand, _add_resume_flags, _add_json_flag, _add_reading_flags),
    "merge": (_add_result_operands, _RESULT_OUTPUT),
    "translate": (_add_petab_operand, _add_output_directory_flag),
    "columns": (_add_data_operands, _add_json_flag, _add_reading_flags),
}
