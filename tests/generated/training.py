"""The backward pass and the updates of a Recipe, around its Model."""

import contextlib

import tensorflow.compat.v1 as tf

from tests.generated.model import FEATURES, Model

_MICROBATCHES = 2


class _ByHand(tf.train.Optimizer):
    """Momentum with weight decay, written with plain assignments as BERT's optimizer is."""

    def __init__(self, model):
        super().__init__(False, "by_hand")
        self._model = model

    def apply_gradients(self, pairs, global_step=None, name=None):
        assignments = []
        for gradient, weight in pairs:
            name = next(name for name, own in self._model.variables.items() if own is weight)
            slot = self._model.variable(f"momentum_{name}", weight.shape)
            momentum = 0.8 * slot + tf.convert_to_tensor(gradient)
            assignments += [weight.assign(weight - 0.3 * (momentum + 0.01 * weight)), slot.assign(momentum)]
        return tf.group(assignments)


_OPTIMIZERS = {  # Each epsilon is large, or else the last bits of a tiny gradient would decide its update.
    "sgd": lambda model: tf.train.GradientDescentOptimizer(0.5),
    "momentum": lambda model: tf.train.MomentumOptimizer(0.3, 0.8),
    "adam": lambda model: tf.train.AdamOptimizer(0.02, 0.8, 0.9, epsilon=0.01),
    "adagrad": lambda model: tf.train.AdagradOptimizer(0.05, 0.01),
    "rmsprop": lambda model: tf.train.RMSPropOptimizer(0.1, 0.5, 0.5, epsilon=0.01),
    "by_hand": _ByHand,
}


@contextlib.contextmanager
def behaviour_of(recipe):
    """Chooses the kind of control flow, and of the global step, for the graphs that are built inside."""
    if recipe.control_flow == 1:
        tf.disable_control_flow_v2()
    if recipe.variables == "ref":
        tf.disable_resource_variables()
    try:
        yield
    finally:
        tf.enable_control_flow_v2()
        tf.enable_resource_variables()


