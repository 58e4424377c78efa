"""Holds each package to what it may import. Imports inside functions count too."""

import ast
import re
import subprocess
import sys

import pytest

from tests.processes import ROOT

PACKAGE = ROOT / "mtflms"
BASE = {"errors", "files", "findings", "patches", "redaction", "secret_names", "secret_syntax", "units", "version"}
BASE |= {"saved_vocabulary"}
PLAIN = BASE | {"compat", "config", "doctor", "planner", "report"}
PIPELINE = PLAIN | {"graph", "devices", "placement", "pipeline"}
WAYS_IN = PIPELINE | {"runtime", "gin_support", "frontends"}
MAY_IMPORT = {
    **dict.fromkeys(BASE, BASE),
    "config": BASE,
    "softgpu": set(),
    "planner": BASE,
    "compat": BASE,
    "gin_support": BASE,
    "doctor": BASE | {"report"},
    "report": BASE | {"planner"},
    "graph": BASE | {"planner"},
    "devices": BASE | {"doctor", "planner", "graph"},
    "placement": BASE | {"planner", "graph", "devices", "report"},
    "pipeline": PIPELINE,
    "runtime": PIPELINE,
    "frontends": WAYS_IN,
    "tflms": WAYS_IN,
    "launcher": WAYS_IN | {"softgpu"},
    "tune": WAYS_IN | {"launcher"},
    "convert": BASE | {"compat"},
    "verify": WAYS_IN,
    "selftest": WAYS_IN,
    "__init__": BASE | {"compat", "config", "frontends"},
    "__main__": {"cli"},
}
TENSORFLOW = {"tensorflow", "tensorflow_estimator", "tensorflow_text", "keras", "mesh_tensorflow", "t5", "seqio"}


def imports_in(source, package):
    """Dotted names, with each name of a `from` import added to its module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names)


def imports_of(layer):
    paths = sorted((PACKAGE / layer).rglob("*.py")) or sorted(PACKAGE.glob(f"{layer}.py"))
    return [
        (str(path.relative_to(ROOT)), name.split("."))
        for path in paths
        for name in imports_in(path.read_text(encoding="utf-8"), path.relative_to(ROOT).parent.parts)
    ]


def test_every_form_of_import_is_seen():
    source = "import a.b\nfrom mtflms import cli\ndef f():\n    from ..graph import walk\n    from . import order"
    assert set(imports_in(source, ("mtflms", "planner"))) == {
        "a.b",
        "mtflms.cli",
        "mtflms.graph.walk",
        "mtflms.planner.order",
    }


@pytest.mark.parametrize(
    "layer",
    sorted({path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} - {"cli"}),
)
def test_a_layer_imports_only_those_below_it(layer):
    assert layer in MAY_IMPORT, "a new layer needs its row"
    allowed = MAY_IMPORT[layer] | {layer}
    assert not [
        (path, name) for path, name in imports_of(layer) if name[0] == "mtflms" and allowed.isdisjoint(name[1:2])
    ]


@pytest.mark.parametrize("layer", ["planner", "report", "doctor", *sorted(BASE)])
def test_plain_layers_import_neither_tensorflow_nor_gin(layer):
    assert not [(path, name) for path, name in imports_of(layer) if name[0] in TENSORFLOW | {"gin"}]


def sources_with(pattern):
    return sorted(
        str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())
    )


def test_only_the_reference_of_verify_edits_a_users_graph():
    edits = r"\._(set_attr|set_func_attr|set_device|update_input|\w+_control_inputs?|unsafe_unfinalize)\("
    assert sources_with(edits) == ["verify/repeatable.py"]


def test_the_product_uses_no_mock():
    assert not sources_with(r"\bunittest\b")


@pytest.mark.parametrize("stage", ["values", "order", "memory"])
def test_the_check_uses_nothing_of_what_it_checks(stage):
    used = {".".join(name[1:3]) for path, name in imports_of("graph") if path.endswith(f"check/{stage}.py")}
    assert "graph.nodes" in used
    assert not {name for name in used if name.startswith(("graph.apply", "graph.passes", "planner"))} - {
        "planner.bound_check"
    }


def test_the_planner_needs_only_numpy_and_scipy():
    assert {name[0] for _, name in imports_of("planner")} - sys.stdlib_module_names == {"mtflms", "numpy", "scipy"}


def test_importing_the_package_and_its_plain_layers_does_not_load_tensorflow():
    modules = "mtflms, mtflms.cli.main, mtflms.planner.fit, mtflms.doctor, mtflms.report.store"
    code = f"import sys, {modules}; mtflms.SwapConfig(); print(*sys.modules)"
    child = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True, timeout=120
    )
    loaded = set(child.stdout.split())
    assert "mtflms.config" in loaded
    assert not loaded & TENSORFLOW
