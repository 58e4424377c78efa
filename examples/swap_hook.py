"""Adds a hook to one call of `train`, and changes nothing else. Usage: python swap_hook.py MODEL_DIR"""

import sys

import tensorflow.compat.v1 as tf

import mtflms
import toy_model

estimator = tf.estimator.Estimator(toy_model.model_fn, model_dir=sys.argv[1])
estimator.train(toy_model.input_fn, steps=5, hooks=[mtflms.SwapHook(mtflms.SwapConfig(budget="40MiB"))])
