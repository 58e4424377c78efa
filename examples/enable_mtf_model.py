"""T5's MtfModel, as in a notebook, after one call of `enable`. Usage: python enable_mtf_model.py MODEL_DIR"""

import sys
from pathlib import Path

import mtflms

mtflms.enable(mtflms.SwapConfig(budget="40MiB"))

import gin
import seqio
import t5.models
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import utils

tf.disable_v2_behavior()


def rows(split, shuffle_files, seed=None):
    words = [f"number {n}" for n in range(100)]
    return tf.data.Dataset.from_tensor_slices({"inputs": words, "targets": [word[::-1] for word in words]})


text = seqio.Feature(seqio.ByteVocabulary())
seqio.TaskRegistry.add(
    "backwards",
    source=seqio.FunctionDataSource(rows, splits=["train"]),
    preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
    output_features={"inputs": text, "targets": text},
)

# A new, tiny model. `model.finetune` would read all this from the pretrained model's folder.
gin.parse_config_file(str(Path(utils.__file__).parent / "gin" / "defaults.gin"))
gin.parse_config(["num_layers = 2", "d_model = 64", "d_ff = 256", "num_heads = 4", "d_kv = 16"])

# No mesh_shape and no mesh_devices: they default to the cards that are there.
model = t5.models.MtfModel(sys.argv[1], tpu=None, batch_size=8, sequence_length=128, learning_rate_schedule=0.01)
model.train("backwards", steps=5)
