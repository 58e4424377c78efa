"""A Mesh TF program that mtflms enters through Gin alone. Usage: python gin_switch.py MODEL_DIR"""

import sys
from pathlib import Path

import gin

# These three lines can be in any Gin file of a program that calls `utils.run`.
SWITCH = """
import mtflms
run.train_model_fn = @mtflms.train_model
SwapConfig.budget = '40MiB'
"""
MODEL = """
num_layers = 2
d_model = 64
d_ff = 256
num_heads = 4
d_kv = 16
get_variable_dtype.activation_dtype = 'float32'
run.mesh_shape = ''
run.mesh_devices = ['gpu:0']
run.batch_size = 8
run.sequence_length = 128
run.train_steps = 5
"""

# Only because Mesh TF cannot be imported on TensorFlow 2.13 and later without it.
import mtflms.compat

mtflms.compat.install()

import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import utils

tf.disable_v2_behavior()


class Vocabulary:
    vocab_size = 128


def copy_task(sequence_length, vocabulary, dataset_split):
    def example(_):
        tokens = tf.random.uniform([sequence_length["inputs"]], 2, vocabulary.vocab_size, tf.int32)
        return {"inputs": tokens, "targets": tokens}

    return tf.data.Dataset.range(1000).map(example)


gin.parse_config_file(str(Path(utils.__file__).parent / "gin" / "defaults.gin"))
gin.parse_config(MODEL + SWITCH)
utils.run(None, None, None, None, model_dir=sys.argv[1], vocabulary=Vocabulary(), train_dataset_fn=copy_task)
