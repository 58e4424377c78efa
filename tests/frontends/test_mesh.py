"""The mesh defaults and checks in a notebook, where nothing but `mtflms.enable()` is called."""

import sys
import types
from pathlib import Path
from unittest import mock

import pytest

import mtflms
from tests import processes

BOTH = ["gpu:0", "gpu:1"]
VOCABULARY = types.SimpleNamespace(vocab_size=100)
RELEASED = [
    "tpu_mesh_shape.tpu_topology = '8x8'",
    "tpu_mesh_shape.ensemble_parallelism = None",
    "run.autostack = True",
    "run.iterations_per_loop = 100",
]


class _Built(Exception):
    pass


def _mesh_of(action, *bindings):
    """The mesh that the model would be built on, or the code of the error."""
    import gin
    from mesh_tensorflow.transformer import utils

    seen = []

    def stop(mesh_shape, mesh_devices, **others):
        seen.extend([mesh_shape.to_integer_list, mesh_devices])
        raise _Built

    gin.clear_config()
    gin.parse_config_file(str(Path(utils.__file__).parent / "gin" / "defaults.gin"))
    gin.parse_config(list(bindings))
    before = gin.config_str()
    try:
        with mock.patch.object(utils, "tpu_estimator_model_fn", stop):
            action()
    except _Built:
        assert ("mesh_devices" in gin.config_str()) == ("mesh_devices" in before)
    except mtflms.MtflmsError as error:
        return error.finding.code
    return seen


def _notebook(enable_first):
    seen = {}
    if enable_first:
        mtflms.enable()
        seen["imported"] = sorted({"t5", "mesh_tensorflow"} & set(sys.modules))
    mtflms.compat.install()
    import t5.models
    from mesh_tensorflow.transformer import utils

    from mtflms.runtime import journal

    mtflms.enable()

    def run(**arguments):
        return lambda: utils.run(None, None, None, None, "run", vocabulary=VOCABULARY, **arguments)

    def model(is_export=False, **arguments):
        return lambda: t5.models.MtfModel("model", None, **arguments).estimator(VOCABULARY, disable_tpu=is_export)

    seen |= {
        "run": _mesh_of(run()),
        "run with a shape": _mesh_of(run(mesh_shape="model:2")),
        "run on a third card": _mesh_of(run(), "run.mesh_devices = ['gpu:2']"),
        "run for a TPU": _mesh_of(run(), "tpu_mesh_shape.tpu_topology = 'v2-8'"),
        "released": _mesh_of(run(), *RELEASED),
        "export": _mesh_of(run(mode="export_infer")),
        "model": _mesh_of(model(batch_size=1)),
        "model on one card twice": _mesh_of(model(mesh_shape="model:2", mesh_devices=["gpu:0"] * 2)),
        "model export": _mesh_of(model(is_export=True, batch_size=2)),
    }
    _mesh_of(run(), "batch_size = 2")
    seen["findings"] = [finding.code for finding in journal.new_report().findings]
    mtflms.enable(placement=mtflms.PlacementConfig("ignore"))
    seen["ignored"] = _mesh_of(run(mesh_devices=["gpu:2"]))
    return seen


@pytest.mark.parametrize("enable_first", [True, False])
def test_a_notebook_gets_the_launchers_mesh(tmp_path, enable_first):
    seen = processes.call(_notebook, enable_first, cards="100MiB,100MiB", cwd=tmp_path)
    assert seen.pop("imported", []) == []
    assert seen == {
        "run": [[2], BOTH],
        "run with a shape": [[2], BOTH],
        "run on a third card": "mesh_device_missing",
        "run for a TPU": "mesh_mismatch",
        "released": [[2], BOTH],
        "export": [[], None],
        "model": [[2], BOTH],
        "model on one card twice": "mesh_devices_shared",
        "model export": [[], None],
        "findings": ["gin_stale_config", "gin_unused_macro"],
        "ignored": [[], ["gpu:2"]],
    }
    assert (tmp_path / "run/mtflms/report.json").exists()