class Training:
    def __init__(self, recipe, step):
        self.recipe, self.model = recipe, Model(recipe, step)
        self._optimizer = self._inner = _OPTIMIZERS[recipe.optimizer](self.model)
        if recipe.schedule == "loss_scale":
            # The first step overflows, and is skipped.
            scale = tf.train.experimental.DynamicLossScale(2.0**127, increment_period=2, multiplier=2.0**60)
            self._optimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer(self._optimizer, scale)
        self._gradients = []

    def variables(self):
        """Those of a program that ran eagerly, which has no collection of them."""
        found = {"step": self.model.step, **self.model.variables}
        for kind in self._inner.get_slot_names():
            slots = {f"{name}/{kind}": self._inner.get_slot(own, kind) for name, own in self.model.variables.items()}
            found |= {name: slot for name, slot in slots.items() if slot is not None}
        slots = set(map(id, found.values()))
        others = [variable for variable in self._optimizer.variables() if id(variable) not in slots]
        return found | {f"optimizer/{n}": variable for n, variable in enumerate(others)}

    def step(self, features):
        """Returns the train op and the loss."""
        recipe, model = self.recipe, self.model
        model.pending = []
        loss, pairs = (self._in_microbatches if recipe.schedule == "microbatches" else self._backward)(**features)
        if recipe.clips:
            clipped, _ = tf.clip_by_global_norm([gradient for gradient, _ in pairs], 0.25)
            pairs = [(gradient, weight) for gradient, (_, weight) in zip(clipped, pairs, strict=True)]
        self._gradients = [gradient for gradient, _ in pairs]
        pending = _join(recipe.joins[0], model.pending, loss)
        with tf.control_dependencies([pending] * recipe.updates_first):
            update = getattr(self, f"_{recipe.schedule}", self._optimizer.apply_gradients)(pairs)
        done = _join(recipe.joins[1], [update] + [pending] * (not recipe.updates_first), loss)
        with tf.control_dependencies([done, loss]):
            last = [model.step.assign_add(1), *(self._averages() if recipe.averages else ())]
        return _join(recipe.joins[2], last, loss), loss

    def summarize(self, loss):
        """A loop's activations cannot be fetched."""
        activation = loss if self.recipe.schedule == "microbatches" else self.model.hidden
        shown = {"loss": loss, "activation": activation, "gradient": self._gradients[0]}
        for kind in self.recipe.summaries:
            tf.summary.scalar(kind, tf.norm(shown[kind]))

    def _backward(self, points, training):
        loss = self.model.loss(points, training)
        # Without gates or a norm to wait for, an update of a ref variable races with the gradients that read it.
        is_safe = self.recipe.clips or self.recipe.variables == "resource"
        gates = self._optimizer.GATE_NONE if is_safe and self.recipe.seed % 2 else self._optimizer.GATE_OP
        if self.recipe.schedule == "loss_scale":
            return loss, self._optimizer.compute_gradients(4 * loss, self.model.weights, gates)
        weights = self.model.weights
        return loss, list(zip(tf.gradients(loss, weights, gate_gradients=bool(gates)), weights, strict=True))

    def _in_microbatches(self, points, training):
        self.model.loss(points, training)  # It makes the variables. In a function it also runs, and nothing reads it.
        pieces, weights = tf.reshape(points, [_MICROBATCHES, -1, FEATURES]), self.model.weights

        def body(n, total, sums):
            loss = self.model.loss(pieces[n], training)
            gradients = map(tf.convert_to_tensor, tf.gradients(loss, weights))
            added = [tf.reshape(own + new, own.shape) for own, new in zip(sums, gradients, strict=True)]
            return n + 1, total + loss, added

        zeros = [tf.zeros(weight.shape) for weight in weights]
        _, loss, sums = tf.while_loop(lambda n, *_: n < _MICROBATCHES, body, (0, 0.0, zeros), parallel_iterations=1)
        sums = tf.tuple(sums, control_inputs=[loss])
        return loss, [(own / _MICROBATCHES, weight) for own, weight in zip(sums, weights, strict=True)]

    def _accumulate(self, pairs):
        sums = [self.model.variable(f"sum_{n}", weight.shape) for n, (_, weight) in enumerate(pairs)]
        added = [own.assign_add(tf.convert_to_tensor(gradient)) for own, (gradient, _) in zip(sums, pairs, strict=True)]

        def apply():
            means = [(own / 2, weight) for own, (_, weight) in zip(added, pairs, strict=True)]
            with tf.control_dependencies([self._optimizer.apply_gradients(means)]):
                return tf.group([own.assign(tf.zeros(own.shape)) for own in sums])

        with tf.control_dependencies(added):
            return tf.cond(tf.equal(self.model.step % 2, 1), apply, tf.no_op)

    def _skip(self, pairs):
        is_sound = tf.logical_and(tf.is_finite(tf.global_norm(self._gradients)), tf.not_equal(self.model.step, 1))
        skipped = self.model.variable("skipped")
        return tf.cond(
            is_sound, lambda: self._optimizer.apply_gradients(pairs), lambda: tf.group(skipped.assign_add(1.0))
        )

    def _rotate(self, pairs):
        """Each step updates another half of the weights."""

        def apply(own):
            with tf.control_dependencies([self._optimizer.apply_gradients(own)]):
                return tf.constant(len(own))

        branches = [lambda n=n: apply(pairs[n::2]) for n in range(2)]
        with tf.control_dependencies([getattr(gradient, "values", gradient) for gradient in self._gradients]):
            return tf.switch_case(tf.cast(self.model.step, tf.int32) % 2, branches)

    def _averages(self):
        averages = [self.model.variable(f"average_{n}", weight.shape) for n, weight in enumerate(self.model.weights)]
        # Used as it is, a ref variable shows its buffer, so what waits for an update sees it. TensorFlow's own
        # ExponentialMovingAverage counts on that.
        values = [weight.read_value() if self.recipe.averages == "read" else weight for weight in self.model.weights]
        return [average.assign_sub(0.5 * (average - value)) for average, value in zip(averages, values, strict=True)]


def _join(kind, parts, loss):
    """An op that waits for all `parts`, in one of the ways in which programs write that."""
    parts = [part if isinstance(part, tf.Operation | tf.Tensor) else part.op for part in parts]
    if kind == "group":
        return tf.group(parts)
    if kind == "nested_groups":
        return tf.group(tf.group([tf.group(part) for part in parts]), tf.no_op())
    if kind == "tuple":
        return tf.tuple([loss], control_inputs=parts)[0].op
    with tf.control_dependencies(parts):
        if kind == "no_op":
            return tf.no_op()
        if kind == "identity":
            return tf.identity(loss).op
        unread = tf.sqrt(loss)
    return tf.group(tf.group(unread))
