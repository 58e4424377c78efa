"""Runs many cases in one child process, since importing TensorFlow takes longer than most of them."""

import dataclasses
import importlib
import json
import os
import traceback
from pathlib import Path

import pytest

import mtflms
from tests import processes
from tests.isolation import forget_other_runs


class Child:
    """Turns functions into fixtures. Those that the selected tests use all run in one process, each in a new folder.

    They run in the order of their definitions, whatever that of the tests, since some change their process for good.
    None may need another to have run.
    """

    def __init__(self, cards, env=None):
        self._options = {"cards": cards, "env": env}
        self._functions, self._results, self._keys = {}, {}, []

    def case(self, function, variants=()):
        """The fixture's value is what the function returns, as JSON. With `variants`, it is called with each."""
        self._functions[function.__name__] = function
        self._keys += [(function.__name__, variant) for variant in list(variants) or [None]]

        def fixture(request, tmp_path_factory):
            key = (function.__name__, getattr(request, "param", None))
            if key not in self._results:
                self._run(request, tmp_path_factory.mktemp("cases"))
            if failure := self._results[key].get("failure"):
                pytest.fail(failure, pytrace=False)
            return self._results[key]["value"]

        return pytest.fixture(fixture, name=function.__name__, params=list(variants) or None)

    def cases(self, variants):
        return lambda function: self.case(function, variants)

    def _run(self, request, folder):
        wanted = {
            (name, item.callspec.params.get(name) if hasattr(item, "callspec") else None)
            for item in request.session.items
            if item.path == request.path
            for name in item.fixturenames
            if name in self._functions
        }
        keys = [key for key in self._keys if key in wanted]
        failure = {"failure": "The child did not reach this case."}
        try:
            processes.call(_run_all, request.module.__name__, keys, cwd=folder, **self._options)
        except AssertionError as error:
            failure = {"failure": str(error)}
        for number, key in enumerate(keys):
            path = folder / f"{number}.json"
            self._results[key] = json.loads(path.read_text()) if path.exists() else failure


def _run_all(module_name, keys):
    """Each result is saved at once, so that a crash fails only the cases from there on."""
    module, home = importlib.import_module(module_name), Path.cwd()
    functions = {n: f for own in vars(module).values() if isinstance(own, Child) for n, f in own._functions.items()}
    for number, (name, variant) in enumerate(keys):
        (home / f"{number}-{name}").mkdir()
        os.chdir(home / f"{number}-{name}")
        forget_other_runs()
        try:
            result = {"value": functions[name](*([] if variant is None else [variant]))}
        except (Exception, pytest.fail.Exception):
            result = {"failure": _head_and_tail(traceback.format_exc(limit=-12))}
        (home / f"{number}.json").write_text(json.dumps(result, default=lambda array: array.tolist()))


def refusal(function, *args, **kwargs):
    """The MtflmsError that the call raises, as plain data."""
    with pytest.raises(mtflms.MtflmsError) as raised:
        function(*args, **kwargs)
    return {"type": type(raised.value).__name__, **dataclasses.asdict(raised.value.finding)}


def _head_and_tail(text):
    """TensorFlow ends an error with the stack that built the op, which is longer than all that matters."""
    return text if len(text) < 8000 else f"{text[:6000]}\n...\n{text[-2000:]}"
