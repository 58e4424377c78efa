"""The shape that is planned for is the largest that the pipeline really gives, or is left open. It is never guessed."""

import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from mtflms import compat
from mtflms.graph.capture.input_pipelines import largest_batch

compat.install()


def _rows(count=40):
    return tf.data.Dataset.from_tensors(tf.ones([6, 4])).repeat(count)


def _records():
    feature = tf.train.Feature(float_list=tf.train.FloatList(value=[1, 2, 3]))
    record = tf.train.Example(features=tf.train.Features(feature={"x": feature})).SerializeToString()
    return tf.data.Dataset.from_tensors(record).repeat(20)


def _of_any_length():
    return tf.data.Dataset.range(1, 9).map(lambda n: tf.ones([n]))


def _in_python(x):
    return tf.ensure_shape(tf.numpy_function(lambda x: np.repeat(x, 3, 0), [x], tf.float32), [None, 6, 4])


def _planned_and_real(make, iterate=tf.data.make_one_shot_iterator):
    with tf.Graph().as_default(), tf.Session() as session:
        iterator = iterate(make())
        outputs = tf.nest.flatten(iterator.get_next())
        planned = [tuple(shape) if shape.is_fully_defined() else None for shape in largest_batch(outputs[0].op)]
        if iterate is tf.data.make_initializable_iterator:
            session.run(iterator.initializer)
        seen = []
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                seen.append([value.shape for value in session.run(outputs)])
    return planned, [tuple(np.max(own, 0).tolist()) for own in zip(*seen, strict=True)]


SIZED = {
    "batch": lambda: _rows().batch(16).prefetch(1),
    "flattened": lambda: _rows().batch(16).map(lambda x: tf.reshape(x, [-1, 4])),
    "doubled": lambda: _rows().batch(16).map(lambda x: tf.concat([x, x], 0), num_parallel_calls=2),
    "two sizes": lambda: _rows().batch(16).map(lambda x: (tf.reshape(x, [-1]), tf.transpose(x, [1, 0, 2]))),
    "from its shape": lambda: _rows().batch(16).map(lambda x: tf.zeros([tf.shape(x)[0], 7])),
    "in a call": lambda: _rows().batch(16).map(tf.function(lambda x: tf.tile(x, [3, 1, 1]))),
    "captured": lambda: _rows().batch(16).map(lambda x, more=tf.ones([5, 6, 4]): tf.concat([x, more], 0)),  # noqa: B008
    "parsed": lambda: _records().batch(8).map(lambda x: tf.parse_example(x, {"x": tf.FixedLenFeature([3], "float32")})),
    "batched twice": lambda: _rows(32).batch(4).batch(2),
    "zipped": lambda: tf.data.Dataset.zip((_rows().batch(4), _rows().batch(8))),
    "joined": lambda: _rows().batch(4).concatenate(_rows().batch(8)),
    "padded": lambda: _of_any_length().padded_batch(3, [12]),
    "fused": lambda: _rows().apply(tf.data.experimental.map_and_batch(tf.transpose, 16)),
}
OPEN = {
    "by Python": lambda: _rows().batch(16).map(_in_python),
    "by the data": lambda: _rows().batch(16).map(lambda x: tf.boolean_mask(x, tf.reduce_sum(x, 2) > 0)),
    "padded to the longest": lambda: _of_any_length().padded_batch(3),
    "inside a flat map": lambda: _rows().batch(2).flat_map(lambda x: tf.data.Dataset.from_tensors(tf.tile(x, [9] * 3))),
}


@pytest.mark.parametrize("iterate", [tf.data.make_one_shot_iterator, tf.data.make_initializable_iterator])
@pytest.mark.parametrize("name", SIZED)
def test_the_largest_batch_is_found(name, iterate):
    planned, real = _planned_and_real(SIZED[name], iterate)
    assert planned == real


@pytest.mark.parametrize("name", OPEN)
def test_a_size_that_the_ops_do_not_show_stays_open(name):
    assert _planned_and_real(OPEN[name])[0] == [None]


@pytest.mark.parametrize("seed", range(12))
def test_any_pipeline_is_sized_as_it_runs(seed):
    rng = random.Random(seed)
    stages = [
        lambda data: data.map(lambda x: tf.reshape(x, [-1, 2])),
        lambda data: data.map(lambda x: tf.concat([x, x], 0)),
        lambda data: data.map(tf.transpose),
        lambda data: data.map(lambda x: x[:3]),
        lambda data: data.batch(2),
        lambda data: data.shuffle(4, seed=1).prefetch(1),
        lambda data: data.filter(lambda x: tf.size(x) > 0),
    ]

    def make():
        data = tf.data.Dataset.from_tensors(tf.ones([6, 4])).repeat(256).batch(4)
        for stage in rng.choices(stages, k=3):
            data = stage(data)
        return data

    planned, real = _planned_and_real(make)
    assert planned == real
