"""The models that the benchmarks and the tests train: Mesh TF's own transformers, on random tokens."""

from __future__ import annotations

import dataclasses
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gin
import numpy as np

import mtflms


@dataclass(frozen=True)
class Workload:
    """The defaults are `t5-mini`."""

    layers: int = 4
    d_model: int = 256
    d_ff: int = 1024
    heads: int = 4
    d_kv: int = 64
    vocabulary: int = 4096
    batch: int = 8
    inputs: int = 256
    targets: int = 64
    microbatches: int = 1
    model_type: str = "bitransformer"
    gated: bool = False
    adam: bool = False
    dropout: float = 0.1
    dtype: str = "float32"
    mesh: str = ""
    devices: tuple[str, ...] = ()
    recompute_grads: bool = False
    scope: str = ""

    def but(self, **changes: Any) -> Workload:
        return dataclasses.replace(self, **changes)

    @property
    def cards(self) -> int:
        return int(np.prod([int(axis.split(":")[1]) for axis in self.mesh.split(",") if axis]))


MINI = Workload()
NAMED = {
    "t5-mini": MINI,
    "t5-mini-loop": MINI.but(batch=24, microbatches=12),
    "t5-mini-2gpu": MINI.but(mesh="model:2"),
    "t5-mini-bfloat16": MINI.but(batch=2, dtype="bfloat16"),
    "t5-wide-adam": MINI.but(d_model=768, d_ff=3072, heads=12, adam=True, batch=1, inputs=128, targets=32),
    "t5-small": Workload(layers=6, d_model=512, d_ff=2048, heads=8, vocabulary=32128, batch=4, inputs=512, targets=128),
    "t5-long": MINI.but(layers=2, d_model=128, d_ff=512, d_kv=32, batch=1, inputs=2048, targets=128),
    "gated-deep": Workload(
        layers=7, d_model=192, d_ff=512, heads=3, vocabulary=2048, inputs=192, targets=96, gated=True
    ),
    "decoder-only": Workload(layers=5, d_model=320, d_ff=1280, heads=5, batch=4, targets=384, model_type="lm"),
    "long-narrow": Workload(
        layers=3, d_model=128, d_ff=768, d_kv=32, vocabulary=1024, batch=4, inputs=512, targets=256
    ),
}
_BASE = NAMED["t5-small"].but(layers=12, d_model=768, d_ff=3072, heads=12, batch=8)
NAMED |= {  # For a real card. The narrow one has T5-base's graph, to rehearse its start on a software card.
    "t5-small-32": NAMED["t5-small"].but(batch=32),
    "t5-small-loop": NAMED["t5-small"].but(batch=64, microbatches=4),
    "t5-small-bfloat16": NAMED["t5-small"].but(batch=32, dtype="bfloat16"),
    "t5-small-2gpu": NAMED["t5-small"].but(batch=16, mesh="model:2"),
    "t5-base": _BASE,
    "t5-base-4k": _BASE.but(batch=1, inputs=4096, targets=512),
    "t5-base-32k": _BASE.but(batch=1, inputs=32768, targets=512),
    "t5-base-narrow": MINI.but(layers=12, d_model=64, d_ff=256, d_kv=16, vocabulary=512, inputs=128, targets=32),
    "t5-wider-adam": _BASE.but(layers=4, d_model=2048, d_ff=8192, heads=16, d_kv=128, adam=True),
}
# The model of `mtflms selftest`, by width, length and batch. The first is the size that it takes on a large card.
SELFTESTS = {"selftest": (1024, 512, 32), "selftest-small": (64, 128, 8)}
_LAYOUT = "batch:batch,d_ff:model,heads:model,vocab:model"


def _bind(workload: Workload) -> None:
    from mesh_tensorflow.transformer import utils

    tokens = workload.batch // workload.microbatches * max(_lengths(workload).values())
    gin.clear_config()
    gin.parse_config_file(str(Path(utils.__file__).parent / "gin" / "defaults.gin"))
    gin.parse_config(
        f"""
        num_layers = {workload.layers}
        d_model = {workload.d_model}
        d_ff = {workload.d_ff}
        num_heads = {workload.heads}
        d_kv = {workload.d_kv}
        dropout_rate = {workload.dropout}
        Unitransformer.positional_embedding = False
        SelfAttention.relative_attention_type = 'bias_shared'
        DenseReluDense.activation = {["gelu", "linear"] if workload.gated else "relu"!r}
        LayerStack.recompute_grads = {workload.recompute_grads}
        make_bitransformer.encoder_name = '{workload.scope}encoder'
        make_bitransformer.decoder_name = '{workload.scope}decoder'
        serialize_num_microbatches.tokens_per_microbatch_per_replica = {tokens}
        get_variable_dtype.master_dtype = 'float32'
        get_variable_dtype.activation_dtype = '{workload.dtype}'
    """.replace("\n        ", "\n")
    )


def _lengths(workload: Workload) -> dict[str, int]:
    return {"targets": workload.targets} | ({} if workload.model_type == "lm" else {"inputs": workload.inputs})


def model_fn(workload: Workload, model_dir: str) -> Any:
    """Mesh TF's own model_fn for the workload, seeded. Two processes agree only if PYTHONHASHSEED is set."""
    mtflms.compat.install()
    import mesh_tensorflow as mtf
    import tensorflow.compat.v1 as tf
    from mesh_tensorflow.transformer import utils

    def seeded(features: Any, labels: Any, mode: str, params: Any = None, config: Any = None) -> Any:
        _bind(workload)
        random.seed(0)
        tf.set_random_seed(0)
        mesh, layout = mtf.convert_to_shape(workload.mesh), mtf.convert_to_layout_rules(_LAYOUT)
        return utils.tpu_estimator_model_fn(
            model_type=workload.model_type,
            transformer_model=utils.build_model(
                workload.model_type, workload.vocabulary, workload.vocabulary, layout, mesh
            ),
            vocabulary=None,
            model_dir=model_dir,
            use_tpu=False,
            mesh_shape=mesh,
            layout_rules=layout,
            batch_size=workload.batch,
            sequence_length=_lengths(workload),
            autostack=True,
            keep_checkpoint_max=2,
            save_checkpoints_steps=10**6,
            learning_rate_schedule=1e-4 if workload.adam else 1e-2,
            optimizer=mtf.optimize.AdamWeightDecayOptimizer if workload.adam else mtf.optimize.AdafactorOptimizer,
            mesh_devices=list(workload.devices) or [f"gpu:{card}" for card in range(workload.cards)],
        )(features, labels, mode, params, config)

    return seeded


def input_fn(workload: Workload, skip: int = 0) -> Any:
    """The same random tokens each time, from batch `skip` on."""
    import tensorflow.compat.v1 as tf

    def batches(params: Any = None) -> Any:
        rng = np.random.default_rng(0)
        tokens = {
            name: rng.integers(2, workload.vocabulary, (8, workload.batch, length), dtype=np.int32)
            for name, length in _lengths(workload).items()
        }
        return tf.data.Dataset.from_tensor_slices(tokens).repeat().skip(skip)

    return batches
