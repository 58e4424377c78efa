"""Describes the public surface as text. `python -m tests.surface > tests/surface.txt` pins it anew."""

import contextlib
import functools
import inspect
import io
import json
import re
from importlib import resources

import gin

import mtflms
from mtflms.cli.main import main


@functools.cache
def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def commands():
    return re.findall(r"(?m)^  (\w+) {2,}\w", help_of().partition("options:")[0])


def flags_of(*command):
    return sorted(set(re.findall(r"(?m)^ {2}(?:-\w, )?(--[\w-]+)", help_of(*command))))


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([own.replace(annotation=own.empty) for own in parameters]))


def _names(module):
    for name in module.__all__:
        value, full_name = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from _names(value)
        elif isinstance(value, type) and issubclass(value, Exception):
            yield f"{full_name}: exit status {value.exit_status}"
        else:
            yield full_name + (_signature(value) if callable(value) else "")
        members = vars(value).items() if isinstance(value, type) else ()
        for own, member in sorted((own, m) for own, m in members if own[0] != "_" and inspect.isfunction(m)):
            yield f"{full_name}.{own}{_signature(member)}"


def _bindings():
    mtflms.compat.install()
    from mtflms.frontends.t5 import task, vocabulary  # noqa: F401

    for name, own in sorted(gin.config._REGISTRY.items()):
        if getattr(own.wrapped, "__module__", "").startswith("mtflms"):
            yield f"gin {name}{_signature(own.wrapped)}"


def _fields(schema, root, path):
    if "$ref" in schema:
        schema = functools.reduce(dict.get, schema["$ref"].split("/")[1:], root)
    if "items" in schema:
        yield from _fields(schema["items"], root, f"{path}[]")
    for option in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from _fields(option, root, path)
    for name, own in schema.get("properties", {}).items():
        kind = own.get("enum") or own.get("const") or own.get("type") or own.get("$ref", "").rpartition("/")[2]
        yield f"{path}.{name}: {kind}".rstrip(": ")
        yield from _fields(own, root, f"{path}.{name}")


def describe():
    from mtflms import tflms

    schema = json.loads(resources.files("mtflms.report").joinpath("schema.json").read_text())
    flags = [" ".join(["mtflms", *own, *flags_of(*own)]) for own in [(), *((name,) for name in commands())]]
    return [*_names(mtflms), *_names(tflms), *_bindings(), *flags, *_fields(schema, schema, "report")]


if __name__ == "__main__":
    print(*describe(), sep="\n")
