"""The public API's docstrings are complete, agree with the code, and have examples that run."""

import ast
import doctest
import functools
import importlib
import inspect
import pydoc
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import raydata_feed as rf

MODULES = {
    "rf": rf,
    "rf.recordio": rf.recordio,
    "rf.image": rf.image,
    "rf.losses": rf.losses,
    "rf.huggingface": rf.huggingface,
}

NEED_AN_EXAMPLE = re.compile(
    r"""rf\.(
        (from|read)_\w+ | mix | Feed | Loader | Teacher | TopK | \w+_recordio
        | Feed\.(?!serve$|num_rows$|label_names$|__)\w+
        | Loader\.(load_)?state_dict
        | (image|losses)\.\w+
        | recordio\.(?!ImageRecord$)\w+
    )""",
    re.VERBOSE,
)


def is_ours(item):
    return getattr(item, "__module__", "").startswith("raydata_feed")


def members_of(cls):
    """Yield the public methods and properties, with those inherited from the library's classes."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        # These two need no docstring where they mean what they mean for a list.
        is_special = name == "__call__" or (name in ("__iter__", "__len__") and member.__doc__)
        if name.startswith("_") and not is_special:
            continue
        if isinstance(member, classmethod | staticmethod):
            member = member.__func__
        if isinstance(member, property) and not is_ours(member.fget):
            continue
        if isinstance(member, property | functools.cached_property) or (
            inspect.isfunction(member) and is_ours(member)
        ):
            yield name, member


def public_api():
    for prefix, module in MODULES.items():
        yield prefix, module
        for name in module.__all__:
            item = getattr(module, name)
            if not inspect.ismodule(item):
                yield f"{prefix}.{name}", item
            if inspect.isclass(item):
                yield from ((f"{prefix}.{name}.{own}", member) for own, member in members_of(item))


API = dict(public_api())


def docstring_of(item):
    """Return the item's own docstring, since `inspect.getdoc` would take that of a base class."""
    return inspect.cleandoc(item.__doc__ or "")


def section(item, title):
    """Return the text under a heading such as `Args:`, or None if there is no such heading."""
    found = re.search(rf"^{title}:\n((?:(?: {{4}}.*)?\n)*)", docstring_of(item) + "\n", re.M)
    return found and found[1]


def entries(item, title):
    """Return a section's `name: text` entries, whose further lines are indented more deeply."""
    found = re.findall(r"^ {4}(\S[^:\n]*):(.*(?:\n {5,}.*)*)", section(item, title) or "", re.M)
    return {name.lstrip("*"): " ".join(text.split()) for name, text in found}


def parameters_of(item):
    is_exception = inspect.isclass(item) and issubclass(item, BaseException)
    if not callable(item) or is_exception:
        return {}
    if inspect.isclass(item) and not any(map(inspect.isfunction, (item.__init__, item.__new__))):
        return {}  # The constructor is that of a built-in, such as dict.
    parameters = inspect.signature(item).parameters
    return {name: each for name, each in parameters.items() if name not in ("self", "cls")}


def arguments_of(item):
    """Return the documented arguments. A record such as `Written` lists them as attributes."""
    attributes = entries(item, "Attributes")
    fields = {name: attributes[name] for name in parameters_of(item) if name in attributes}
    return fields | entries(item, "Args")


def literal_values(item, parameter):
    """Return the strings in the `Literal` types of an annotation, also those behind an alias."""
    text = str(parameter.annotation)
    names = vars(inspect.getmodule(item))
    aliases = (names.get(word) for word in re.findall(r"\w+", text))
    text += "".join(str(alias) for alias in aliases if hasattr(alias, "__args__"))
    return set(re.findall(r"""['"](.*?)['"]""", "".join(re.findall(r"Literal\[(.*?)\]", text))))


@functools.cache
def checked_choices():
    """Return, for each argument's name, the sets of choices that `one_of` accepts at run time."""
    root, choices = Path(rf.__file__).parent, defaultdict(list)
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        if "compat" in parts or " one_of(" not in (source := path.read_text()):
            continue
        names = vars(importlib.import_module(".".join(parts).removesuffix(".__init__")))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "one_of":
                argument, _, allowed = map(ast.unparse, node.args)
                name = re.search(r"""['"](\w+)""", argument)[1]
                choices[name].append(set(eval(allowed, names)))
    return dict(choices)


def is_public_exception(name):
    found = getattr(rf, name) if name in rf.__all__ else pydoc.locate(name)
    is_private = is_ours(found) and found.__name__ not in rf.__all__
    return inspect.isclass(found) and issubclass(found, BaseException) and not is_private


