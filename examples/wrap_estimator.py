"""Wraps an Estimator that you already have. Usage: python wrap_estimator.py MODEL_DIR"""

import sys

import tensorflow.compat.v1 as tf

import mtflms
import toy_model

estimator = tf.estimator.Estimator(toy_model.model_fn, model_dir=sys.argv[1])
estimator = mtflms.wrap_estimator(estimator, mtflms.SwapConfig(budget="40MiB"))
estimator.train(toy_model.input_fn, steps=5)
print(estimator.evaluate(toy_model.input_fn, steps=1))
