"""Wraps a model_fn, for when other code makes the Estimator. Usage: python wrap_model_fn.py MODEL_DIR"""

import sys

import tensorflow.compat.v1 as tf

import mtflms
import toy_model

model_fn = mtflms.wrap_model_fn(toy_model.model_fn, mtflms.SwapConfig(budget="40MiB"))
tf.estimator.Estimator(model_fn, model_dir=sys.argv[1]).train(toy_model.input_fn, steps=5)
