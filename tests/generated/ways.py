"""Trains a Recipe with stock TensorFlow, and through each way into mtflms.

Each function takes the Recipe and a Budget, or None for stock, and returns a Run.
"""

import itertools
import re
import tempfile
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf2
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.devices.options import with_exact_chunks
from mtflms.units import MIB
from tests.generated.model import FEATURES, batch
from tests.generated.recipes import STEPS
from tests.generated.training import Training, behaviour_of
from tests.graph.models import on_cards

_MOST_MIB = 400  # Of the card's 512.
CONFIG = with_exact_chunks(on_cards("0"))


@dataclass
class Run:
    """Each variable's value before and after, and what the steps returned, all by name."""

    first: dict = field(default_factory=dict)
    last: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)
    has_summaries: bool = True  # An Estimator fetches them in steps of its own choosing.
    peak_bytes: int = 0


class Budget:
    """Half of stock's peak, or else little more than the smallest that a refusal names.

    Stock's own peak is tried before anything larger, and may not be refused.
    """

    def __init__(self, recipe, stock_bytes, starts_at_half):
        self._recipe, self._stock_bytes, self.refusal = recipe, stock_bytes, ""
        self.bytes = stock_bytes // 2 if starts_at_half else min(MIB, stock_bytes)

    def swap(self, points=None):
        """A way in that does not see the batches needs the largest shape of the input `points`."""
        recipe = self._recipe
        shapes = {points: [max(recipe.rows), FEATURES]} if points and len(set(recipe.rows)) > 1 else {}
        return mtflms.SwapConfig(
            budget=self.bytes, link_bandwidth=recipe.link, recompute=recipe.recompute, shapes=shapes
        )

    def raised_until(self, fits):
        while True:
            try:
                return fits()
            except mtflms.DoesNotFitError as error:
                smallest = re.search(r"budget='([\d.]+)MiB'", str(error))
                if not smallest or not self.bytes < min(float(smallest[1]) * MIB, self._stock_bytes):
                    raise
                self.bytes, self.refusal = int(min(float(smallest[1]) * self._recipe.room, _MOST_MIB) * MIB), str(error)
                if float(smallest[1]) * MIB > self._stock_bytes:
                    self.bytes = self._stock_bytes


def _specs(recipe):
    rows = recipe.rows[0] if len(set(recipe.rows)) == 1 else None
    return {
        "points": tf.TensorSpec([rows, FEATURES], name="points"),
        "training": tf.TensorSpec([], tf.bool, "training"),
    }


def _dataset(recipe):
    batches = [batch(recipe, step) for step in range(STEPS)]
    points, ends = np.concatenate([own["points"] for own in batches]), np.cumsum([0, *recipe.rows])

    def take(start, end, training):
        rows = tf.ensure_shape(tf.constant(points)[start:end], _specs(recipe)["points"].shape)
        return {"points": rows, "training": training}

    pieces = tf.data.Dataset.from_tensor_slices((ends[:-1], ends[1:], list(recipe.training)))
    return pieces.map(tf.autograph.experimental.do_not_convert(take))


class SessionProgram:
    """The program as a Session's user writes it, in the default graph."""

    def __init__(self, recipe, features=None):
        self.recipe, self.placeholders = recipe, {}
        if features is None and recipe.feeds:
            features = {name: tf.placeholder(own.dtype, own.shape, name) for name, own in _specs(recipe).items()}
            self.placeholders = features
        elif features is None:
            with tf.device("/cpu:0"):
                features = tf.data.make_one_shot_iterator(_dataset(recipe)).get_next()
        self.features, self.points = features, features["points"]
        with behaviour_of(recipe):
            training = Training(recipe, tf.train.get_or_create_global_step())
            self.train_op, self.loss = training.step(features)
            training.summarize(self.loss)
        self.summaries = tf.get_collection(tf.GraphKeys.SUMMARIES)
        self.variables = {variable.op.name: variable for variable in tf.global_variables()}

    def train(self, session):
        run = Run(first=session.run(self.variables))
        for step in range(STEPS):
            feeds = {tensor: batch(self.recipe, step)[name] for name, tensor in self.placeholders.items()}
            _, loss, *summaries = session.run([self.train_op, self.loss, *self.summaries * (step % 2)], feeds)
            run.results[f"loss of step {step}"] = loss
            for value in (value for own in summaries for value in tf.Summary.FromString(own).value):
                run.results[f"summary {value.tag} of step {step}"] = value.simple_value
            self.after(step, session, run)
        run.last = session.run(self.variables)
        return run

    def after(self, step, session, run):
        if self.recipe.interrupts and step == 1:
            feeds = {tensor: batch(self.recipe, 0)[name] for name, tensor in self.features.items()}
            run.results["loss alone"] = session.run(self.loss, feeds)


