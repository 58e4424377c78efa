"""Every function of another library that mtflms wraps, and the one mechanism that wraps them.

A Patch replaces its function once, on first use. From then on the function calls the wrappers that have been added,
the latest first, and behaves as stock while there are none. A wrapper takes what it wraps as its first argument.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

Wrapper = Callable[..., Any]
Stock = Callable[..., Any]  # A wrapper's first argument: the library's function, inside any earlier wrappers.


class Patch:
    """`owner` is a module, or `module:Class`. It is not imported until a wrapper is added."""

    def __init__(self, owner: str, name: str) -> None:
        self._owner, self._name = owner, name
        self._wrappers: tuple[Wrapper, ...] = ()

    @functools.cached_property
    def stock(self) -> Callable[..., Any]:
        """The library's own function. Asking for it puts the patch in its place."""
        owner = pkgutil.resolve_name(self._owner)
        if "stock" in vars(self):  # Importing the owner has itself added a wrapper, through `when_imported`.
            return self.stock
        found = getattr(owner, self._name)
        stock = found.__get__ if isinstance(found, property) else found

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            call = stock
            for wrapper in self._wrappers:
                call = functools.partial(wrapper, call)
            return call(*args, **kwargs)

        setattr(owner, self._name, property(patched) if isinstance(found, property) else patched)
        return stock

    def add(self, wrapper: Wrapper) -> None:
        """Holds for the rest of the process. A wrapper that is there already is not added again."""
        _ = self.stock
        if wrapper not in self._wrappers:
            self._wrappers += (wrapper,)

    def remove(self, wrapper: Wrapper) -> None:
        self._wrappers = tuple(own for own in self._wrappers if own != wrapper)

    @contextlib.contextmanager
    def added(self, wrapper: Wrapper) -> Iterator[None]:
        self.add(wrapper)
        try:
            yield
        finally:
            self.remove(wrapper)


# Sessions and functions, whose runs go through the pipeline.
_SESSION = "tensorflow.python.client.session:BaseSession"
SESSION_INIT = Patch(_SESSION, "__init__")
SESSION_RUN = Patch(_SESSION, "run")
SESSION_DO_RUN = Patch(_SESSION, "_do_run")
SESSION_MAKE_CALLABLE = Patch(_SESSION, "make_callable")
SESSION_CALLABLE_FROM_OPTIONS = Patch(_SESSION, "_make_callable_from_options")
SESSION_PARTIAL_RUN_SETUP = Patch(_SESSION, "partial_run_setup")
FUNCTION_CALL = Patch("tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction", "_call_flat")
TAPE_GRADIENT = Patch("tensorflow.python.eager.backprop:GradientTape", "gradient")

# Eager variables, which may be made on the host.
_VARIABLES = "tensorflow.python.ops.resource_variable_ops"
VARIABLE_INITS = [  # The second makes those of a function's first trace.
    Patch(f"{_VARIABLES}:ResourceVariable", "_init_from_args"),
    Patch("tensorflow.python.eager.polymorphic_function.polymorphic_function:UnliftedInitializerVariable", "__init__"),
]
VARIABLE_HANDLE = Patch(_VARIABLES, "_variable_handle_from_shape_and_dtype")
VARIABLE_DEVICE = Patch(f"{_VARIABLES}:BaseResourceVariable", "device")
VARIABLE_ACCESSES = [Patch(f"{_VARIABLES}:BaseResourceVariable", name) for name in ("read_value", "assign")]
RANDOM_SEED = Patch("tensorflow.python.framework.random_seed", "get_seed")
RANDOM_DRAWS = [
    Patch("tensorflow.python.ops.gen_random_ops", name)
    for name in ("random_uniform", "random_standard_normal", "truncated_normal")
]
EAGER_OP = Patch("tensorflow.python.pywrap_tfe", "TFE_Py_FastPathExecute")
COLOCATE_WITH = Patch("tensorflow.python.framework.ops", "_colocate_with_for_gradient")

# Keras's loops over several steps. Keras 2 has two names, and only one of Keras 2 and 3 is called `keras`.
KERAS_2_FUNCTIONS = {
    module: {mode: Patch(f"{module}:Model", f"make_{mode}_function") for mode in ("train", "test", "predict")}
    for module in ("keras.src.engine.training", "tf_keras.src.engine.training")
}
KERAS_3_MODEL = "keras.src.models.model"
KERAS_3_FUNCTION = Patch(f"{KERAS_3_MODEL}:Model", "_make_function")

# Where arrays become the tensors of an input pipeline.
DATASET_ELEMENT = Patch("tensorflow.python.data.util.structure", "normalize_element")
KERAS_2_ARRAYS = {
    module: Patch(module, "_process_tensorlike")
    for module in ("keras.src.engine.data_adapter", "tf_keras.src.engine.data_adapter")
}

