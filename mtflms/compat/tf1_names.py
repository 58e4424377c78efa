"""Tells a TensorFlow 1 program by its source. Nothing of the program is run or imported."""

from __future__ import annotations

import ast
import collections
import contextlib
import importlib.machinery
import re
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

MAX_FILES = 500
MAX_FILE_BYTES = 2 << 20

_INSTALLED = {"site-packages", "dist-packages"}
_VERSION_TEST = re.compile(r"(?i)version|hasattr|tf_?[12]")


class Use(NamedTuple):
    """A name, such as `tf.flags`, and where it stands."""

    name: str
    path: Path
    line: int


def is_installed(path: Path) -> bool:
    return bool(_INSTALLED & set(path.parts)) or path.is_relative_to(sysconfig.get_path("stdlib"))


def module_file(name: str, search_path: Iterable[str]) -> Path | None:
    """Where a module's source is. Unlike `importlib.util.find_spec`, this does not import the packages above it."""
    folders, spec = list(search_path), None
    for depth, part in enumerate(name.split(".")):
        spec = importlib.machinery.PathFinder.find_spec(part, folders) if part else None
        if spec is None and part and depth == 0:  # An editable install has a finder of its own.
            finders = (finder for finder in sys.meta_path if finder is not importlib.machinery.PathFinder)
            spec = next(filter(None, (finder.find_spec(part, None) for finder in finders)), None)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def first_use(start: Path, module: str, packages: Collection[str], search_path: list[str]) -> Use | None:
    """Looks in `start`, whose module name is `module`, then in what it imports that is local or in `packages`.

    In another installed module that it imports, only an import of `tensorflow.contrib` counts.
    """
    waiting, seen = collections.deque([(start, module)]), {start}
    while waiting and len(seen) <= MAX_FILES:
        path, module = waiting.popleft()
        if not (tree := parse(path)):
            continue
        if use := use_in(tree, path):
            return use
        for name in imports(tree, module if path.stem == "__init__" else module.rpartition(".")[0]):
            top = name.partition(".")[0]
            found = None if top in ("tensorflow", "mtflms") else module_file(name, search_path)
            if not found or found in seen:
                continue
            seen.add(found)
            if top in packages or not is_installed(found):
                waiting.append((found, name))
            elif use := _contrib_import(found):
                return use
    return None


def parse(path: Path) -> ast.Module | None:
    """None for what is too large, or not Python. Running it will say what is wrong with it."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return ast.parse(path.read_bytes())
    return None


def imports(tree: ast.Module, package: str = "") -> Iterator[str]:
    """The full names of all that may be a module in the import statements, and of the packages above them."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = []
            if isinstance(node, ast.ImportFrom):
                above = package.split(".")[: package.count(".") + 2 - node.level] if node.level and package else []
                base = [*above, *(node.module.split(".") if node.module else ())]
            for alias in node.names:
                parts = [*base, *alias.name.split(".")]
                yield from (".".join(parts[: end + 1]) for end in range(len(parts)))


def use_in(tree: ast.Module, path: Path) -> Use | None:
    """The first name that TensorFlow 2 lacks and TensorFlow 1 has, outside any test of which one this is."""
    aliases = _aliases(tree)
    uses = []
    for node in _unguarded(tree):
        for parts in _names(node, aliases):
            if parts[0] == "tensorflow" and (name := only_in_tf1(parts[1:])):
                uses.append(Use(name, path, getattr(node, "lineno", 1)))
    return min(uses, key=lambda use: use.line, default=None)


def only_in_tf1(parts: list[str]) -> str | None:
    """For the attributes after `tf`, the shortest name among them that only TensorFlow 1 has."""
    import tensorflow as tf

    if parts[:1] == ["contrib"]:
        return "tf.contrib"
    old, new = tf.compat.v1, tf
    for end, part in enumerate(parts):
        if part.startswith("_") or part == "compat" or not hasattr(old, part):
            break
        if not hasattr(new, part):
            return ".".join(["tf", *parts[: end + 1]])
        old, new = getattr(old, part), getattr(new, part)
    return None


def _contrib_import(path: Path) -> Use | None:
    with contextlib.suppress(OSError):
        if path.suffix == ".py" and path.stat().st_size <= MAX_FILE_BYTES:
            for number, line in enumerate(path.read_bytes().splitlines(), 1):
                if re.match(rb"(from|import) tensorflow\.contrib\b", line):
                    return Use("tf.contrib", path, number)
    return None


def _aliases(tree: ast.Module) -> dict[str, list[str]]:
    """What each imported name stands for. One that is bound in two ways, as by `tf = tf.compat.v1`, is left out."""
    meanings: dict[str, set[str]] = collections.defaultdict(set)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                meanings[alias.asname or top].add(alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                meanings[alias.asname or alias.name].add(f"{'.' * node.level}{node.module}.{alias.name}")
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Name) and ".compat.v" in ".".join(_dotted(node.value)):
                    meanings[target.id].add("")
    return {name: found.pop().split(".") for name, found in meanings.items() if len(found) == 1}


def _dotted(node: ast.AST) -> list[str]:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return [node.id, *reversed(parts)] if isinstance(node, ast.Name) else []


def _names(node: ast.AST, aliases: dict[str, list[str]]) -> list[list[str]]:
    if isinstance(node, ast.Import):
        return [alias.name.split(".") for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}".split(".") for alias in node.names]
    parts = _dotted(node)
    return [aliases[parts[0]] + parts[1:]] if parts and parts[0] in aliases else []


def _unguarded(tree: ast.Module) -> Iterator[ast.AST]:
    waiting: list[ast.AST] = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Try):
            caught = _words(handler.type for handler in node.handlers)
            if re.search("ImportError|ModuleNotFoundError|AttributeError", caught):
                continue
        if isinstance(node, ast.If | ast.IfExp) and _VERSION_TEST.search(_words([node.test])):
            continue
        yield node
        waiting.extend(ast.iter_child_nodes(node))


def _words(nodes: Iterable[ast.AST | None]) -> str:
    inner = (part for node in nodes if node for part in ast.walk(node))
    return " ".join(getattr(part, "id", "") or getattr(part, "attr", "") for part in inner)
