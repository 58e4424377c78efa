"""The forward pass of a Recipe. The same code builds it in a graph and in a `tf.function`."""

import zlib

import numpy as np
import tensorflow.compat.v1 as tf

FEATURES, VOCABULARY = 4, 192

ACTIVATIONS = {  # All are smooth, so that a last bit never tips a value over an edge. Grappler rewrites most.
    "tanh": tf.tanh,
    "sigmoid": lambda x: 1 / (1 + tf.exp(-x)),
    "expm1": lambda x: tf.exp(tf.tanh(x)) - 1,
    "log1p": lambda x: tf.log(1 + tf.square(x)),
    "gelu": lambda x: 0.5 * x * (1 + tf.erf(x / np.sqrt(2))),
    "rsqrt": lambda x: x / tf.sqrt(1 + tf.pow(x, 2)),
    "cube": lambda x: tf.pow(tf.tanh(x), 3),
    "neutral": lambda x: tf.negative(tf.negative(tf.tanh(x * 1 + 0) + tf.zeros_like(x))),
    "transposed": lambda x: tf.transpose(tf.sin(tf.transpose(x))),
    "softmax": lambda x: tf.log(tf.nn.softmax(x)) / 8,
}


def batch(recipe, step):
    rng, rows = np.random.default_rng([recipe.seed, step]), recipe.rows[step]
    return {"points": rng.normal(size=(rows, FEATURES)).astype(np.float32), "training": np.bool_(recipe.training[step])}