def summary_faults(item):
    summary, *rest = docstring_of(item).split("\n")
    if not summary:
        yield "it has no docstring"
    elif not re.fullmatch(r"[A-Z`].*\.", summary) or (rest and rest[0]):
        yield "its first line is not a full sentence that stands alone"
    elif inspect.isfunction(item) and re.match(r"(An?|The|This|Whether)\b", summary):
        yield "its first line does not start with a verb"


def argument_faults(item):
    parameters, documented = parameters_of(item), arguments_of(item)
    for name in parameters:
        if not documented.get(name):
            yield f"Args: does not describe {name}"
    for name in documented:
        if name not in parameters:
            yield f"Args: describes {name}, which is no parameter"


def result_faults(item):
    if inspect.isfunction(item):
        annotation = str(inspect.signature(item).return_annotation).removeprefix("typing.")
        is_described = (section(item, "Returns") or section(item, "Yields") or "").strip()
        if annotation not in ("None", "NoReturn") and not is_described:
            yield "it has no Returns: or Yields:"


def error_faults(item):
    for title in ("Raises", "Warns"):
        if section(item, title) is not None and not entries(item, title):
            yield f"{title}: names no class"
        for name in entries(item, title):
            if not is_public_exception(name):
                yield f"{title}: names {name}, which is no public exception class"


def choice_faults(item):
    """A parameter has fixed choices if `one_of` checks its name, or its text quotes several."""
    for name, parameter in parameters_of(item).items():
        offered, text = literal_values(item, parameter), arguments_of(item).get(name, "")
        quoted = re.findall(r'"([^"]+)"', re.sub(r"`.*?`", "", text))
        checked = checked_choices().get(name)
        if checked and offered not in checked:
            yield f"{name} is no Literal of the choices that are checked at run time"
        elif not offered and len(quoted) > 1 and re.search(r"\bstr\b", str(parameter.annotation)):
            yield f"{name} has the choices {quoted}, but is no Literal"


def faults_of(item):
    checks = summary_faults, argument_faults, result_faults, error_faults, choice_faults
    return [fault for check in checks for fault in check(item)]


def examples_of(name):
    names = {"rf": rf, "np": np, "__name__": "__main__"}
    return doctest.DocTestParser().get_doctest(docstring_of(API[name]), names, name, None, None)


@pytest.mark.parametrize("name", API)
def test_the_docstring_is_complete(name):
    assert faults_of(API[name]) == []


def test_each_kind_of_fault_is_found():
    def undocumented() -> None:
        pass

    def careless(size: int, on_error: str, order: str) -> int:
        """The rows.

        Args:
            length: The number of rows.
            on_error: What happens after an error.
            order: Whether to sort "up" or "down".

        Raises:
            ArgumentTypeError: This class exists, but is private.
            RowError: This class does not exist.
        """

    assert faults_of(undocumented) == ["it has no docstring"]
    assert faults_of(careless) == [
        "its first line does not start with a verb",
        "Args: does not describe size",
        "Args: describes length, which is no parameter",
        "it has no Returns: or Yields:",
        "Raises: names ArgumentTypeError, which is no public exception class",
        "Raises: names RowError, which is no public exception class",
        "on_error is no Literal of the choices that are checked at run time",
        "order has the choices ['up', 'down'], but is no Literal",
    ]


def test_the_main_names_have_an_example():
    main = list(filter(NEED_AN_EXAMPLE.fullmatch, API))
    assert {"rf.read_csv", "rf.Feed.map", "rf.recordio.Writer"} < set(main)
    assert [name for name in main if not examples_of(name).examples] == []


class ExampleRunner(doctest.DocTestRunner):
    """It passes on the skip with which `--quick` stops an example that starts Ray."""

    def report_unexpected_exception(self, out, test, example, exc_info):
        if isinstance(exc_info[1], pytest.skip.Exception):
            raise exc_info[1]
        super().report_unexpected_exception(out, test, example, exc_info)


@pytest.mark.parametrize("name", [name for name in API if examples_of(name).examples])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    result = ExampleRunner(verbose=False).run(examples_of(name), out=report.append)
    assert not result.failed, "".join(report)


@pytest.mark.parametrize("cls", [rf.Feed, rf.Loader, rf.Service, rf.Serving])
def test_help_offers_no_private_argument_for_a_class_that_the_library_makes(cls):
    text = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    assert "__init__(self)\n" in text
    assert not re.search(r"Recipe|LoaderConfig|PoolConfig|TeacherBackend", text)
