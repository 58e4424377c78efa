"""The one mechanism that wraps another library's functions."""

import inspect
import re
import sys
import types

import pytest

from mtflms.compat.imports import when_imported
from mtflms.patches import Patch
from tests.processes import ROOT


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("some_library")
    module.greet = lambda name="you": name
    module.Greeter = type("Greeter", (), {"greet": lambda self: self})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def marking(mark):
    return lambda stock, *args, **kwargs: f"{mark}({stock(*args, **kwargs)})"


def test_the_latest_wrapper_is_outermost_and_any_can_be_removed(library):
    patch, first = Patch("some_library", "greet"), marking("first")
    patch.add(first)
    with patch.added(marking("second")):
        assert library.greet(name="me") == "second(first(me))"
        patch.remove(first)
        assert library.greet() == "second(you)"
    assert library.greet() == "you"


def test_a_block_that_raises_removes_its_wrapper(library):
    with pytest.raises(KeyError), Patch("some_library", "greet").added(marking("a")):
        raise KeyError
    assert library.greet() == "you"


def test_a_function_is_replaced_once_and_keeps_its_signature(library):
    stock, patch, wrapper = library.greet, Patch("some_library", "greet"), marking("a")
    assert library.greet is stock
    patch.add(wrapper)
    patched = library.greet
    patch.add(wrapper)
    patch.add(marking("b"))
    assert library.greet is patched
    assert patch.stock is stock
    assert library.greet() == "b(a(you))"
    assert inspect.signature(patched) == inspect.signature(stock)


def test_a_wrapper_of_a_method_gets_the_instance(library):
    Patch("some_library:Greeter", "greet").add(lambda stock, greeter: [stock(greeter)])
    greeter = library.Greeter()
    assert greeter.greet() == [greeter]


def test_a_module_is_patched_once_as_it_is_imported_and_keeps_its_own_loader(tmp_path, monkeypatch):
    (tmp_path / "later_library.py").write_text("def greet(): return 'you'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    patch = Patch("later_library", "greet")
    when_imported("later_library", lambda module: patch.add(marking("a")))
    when_imported("later_library", lambda module: patch.add(marking("b")))
    patch.add(marking("c"))  # This imports it.
    later_library = sys.modules.pop("later_library")
    assert later_library.greet() == "c(b(a(you)))"
    assert later_library.__loader__ is later_library.__spec__.loader
    assert type(later_library.__loader__).__name__ == "SourceFileLoader"


def test_the_package_does_not_patch_with_mock():
    sources = (ROOT / "mtflms").rglob("*.py")
    assert not [path for path in sources if re.search(r"(?m)^\s*(from|import) unittest", path.read_text())]
