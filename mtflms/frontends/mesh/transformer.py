"""Gives Mesh TF's `utils.run` and `utils.get_estimator`, and so T5's `MtfModel`, a checked mesh off TPU."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gin

from mtflms import patches
from mtflms.compat.imports import when_imported
from mtflms.config import PlacementConfig
from mtflms.errors import MtflmsError
from mtflms.files import report_folder
from mtflms.gin_support import gin_checks, gin_loading, gin_state
from mtflms.patches import Stock
from mtflms.report.model import Mode
from mtflms.runtime import failures, journal
from mtflms.runtime.process import PROCESS

if TYPE_CHECKING:
    from t5.models.mtf_model import MtfModel
    from tensorflow_estimator.python.estimator.estimator import Estimator

# The configurable whose mesh `get_estimator` has to settle. None while it is settled already, or is an export's.
_owner: contextvars.ContextVar[str | None] = contextvars.ContextVar("mesh_owner", default="utils.run")


def install() -> None:
    """Patches Mesh TF and T5, now or when they are imported."""
    when_imported("mesh_tensorflow.transformer.utils", _patch_mesh_tf)
    when_imported("t5.models.mtf_model", _patch_t5)


def report_mode(mode: object) -> Mode:
    """The mode of the report for one of `utils.run` or the T5 command. Estimator predicts in all but two."""
    return "train" if mode in ("train", "finetune") else "eval" if mode == "perplexity_eval" else "infer"


def _patch_mesh_tf(utils: ModuleType) -> None:
    patches.MESH_RUN.add(_run_with_mesh)
    patches.MESH_GET_ESTIMATOR.add(_get_estimator_with_mesh)


def _patch_t5(mtf_model: ModuleType) -> None:
    patches.T5_ESTIMATOR.add(_t5_estimator)
    patches.T5_TRAIN.add(_t5_train)
    patches.T5_PARSE_OPERATIVE_CONFIG.add(_parse_operative_config)


def _t5_estimator(stock: Stock, *args: Any, **kwargs: Any) -> Estimator:
    is_export = inspect.signature(patches.T5_ESTIMATOR.stock).bind(*args, **kwargs).arguments.get("disable_tpu")
    with _owned_by(None if is_export else "MtfModel"):
        return stock(*args, **kwargs)


def _t5_train(stock: Stock, model: MtfModel, *args: Any, **kwargs: Any) -> object:
    with _reported(model._model_dir, "train"):
        return stock(model, *args, **kwargs)


def _parse_operative_config(stock: Stock, model_dir: str) -> None:
    from t5.models.mesh_transformer import DEPRECATED_GIN_REFERENCES

    loader = gin_loading.Loader(DEPRECATED_GIN_REFERENCES)
    with gin.unlock_config():
        loader.load([f"{str(model_dir).rstrip('/')}/operative_config.gin"])
    for finding in loader.findings():
        journal.note(finding)


def _run_with_mesh(stock: Stock, *args: Any, **kwargs: Any) -> object:
    from mtflms.frontends.mesh import mesh_choice

    signature = inspect.signature(patches.MESH_RUN.stock)
    call = signature.bind_partial(*args, **kwargs)
    given = {name: value for name, value in call.arguments.items() if value is not gin.REQUIRED}
    bound = {name: gin_state.value_of(f"utils.run.{name}", p.default) for name, p in signature.parameters.items()}
    arguments = bound | given
    if arguments["tpu"] and arguments["tpu"] is not inspect.Parameter.empty:
        return stock(*args, **kwargs)
    if str(arguments["mode"]).startswith("export"):
        shape = "utils.run.mesh_shape"
        past_mesh = [b for b in (shape, "utils.run.mesh_devices") if mesh_choice.is_inherited(b)]
        is_for_tpu = gin_state.refers_to(bound["mesh_shape"], "tpu_mesh_shape")
        with gin_state.bound({binding: [] for binding in past_mesh + [shape] * is_for_tpu}), _owned_by(None):
            return stock(*args, **kwargs)
    for finding in gin_checks.check_macros_bound_from_python():
        journal.note(finding)
    for name in ("batch_size", "sequence_length", "layout_rules", "mesh_devices", "model_type"):
        arguments[name] = gin_state.evaluated(arguments[name])
    with _reported(arguments["model_dir"], report_mode(arguments["mode"])):
        mesh = mesh_choice.settle_for_run(arguments, given, PROCESS.placement or PlacementConfig())
    # Bound as well as passed: Gin evaluates a binding even if the caller overrides it, and saves only bindings.
    settled = {"mesh_shape": mesh.shape_text, "mesh_devices": list(mesh.devices)}
    call.arguments.update({name: value for name, value in settled.items() if name in given})
    with gin_state.bound({f"utils.run.{name}": value for name, value in settled.items()}), _owned_by(None):
        return stock(*call.args, **call.kwargs)


def _get_estimator_with_mesh(stock: Stock, *args: Any, **kwargs: Any) -> Estimator:
    import mesh_tensorflow as mtf

    from mtflms.frontends.mesh import mesh_choice

    call = inspect.signature(patches.MESH_GET_ESTIMATOR.stock).bind(*args, **kwargs)
    call.apply_defaults()
    if (owner := _owner.get()) and not call.arguments["use_tpu"]:
        mesh = mesh_choice.settle(call.arguments, owner, PROCESS.placement or PlacementConfig())
        call.arguments.update(mesh_shape=mtf.convert_to_shape(mesh.shape_text), mesh_devices=list(mesh.devices))
    return stock(**call.arguments)


@contextlib.contextmanager
def _owned_by(owner: str | None) -> Iterator[None]:
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


@contextlib.contextmanager
def _reported(model_dir: object, mode: Mode) -> Iterator[None]:
    try:
        yield
    except MtflmsError as error:
        has_folder = model_dir and model_dir is not inspect.Parameter.empty
        failures.publish(error, report_folder(model_dir) if has_folder else None, mode)
        raise