class Model:
    """Holds the variables. `pending` are the updates that the forward pass leaves to the train op, as in UPDATE_OPS."""

    def __init__(self, recipe, step):
        self.recipe, self.step = recipe, step
        self.variables, self.pending = {}, []
        self.hidden = self._training = None

    @property
    def weights(self):
        return [variable for variable in self.variables.values() if variable.trainable]

    def variable(self, name, shape=(), scale=None, trainable=False, needs_resource=False):
        """Its first values are random at this `scale`, or else zeros."""
        if name not in self.variables:
            seed = [self.recipe.seed, zlib.crc32(name.encode()) >> 1]
            is_resource = {"ref": False, "resource": True, "mixed": seed[1] % 2}[self.recipe.variables]
            with tf.init_scope():
                value = scale * tf.random.stateless_normal(shape, seed) if scale else tf.zeros(shape)
                is_resource = is_resource or needs_resource or tf.executing_eagerly()
                self.variables[name] = tf.Variable(value, trainable, name=name, use_resource=bool(is_resource))
        return self.variables[name]

    def loss(self, points, training):
        self._training = training
        x = points @ self._weight("first", FEATURES)
        for layer in self.recipe.layers:
            x = self.hidden = self._apply(layer, x)
        last = self.variable("last", [self.recipe.width, FEATURES], self.recipe.width**-0.5, trainable=True)
        return tf.reduce_mean(tf.log(tf.cosh(tf.tanh(x @ last) - tf.sin(points))))

    def _weight(self, name, rows=None, **options):
        rows = rows or self.recipe.width
        return self.variable(f"w_{name}", [rows, self.recipe.width], rows**-0.5, trainable=True, **options)

    def _apply(self, layer, x):
        result = getattr(self, f"_{layer.kind}")(layer, x)
        result.set_shape(x.shape)
        return result

    def _dense(self, layer, x, weight=None):
        return x + 0.5 * ACTIVATIONS[layer.activation](x @ (self._weight(layer.number) if weight is None else weight))

    def _gated(self, layer, x):
        bias = self.variable(f"bias_{layer.number}", [self.recipe.width], 0.1, trainable=True)
        return self._dense(layer, x) * tf.sigmoid(tf.nn.bias_add(x @ self._weight(f"gate_{layer.number}"), bias) + 2)

    def _tied(self, layer, x):
        return self._dense(layer, x, self._weight("tied"))

    def _twice(self, layer, x):
        """Equal ops are merged, but two draws with different seeds are not equal."""
        first, second = (self._dense(layer, x) for _ in range(2))
        masks = [tf.random.uniform([self.recipe.width], seed=100 * layer.number + n) for n in range(2)]
        return first * masks[0] + second * masks[1]

    def _dropout(self, layer, x):
        return tf.nn.dropout(self._dense(layer, x), rate=0.2, seed=layer.number)

    def _noise(self, layer, x):
        shape, seed = tf.shape(x), layer.number
        noise = (
            lambda: tf.random.normal(shape, seed=seed),
            lambda: tf.random.truncated_normal(shape, seed=seed),
            lambda: tf.cast(tf.random.uniform(shape, -2, 3, tf.int64, seed=seed), tf.float32),
            lambda: tf.random.stateless_normal(shape, tf.stack([tf.cast(self.step, tf.int32), seed])),
        )[layer.choice % 4]()
        return self._dense(layer, x * (1 + 0.1 * noise))

    def _embedding(self, layer, x):
        """Its gradient is sparse, and names some rows twice and some never."""
        ids = (tf.range(tf.shape(x)[0]) * (layer.choice + 1) + 7 * tf.cast(self.step, tf.int32)) % (VOCABULARY // 2)
        table = self._weight(f"table_{layer.number}", VOCABULARY)
        if self.recipe.optimizer in ("momentum", "rmsprop"):  # Their sparse updates have no kernel for a card.
            table = table * 2
        return self._dense(layer, x + tf.nn.embedding_lookup(table, 2 * ids))

    def _attention(self, layer, x):
        """Each row attends to all, with a softmax that is one op or is written out."""
        keys = tf.tanh(x @ self._weight(f"keys_{layer.number}")) / 8
        if layer.choice % 2:
            weights = tf.nn.softmax(tf.matmul(tf.tanh(x), keys, transpose_b=True))
            weights = tf.nn.dropout(weights, rate=0.2, seed=layer.number) if layer.choice % 3 else weights
            return self._dense(layer, x + weights @ x)
        heads, keys = (tf.reshape(own, [-1, 2, self.recipe.width // 2]) for own in (tf.tanh(x), keys))
        weights = tf.exp(tf.einsum("qhd,khd->qhk", heads, keys))
        mixed = tf.einsum("qhk,khd->qhd", weights / tf.reduce_sum(weights, 2, keepdims=True), heads)
        return self._dense(layer, x + tf.reshape(mixed, [-1, self.recipe.width]))

    def _labels(self, layer, x, count):
        """Some are out of range."""
        ids = tf.range(tf.shape(x)[0]) * (7 * layer.choice + 1) + tf.cast(self.step, tf.int32)
        return tf.one_hot(ids % (count + 8) - 4, count)

    def _one_hot(self, layer, x):
        table = self._weight(f"table_{layer.number}", 2 * VOCABULARY)
        return self._dense(layer, x + self._labels(layer, x, 2 * VOCABULARY) @ table)

    def _logits(self, layer, x):
        table = self._weight(f"table_{layer.number}", 5 * VOCABULARY)
        logits = tf.matmul(tf.tanh(x), table, transpose_b=True)
        picked = (logits - tf.reduce_logsumexp(logits, 1, keepdims=True)) * self._labels(layer, x, 5 * VOCABULARY)
        return self._dense(layer, x * tf.cos(tf.reduce_sum(picked, 1, keepdims=True)))

    def _split(self, layer, x):
        axis = layer.choice % 2
        first, second = tf.split(self._dense(layer, x), 2, axis)
        return tf.concat([tf.sin(second), first], axis)

    def _host(self, layer, x):
        x = self._dense(layer, x)
        with tf.device("/cpu:0"):
            scale = tf.cos(tf.reduce_mean(x, 1, keepdims=True) if layer.choice % 2 else x)
        return x * scale

    def _batch_norm(self, layer, x):
        mean, variance = (self.variable(f"{name}_{layer.number}", [self.recipe.width]) for name in ("mean", "variance"))
        own = tf.nn.moments(x := self._dense(layer, x), [0])

        def update():
            return tf.group([old.assign_sub(0.5 * (old - new)) for old, new in zip((mean, variance), own, strict=True)])

        used = tf.cond(self._training, lambda: own, lambda: (mean + 0, variance + 1))
        self.pending.append(tf.cond(self._training, update, tf.no_op))
        return (x - used[0]) * tf.rsqrt(used[1] + 0.1)

    def _counter(self, layer, x):
        """It reads a variable after a write."""
        count = self.variable(f"count_{layer.number}")
        with tf.control_dependencies([x]):
            counted = count.assign_add(1.0)
        return self._dense(layer, x * (1 + 0.05 * tf.sin(counted)))

    def _stale_read(self, layer, x):
        """It reads a variable and overwrites it at once, so the backward pass must not read it again."""
        memory = self.variable(f"memory_{layer.number}", [self.recipe.width] * 2, self.recipe.width**-0.5)
        old = tf.sin(memory)
        x = self._dense(layer, x + tf.tanh(x @ old))
        with tf.control_dependencies([memory.assign(0.5 * old + 0.1 * tf.tanh(tf.reduce_mean(x, 0)))]):
            return tf.identity(x)

    def _spectral(self, layer, x):
        """A loop with no gradient, whose result is kept for the next step."""
        weight, start = self._weight(layer.number), self.variable(f"u_{layer.number}", [1, self.recipe.width], 1.0)
        fixed = tf.stop_gradient(weight)
        _, u = tf.while_loop(
            lambda n, u: n < 3,
            lambda n, u: (n + 1, tf.nn.l2_normalize(tf.matmul(u @ fixed, fixed, transpose_b=True))),
            (0, start + 0),
        )
        u = tf.stop_gradient(u)
        self.pending.append(start.assign(u))
        return self._dense(layer, x, weight / tf.norm(u @ weight))

    def _counting_loop(self, layer, x):
        """A loop that is there only for its effect."""
        total, size = self.variable(f"total_{layer.number}"), tf.stop_gradient(tf.reduce_mean(tf.square(x)))

        def body(n):
            with tf.control_dependencies([total.assign_add(size)]):
                return [n + 1]

        ended = tf.while_loop(lambda n: n < 2 + layer.choice % 2, body, [0], parallel_iterations=1)
        self.pending.append(tf.identity(tf.nest.flatten(ended)[0]))
        return self._dense(layer, x)

    def _checked(self, layer, x):
        with tf.control_dependencies([tf.debugging.assert_less(tf.reduce_max(tf.abs(x)), 1e9)]):
            return self._dense(layer, tf.check_numerics(x, "A generated program has diverged."))

    def _branches(self, layer, x):
        return [lambda inner=inner: self._apply(inner, x) for inner in layer.inner]

    def _cond(self, layer, x):
        condition = (
            lambda: tf.equal(self.step % 2, 0),
            lambda: self._training,
            lambda: tf.logical_and(tf.reduce_mean(tf.square(x)) > 1e-6, self.step > 0),
            lambda: tf.constant(layer.choice < 6),
        )[layer.choice % 4]()
        return tf.cond(condition, *self._branches(layer, x))

    def _switch_case(self, layer, x):
        return tf.switch_case(tf.cast(self.step + layer.choice, tf.int32) % 3, self._branches(layer, x))

    def _function(self, layer, x):
        weight = self._weight(layer.number, needs_resource=True)
        calls = self.variable(f"calls_{layer.number}", needs_resource=True)

        @tf.function(autograph=False)
        def called(x):
            if layer.choice % 2:
                calls.assign_add(1.0)
            return self._dense(layer, x, weight)

        return called(x)

    def _custom_gradient(self, layer, x):
        @tf.custom_gradient
        def halved(y):
            return tf.sin(y), lambda upstream: 0.5 * upstream * tf.cos(y)

        return halved(self._dense(layer, x))

    def _recompute_grad(self, layer, x):
        weight = self._weight(layer.number)
        return tf.recompute_grad(lambda x: self._dense(layer, x, weight))(x)

    def _at_once(self, layer):
        """Stock's iterations would race for a variable or a random sequence."""
        kinds = {own.kind for inner in layer.inner for own in (inner, *inner.inner)}
        return 1 if kinds & {"counter", "dropout", "noise", "twice", "attention"} or layer.choice % 2 else 10

    def _while_loop(self, layer, x):
        return tf.while_loop(
            lambda n, x: n < 2 + layer.choice % 2,
            lambda n, x: (n + 1, self._apply(layer.inner[0], x)),
            (0, x),
            parallel_iterations=self._at_once(layer),
        )[1]

    def _halves(self, x):
        return tf.reshape(x, [2, -1, self.recipe.width])

    def _scan(self, layer, x):
        def step(state, piece):
            return self._apply(layer.inner[0], 0.5 * state + piece)

        return tf.reshape(tf.scan(step, self._halves(x), parallel_iterations=self._at_once(layer)), tf.shape(x))

    def _map_fn(self, layer, x):
        def step(piece):
            return self._apply(layer.inner[0], piece)

        return tf.reshape(tf.map_fn(step, self._halves(x), parallel_iterations=self._at_once(layer)), tf.shape(x))
