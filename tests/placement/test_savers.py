"""In stock, the Saver of a Keras or a canned Estimator takes the variables to the CPU. With mtflms they stay."""

import numpy as np
import tensorflow as tf

import mtflms
from mtflms.runtime import journal
from tests.graph import models, runs
from tests.graph.child import Child

child = Child(runs.CARDS)
ROWS = np.random.default_rng(0).normal(size=(4096, 64)).astype("f")


def _from_keras(config):
    tf.keras.backend.clear_session()
    tf.keras.utils.set_random_seed(0)
    layers = [tf.keras.layers.Dense(width, "tanh") for width in [64] * 16 + [1]]
    model = tf.keras.Sequential([tf.keras.Input([64], name="x"), *layers])
    model.compile(tf.keras.optimizers.legacy.SGD(0.01), "mse")
    return tf.keras.estimator.model_to_estimator(model, config=config)


def _canned(config):
    """Its second column is sparse, so that some sizes depend on the data."""
    words = tf.feature_column.categorical_column_with_identity("word", 50)
    columns = [tf.feature_column.numeric_column("x", [64]), tf.feature_column.embedding_column(words, 8)]
    return tf.compat.v1.estimator.DNNRegressor([64] * 16, columns, config=config, activation_fn=tf.tanh)


MAKERS = {
    "from Keras": (_from_keras, {"x": ROWS}),
    "canned": (_canned, {"x": ROWS, "word": np.arange(4096)[:, None] % 50}),
}


@child.cases(MAKERS)
def trained(name):
    make, features = MAKERS[name]

    def weights(folder, cards, wrap):
        estimator = wrap(make(models.run_config(folder, cards).replace(tf_random_seed=1)))
        estimator.train(lambda: tf.data.Dataset.from_tensors((features, ROWS[:, :1])).repeat(), steps=2)
        return [estimator.get_variable_value(own) for own in estimator.get_variable_names() if "OBJECT" not in own]

    stock, ours = weights("stock", runs.LARGE, lambda own: own), weights("ours", runs.SMALL, mtflms.wrap_estimator)
    return max(float(np.abs(a - b).max()) for a, b in zip(stock, ours, strict=True)), runs.summary(journal.latest())


def test_it_is_updated_on_the_card_with_the_results_of_stock(trained):
    error, report = trained
    assert error < 1e-5
    assert (report["action"], report["placement"]["verdict"], runs.alarms(report)) == ("rewritten", "ok", [])
