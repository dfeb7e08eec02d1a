"""Rewrites the Python argument names in the library's messages as command-line flags."""

import ast
import re
from collections.abc import Iterator

from gajax.cli.flags import FLAGS
from gajax.cli.input_files import FLAG_NAMES

_STRING_PATTERN = r"""'[^']*'|"[^"]*\""""
_BRACKETS_PATTERN = rf"[(\[{{](?:{_STRING_PATTERN}|[^][(){{}}]|[(\[][^][()]*[)\]])*+[)\]}}]"
_VALUE_PATTERN = (
    rf"{_STRING_PATTERN}|(?:[\w.]+)?{_BRACKETS_PATTERN}|\.\.\.|-?\w+(?:\.\d+)?(?:e-?\d+)?"
)
_PYTHON_SYNTAX = re.compile(
    rf"""(?<![\w,.-])(?:
        {_STRING_PATTERN}
      | (?P<call>(?:gajax\.)?(?:read|Param|GA|Hybrid)(?=\(\)|\(path,|\(\w+=){_BRACKETS_PATTERN})
      | gajax\.(?P<command>\w+)(?![\w(])
      | (?P<name>[a-z_]+)(?:(?P<equals>=)(?P<value>{_VALUE_PATTERN})?|\b)
    )""",
    re.VERBOSE,
)


def format_for_cli(message: str, command: str) -> str:
    """Return `message` with each `name=value` written as its flag. Quoted text is unchanged."""
    known_flags = _get_command_flags("fit") | _get_command_flags(command)

    def replace_match(match: re.Match[str]) -> str:
        if match["command"] in FLAGS:
            return f"`gajax {match['command']}`"
        flag = _to_flag(match["name"] or "")
        # Without "=", only a name with an underscore, such as loss_scale, cannot be an English
        # word.
        if not match["call"] and not (flag in known_flags and (match["equals"] or "_" in match[0])):
            return match[0]
        if not (code := match["call"] or match["value"]):
            return flag
        try:
            value = ast.parse(code, mode="eval").body
        except SyntaxError:
            return match[0] if match["call"] else f"{flag} {code}"
        return " ".join(_format_flag(flag, value))

    return _PYTHON_SYNTAX.sub(replace_match, message)


def _get_command_flags(command: str) -> set[str]:
    names: set[str] = set()
    for add_flags in FLAGS.get(command, ()):
        add_flags(lambda name, **_: names.add(name))
    return names


def _to_flag(name: str) -> str:
    return "--" + FLAG_NAMES.get(name, name).replace("_", "-")


def _format_flag(flag: str, value: ast.expr) -> Iterator[str]:
    match value:
        case ast.Constant(bool() as is_enabled):
            yield flag if is_enabled else f"--no-{flag[2:]}"
        case ast.Dict(keys, values):
            for key, item in zip(keys, values, strict=True):
                yield f"{flag} {_quote_argument(f'{_format_value(key)}={_format_value(item)}')}"
        case ast.Call(function, _, keywords) if ast.unparse(function).endswith("read"):
            for keyword in keywords:
                yield from _format_flag(_to_flag(keyword.arg or ""), keyword.value)
        case ast.Call(function) if flag == "--":
            is_bound = ast.unparse(function).endswith("Param")
            yield (
                f"--bound NAME={_format_value(value)}"
                if is_bound
                else f"--method {_format_value(value)}"
            )
        case ast.Tuple(items) if flag == "--long":  # Other tuples are ranges.
            yield f"{flag} {_quote_argument(_format_value(ast.List(items)))}"
        case _:
            yield f"{flag} {_quote_argument(_format_value(value))}"


def _format_value(value: ast.expr | None) -> str:
    match value:
        case None | ast.Constant(None):
            return ""
        case ast.Constant(str() as text):
            return text
        case ast.List(items):
            return ",".join(map(_format_value, items))
        case ast.Tuple(items) | ast.Call(ast.Name("slice" | "range"), items):
            return ":".join(map(_format_value, items))
        case ast.Call(function, arguments, keywords):
            kind = ast.unparse(function).removeprefix("gajax.").lower()
            prefix = (
                (":".join(map(_format_value, arguments)) or "LOW:HIGH") if kind == "param" else kind
            )
            return ",".join(
                [prefix, *(f"{keyword.arg}={_format_value(keyword.value)}" for keyword in keywords)]
            )
    return ast.unparse(value)


def _quote_argument(text: str) -> str:
    return text if re.fullmatch(r"[\w=][\w=:,./+-]*|\.\.\.", text) else f'"{text}"'
