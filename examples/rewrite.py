"""Rewrites the graph of a plain Session. Usage: python rewrite.py MODEL_DIR"""

import sys

import tensorflow.compat.v1 as tf

import mtflms
import toy_model

with tf.Graph().as_default():
    loss, train_op = toy_model.build(*toy_model.batch())
    initialize = tf.global_variables_initializer()
    report = mtflms.rewrite([train_op, loss], mtflms.SwapConfig(budget="40MiB"), report_dir=f"{sys.argv[1]}/mtflms")
    print("bytes that go to the host in each step:", report.devices[0].to_host_bytes)

    with tf.Session() as session:
        session.run(initialize)
        for step in range(5):
            print(f"step {step}: loss {session.run([train_op, loss])[1]:.4f}")
