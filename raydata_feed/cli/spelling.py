"""Translation between Python's arguments and flags, for parsing and for advice in errors."""

import argparse
import ast
import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

import raydata_feed as rf

TYPES = "int32, text, binary, json, 'dense(float32, (3, 8))', 'sequence(int32)' or 'sparse(1000)'"
_MAKERS: dict[str, Any] = {
    name: getattr(rf, name)
    for name in ("dense", "sequence", "sparse", "text", "binary", "json", "decimal", "pixels")
}
_FLAGS = (
    "columns|names|schema|fill_null|delimiter|quote|skip_rows|header|multiline|decimal|encoding"
    "|records|label|extensions|rename|key_until|whole|overwrite|date_format|on_error|length|dtype"
)
_STRING = r'"(?:[^"\\]|\\.)*"'
_ADVICE = re.compile(
    rf"""(?<![\w'"/=.-])({_FLAGS})=(?:(\{{(?:{_STRING}|\{{\}}|[^{{}}"])+\}})"""
    rf"""|(\[[^\]]*\]|{_STRING}|'[^']*'|None|True|\d+\b)|(?![\w/]))"""
)
_SUBJECT = re.compile(rf"^({_FLAGS}|rows_per_shard|num_workers|seed|max_side|max_pixels)(?= must )")


def names(text: str) -> list[str]:
    return text.split(",")


def character(text: str) -> str:
    return "\t" if text in ("\\t", "tab") else text


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def filling(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE, where the value is JSON if it is valid as such, and otherwise text."""
    name, value = pair(text)
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def declaration(text: str) -> tuple[str, Any]:
    """Parse NAME=TYPE into a field's name and its type."""
    name, equals, spelt = text.rpartition("=")
    try:
        kind = _built(ast.parse(spelt.strip() if equals else "", mode="eval").body)
        return name, rf.dense(kind) if isinstance(kind, str) else kind
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError):
        message = f"{text!r} is not NAME=TYPE, with a type such as {TYPES}"
        raise argparse.ArgumentTypeError(message) from None


def _built(node: ast.expr) -> Any:
    """Evaluate a type's expression, calling only the functions that make field types."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("rf"), name), arguments, []):
            return _MAKERS[name](*map(_built, arguments))
        case ast.Subscript(ast.Name("datetime64" | "timedelta64")):
            return ast.unparse(node)
        case ast.Name(name):
            return _MAKERS[name]() if name in _MAKERS else name
    return ast.literal_eval(node)


def spelt(kind: object) -> str:
    """Return a field type as `--schema` takes it."""
    text = re.sub(r'rf\.|"(?=\w+")|(?<=\w)"|\(\)', "", repr(kind))
    return re.sub(r"^dense\((\w+)\)$", r"\1", text)


def with_flags(message: str) -> str:
    """Reword the arguments in a message as flags, such as `skip_rows=1` as `--skip-rows 1`."""
    message = _SUBJECT.sub(
        lambda m: "--" + m[0].replace("_", "-").replace("seed", "shuffle"), message
    )
    message = message.replace("with rf.read_json", "with --from json")
    message = message.replace("raise max_pixels", "raise --max-pixels")
    return _ADVICE.sub(_as_flag, message)


def _as_flag(found: re.Match[str]) -> str:
    option, entries, literal = found.groups()
    flag = "--" + option.replace("_", "-")
    try:
        if entries:
            return " ".join(f"{flag} {shlex.quote(each)}" for each in _pairs(option, entries))
        value = ast.literal_eval(literal or "True")
    except (ValueError, SyntaxError, TypeError):
        return found[0]
    if value is True:
        return flag
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return f"{flag} " + shlex.quote({"None": "none", "\t": "tab"}.get(text, text))


def _pairs(option: str, entries: str) -> Iterator[str]:
    """Yield the entries of a dict's source text as the NAME=VALUE that the option's flag takes."""
    parsed = ast.parse(entries, mode="eval").body
    if not isinstance(parsed, ast.Dict):
        raise ValueError(entries)
    for key, node in zip(parsed.keys, parsed.values, strict=True):
        if option == "schema":
            value = ast.get_source_segment(entries, node)
        elif option == "fill_null":
            value = json.dumps(ast.literal_eval(node), ensure_ascii=False)
        else:
            value = ast.literal_eval(node)
        yield f"{ast.literal_eval(key or '')}={value}"


def printable(text: str) -> str:
    """Escape control characters, so that a file's text is one line and cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
