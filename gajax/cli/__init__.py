"""The command-line interface: parses the arguments, runs a command, and sets the exit status."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from gajax.cli import cache
from gajax.cli.arguments import parse_arguments
from gajax.cli.error_formatting import format_for_cli

USAGE_ERROR, INTERRUPTED = 2, 130
_DEVICE_FLAGS = "device", "method"  # Without these flags, a new fit stays on the CPU.


def command() -> NoReturn:
    """Run the `gajax` executable. It changes process-wide settings, and exits."""
    # Importing JAX and tracing make many objects and little garbage.
    gc.set_threshold(1_000_000)
    # Cluster schedulers end a job with SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with cache.use_compilation_cache():
        status = main(is_standalone=True)
    gc.freeze()  # Otherwise the garbage collector scans all those objects at exit.
    sys.exit(status)


def main(arguments: Sequence[str] | None = None, is_standalone: bool = False) -> int:
    """Run the command in `arguments`. Return 2 for invalid input, and 130 after Ctrl-C."""
    arguments = sys.argv[1:] if arguments is None else arguments
    command_name = next(iter(arguments), "")
    try:
        options = parse_arguments(arguments)
        if (
            is_standalone
            and command_name in ("fit", "each")
            and not any(map(vars(options).get, _DEVICE_FLAGS))
        ):
            # Otherwise JAX initializes an unused GPU.
            os.environ.setdefault("JAX_PLATFORMS", "cpu")
        from gajax.cli import commands
        from gajax.records import FitWarning

        with warnings.catch_warnings(action="ignore", category=FitWarning):  # Results show them.
            warnings.showwarning = partial(_show_warning, command_name)
            status = getattr(commands, options.command)(options)
        sys.stdout.flush()
        return status or 0
    except ValueError as error:
        print(f"gajax: {format_for_cli(str(error), command_name)}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        print("gajax: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # As in `gajax ... | head`. Python would flush once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _show_warning(command_name: str, message: Warning | str, *_: Any, **__: Any) -> None:
    if not cache.handle_cache_warning(str(message)):
        print(f"gajax: warning: {format_for_cli(str(message), command_name)}", file=sys.stderr)