def _in_a_session(recipe, prepare=lambda program: None):
    with tf.Graph().as_default():
        program = SessionProgram(recipe)
        initializer = tf.global_variables_initializer()
        prepare(program)
        with tf.Session(config=CONFIG) as session:
            session.run(initializer)
            return program.train(session)


def session(recipe, budget):
    if budget:
        mtflms.enable(budget.swap())
    return _in_a_session(recipe)


def rewrite(recipe, budget):
    def prepare(program):
        """A refusal leaves the graph as it was."""
        fetches, points = [program.train_op, program.loss], program.points.name
        budget.raised_until(lambda: mtflms.rewrite(fetches, budget.swap(points), session_config=CONFIG))

    return _in_a_session(recipe, prepare)


def hook(recipe, budget):
    with tf.Graph().as_default():
        program = SessionProgram(recipe)
        hooks = [mtflms.SwapHook(budget.swap(program.points.name), [program.train_op, program.loss])]
        with tf.train.SingularMonitoredSession(hooks, config=CONFIG) as monitored:
            return program.train(monitored)


class _Recorder(tf.train.SessionRunHook):
    def __init__(self, program, run):
        self._program, self._run, self._steps = program, run, itertools.count()

    def after_create_session(self, session, coord):
        self._run.first = session.run(self._program.variables)

    def before_run(self, run_context):
        return tf.train.SessionRunArgs(self._program.loss)

    def after_run(self, run_context, run_values):
        step = next(self._steps)
        self._run.results[f"loss of step {step}"] = run_values.results
        self._program.after(step, run_context.session, self._run)

    def end(self, session):
        self._run.last = session.run(self._program.variables)


def estimator(recipe, budget):
    """The seed chooses among the two wrappers and the hook."""
    run, swap, entry = Run(), budget.swap("points"), recipe.seed % 3

    def model_fn(features, mode):
        program = SessionProgram(recipe, features)
        return tf.estimator.EstimatorSpec(
            mode, None, program.loss, program.train_op, training_hooks=[_Recorder(program, run)]
        )

    with tempfile.TemporaryDirectory() as folder:
        # With no checkpoints, which take most of the time of so short a run.
        config = tf.estimator.RunConfig(folder, None, 2, None, None, CONFIG, log_step_count_steps=None)
        model = tf.estimator.Estimator(mtflms.wrap_model_fn(model_fn, swap) if entry == 0 else model_fn, config=config)
        model = mtflms.wrap_estimator(model, swap) if entry == 1 else model
        # In a step that finds the input at its end, stock too may run the updates that need no batch.
        model.train(lambda: _dataset(recipe), [mtflms.SwapHook(swap)] * (entry == 2), STEPS)
        tf.summary.FileWriterCache.clear()
    run.has_summaries = False
    return run


def _eagerly(recipe, budget, train):
    if budget:
        mtflms.enable(budget.swap())
    tf2.random.set_seed(None)
    training, run = Training(recipe, tf2.Variable(0, False, dtype=tf.int64)), Run()
    step = tf2.function(lambda features: training.step(features)[1], [_specs(recipe)], autograph=False)
    step.get_concrete_function()  # It makes the variables.
    run.first = {name: variable.numpy() for name, variable in training.variables().items()}

    def after(number, loss):
        run.results[f"loss of step {number}"] = float(loss)
        if recipe.interrupts and number == 1:
            tf2.random.set_seed(None)

    train(step, after)
    run.last = {name: variable.numpy() for name, variable in training.variables().items()}
    return run


def function(recipe, budget):
    return _eagerly(recipe, budget, lambda step, after: [after(n, step(batch(recipe, n))) for n in range(STEPS)])


def keras(recipe, budget):
    """`fit` takes the batches inside its own function, which calls the step's."""

    def fit(step, after):
        class Model(tf2.keras.Model):
            def train_step(self, features):
                return {"loss": step(features)}

        model = Model()
        model.compile()
        recorder = tf2.keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda number, logs: after(number, logs["loss"])
        )
        model.fit(_dataset(recipe), verbose=0, callbacks=[recorder])

    return _eagerly(recipe, budget, fit)


# Each way in, and the stock run that is its reference. `enable` lasts for the process, so what calls it comes last.
WAYS = {
    "rewrite": (rewrite, session),
    "hook": (hook, session),
    "estimator": (estimator, session),
    "session": (session, session),
    "function": (function, function),
    "keras": (keras, function),
}
