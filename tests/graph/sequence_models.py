"""Seeded random sequence models, each written in one of the ways that programs write attention, lookups and losses."""

import random

import numpy as np
import tensorflow.compat.v1 as tf

BUCKETS = 12


class Model:
    """`results` are the loss and each weight's gradient. The weights are resource variables, or refs."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.batch, self.heads, self.depth = chance.choice([1, 2, 3]), chance.choice([1, 2, 4]), 4
        self.length = chance.choice([127, 128, 150, 192]) * (1 + (self.batch * self.heads < 3))
        self.vocabulary, self.width = chance.choice([331, 512]), self.heads * self.depth
        self.dtype, self.weights = chance.choice([tf.float32, tf.float32, tf.float64]), []
        self.style, self.around = seed % 2, ("plain", "loop", "plain", "branch", "gated")[seed % 5]
        self._drops, self._has_bias = chance.random() < 0.6, chance.random() < 0.7
        self.ids = tf.placeholder(chance.choice([tf.int32, tf.int64]), [self.batch, self.length], "ids")
        self.given = self.numbers.integers(-3, self.vocabulary + 3, self.ids.shape)  # Some are out of range.
        self._table, self._bias = self._weight(self.vocabulary, self.width), self._weight(self.heads, BUCKETS)
        self._layers = [[self._weight(self.width, self.width) for _ in "qkv"] for _ in range(2)]
        self._wide = self._weight(self.width, 20 * self.width)
        self.results = [tf.identity(own) for own in getattr(self, f"_{self.around}")()]

    def _weight(self, *shape):
        value = (self.numbers.normal(size=shape) / 3).astype(self.dtype.as_numpy_dtype)
        self.weights.append(tf.Variable(value, use_resource=self.chance.random() < 0.5))
        return self.weights[-1]

    def _plain(self, gate_gradients=False):
        weights = [tf.identity(own) for own in self.weights]
        loss = self._loss(dict(zip(map(id, self.weights), weights, strict=True)))
        gradients = tf.gradients(loss, weights, gate_gradients=gate_gradients, unconnected_gradients="zero")
        return [loss, *map(tf.convert_to_tensor, gradients)]

    def _gated(self):
        return self._plain(gate_gradients=True)

    def _zeros(self):
        return [tf.zeros([], self.dtype), *(tf.zeros(own.shape, self.dtype) for own in self.weights)]

    def _loop(self):
        def body(n, sums):
            return n + 1, [total + own for total, own in zip(sums, self._plain(), strict=True)]

        return tf.while_loop(lambda n, _: n < 2, body, (0, self._zeros()), parallel_iterations=1)[1]

    def _branch(self):
        return tf.cond(self.ids[0, 0] % 2 < 1, self._plain, self._zeros)

    def _loss(self, read):
        table = read[id(self._table)]
        x, bias = self._embedded(table), self._has_bias and self._relative(read[id(self._bias)])
        for layer in self._layers:
            q, k, v = (tf.reshape(x @ read[id(w)], [self.batch, self.length, self.heads, -1]) for w in layer)
            x += tf.reshape((self._by_matmul, self._by_einsum)[self.style](q, k, v, bias), x.shape)
        wide = read[id(self._wide)]
        hidden = x @ wide
        x += tf.einsum("blf,df->bld", hidden * tf.cast(hidden > 0, self.dtype), wide) / 20
        return tf.reduce_mean(self._cross_entropy(tf.einsum("bld,vd->blv", x, table)))

    def _hot(self, ids, depth):
        return tf.one_hot(ids, depth, dtype=self.dtype)

    def _embedded(self, table):
        way = self.chance.randrange(3)
        if way == 0:
            flat = self._hot(tf.reshape(self.ids, [-1]), self.vocabulary) @ table
            return tf.reshape(flat, [self.batch, self.length, self.width])
        hot = self._hot(self.ids, self.vocabulary)
        return tf.einsum("blv,vd->bld", hot, table) if way == 1 else tf.einsum("dv,blv->bld", tf.transpose(table), hot)

    def _relative(self, table):
        """It is [keys, queries, heads]. Some of its buckets are out of range."""
        places = tf.range(self.length)
        distance = tf.abs(places[:, None] - places[None, :] + 5)
        buckets = tf.cast(2.7 * tf.log(1 + tf.cast(distance, tf.float32)), tf.int32)
        return tf.einsum("kqn,hn->kqh", self._hot(buckets, BUCKETS), table)

    def _mask(self):
        if self.chance.random() < 0.4:
            band = tf.linalg.band_part(
                tf.ones([self.batch, self.length, self.length], self.dtype), self.chance.choice([-1, 9]), 0
            )
            return 30 * (band - 1)
        segments = tf.cast(self.ids % 3, tf.int32)
        return -30 * tf.cast(tf.not_equal(segments[:, :, None], segments[:, None, :]), self.dtype)

    def _dropped(self, x):
        """A small mask is drawn whole."""
        is_dropped = self._drops and x.shape.num_elements() >= 1 << 17
        return tf.nn.dropout(x, rate=0.2, seed=self.chance.randrange(99)) if is_dropped else x

    def _by_matmul(self, q, k, v, bias):
        q, k, v = (tf.transpose(own, [0, 2, 1, 3]) for own in (q, k, v))
        scores = tf.matmul(q, k, transpose_b=True) / 2 + self._mask()[:, None]
        scores += 0 if bias is False else tf.transpose(bias, [2, 1, 0])
        return tf.transpose(self._dropped(tf.nn.softmax(scores)) @ v, [0, 2, 1, 3])

    def _by_einsum(self, q, k, v, bias):
        scores = tf.einsum("bqhd,bkhd->bqhk", q, k) + self._mask()[:, :, None]
        scores += 0 if bias is False else tf.transpose(bias, [1, 2, 0])
        return tf.einsum("bqhk,bkhd->bqhd", self._dropped(tf.exp(_normalized(scores))), v)

    def _cross_entropy(self, logits):
        labels, way = tf.reverse(self.ids, [1]), self.chance.randrange(4)
        if way == 0 and self.dtype == tf.float32:  # A card has no other kernel for it.
            return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels % self.vocabulary, logits=logits)
        hot = self._hot(labels, self.vocabulary)
        if way == 1:
            return tf.nn.softmax_cross_entropy_with_logits_v2(tf.stop_gradient(hot), logits)
        return -tf.reduce_sum(hot * (tf.nn.log_softmax(logits) if way == 2 else _normalized(logits)), -1)


def _normalized(x):
    most = tf.stop_gradient(tf.reduce_max(x, -1, keepdims=True))
    return x - (tf.log(tf.reduce_sum(tf.exp(x - most), -1, keepdims=True)) + most)