# Estimators.
_ESTIMATOR = "tensorflow_estimator.python.estimator.estimator:Estimator"
ESTIMATOR_INIT = Patch(_ESTIMATOR, "__init__")
ESTIMATOR_TRAIN = Patch(_ESTIMATOR, "train")
ESTIMATOR_TRAIN_MODEL = Patch(_ESTIMATOR, "_train_model")
ESTIMATOR_EVALUATE = Patch(_ESTIMATOR, "evaluate")
ESTIMATOR_PREDICT = Patch(_ESTIMATOR, "predict")
ESTIMATOR_EXPORT = Patch(_ESTIMATOR, "export_saved_model")
ESTIMATOR_EXPORT_ALL = Patch(_ESTIMATOR, "_export_all_saved_models")
ESTIMATOR_CALL_MODEL_FN = Patch(_ESTIMATOR, "_call_model_fn")
ESTIMATOR_SAVED_STEP = Patch("tensorflow_estimator.python.estimator.estimator", "_load_global_step_from_checkpoint_dir")

# Where TensorFlow opens the cards.
CONTEXT_START = Patch("tensorflow.python.eager.context:Context", "ensure_initialized")
SERVER_DEF = Patch("tensorflow.python.training.server_lib", "_make_server_def")

# Checkpoints and summaries.
_SAVER = "tensorflow.python.training.basic_session_run_hooks:CheckpointSaverHook"
SAVER_SAVE = Patch(_SAVER, "_save")
SAVER_CALLBACKS = [Patch(_SAVER, name) for name in ("begin", "after_create_session", "before_run", "after_run", "end")]
CHECKPOINTS_ITERATOR = Patch("tensorflow.compat.v1:train", "checkpoints_iterator")
INIT_FROM_CHECKPOINT = Patch("tensorflow.compat.v1:train", "init_from_checkpoint")
LIST_VARIABLES = [Patch(f"{module}:train", "list_variables") for module in ("tensorflow", "tensorflow.compat.v1")]
EVENT_WRITER_INIT = Patch("tensorflow.python.summary.writer.event_file_writer:EventFileWriter", "__init__")

# TensorFlow's functions that change files, which `verify` and `plan` keep out of a model_dir.
_FILE_IO = "tensorflow.python.lib.io._pywrap_file_io"
FILE_OPEN_TO_WRITE = Patch(_FILE_IO, "WritableFile")
FILE_WRITE = Patch(_FILE_IO, "WriteStringToFile")
FILE_DELETE = Patch(_FILE_IO, "DeleteFile")
FILE_DELETE_TREE = Patch(_FILE_IO, "DeleteRecursively")
FILE_RENAME = Patch(_FILE_IO, "RenameFile")
FILE_COPY = Patch(_FILE_IO, "CopyFile")

# Programs that were written for TensorFlow 1, or for IBM's build of it.
IMPORT = Patch("builtins", "__import__")
_GPU_OPTIONS = "tensorflow.core.protobuf.config_pb2:GPUOptions.Experimental"
GPU_OPTIONS_INIT = Patch(_GPU_OPTIONS, "__init__")
GPU_OPTIONS_SETATTR = Patch(_GPU_OPTIONS, "__setattr__")

# Gin's saving of the operative config.
GIN_SAVER = Patch("gin.tf.utils:GinConfigSaverHook", "after_create_session")
GIN_OPERATIVE_CONFIG = Patch("gin.config", "operative_config_str")
GIN_MARKDOWN = Patch("gin.config", "markdown")

# Mesh TF.
_MESH_UTILS = "mesh_tensorflow.transformer.utils"
MESH_RUN = Patch(_MESH_UTILS, "run")
MESH_GET_ESTIMATOR = Patch(_MESH_UTILS, "get_estimator")
MESH_PARSE_GIN = Patch(_MESH_UTILS, "parse_gin_defaults_and_flags")
MESH_READ_INPUTS = Patch(_MESH_UTILS, "get_inputs_from_file")
MESH_WRITE_LINES = Patch(_MESH_UTILS, "write_lines_to_file")
MESH_PLACEMENT_INIT = Patch("mesh_tensorflow.placement_mesh_impl:PlacementMeshImpl", "__init__")
MESH_COPY_TO_MASTERS = Patch("mesh_tensorflow.ops:Lowering", "copy_slices_to_masters")

# T5.
_T5_MODEL = "t5.models.mtf_model:MtfModel"
T5_ESTIMATOR = Patch(_T5_MODEL, "estimator")
T5_TRAIN = Patch(_T5_MODEL, "train")
T5_FINETUNE = Patch(_T5_MODEL, "finetune")
T5_PARSE_OPERATIVE_CONFIG = Patch("t5.models.mtf_model", "_parse_operative_config")
T5_GET_VOCABULARY = Patch("t5.models.utils", "get_vocabulary")
