"""The room that is kept for an einsum's copies, against what its kernel takes on a software card."""

import random

import tensorflow as tf

from mtflms import softgpu
from mtflms.graph.nodes import Node
from mtflms.graph.read.op_costs import Operand, work_of
from mtflms.units import MIB
from tests.graph.child import Child

child = Child("256MiB")


def _sizes(chance):
    """The bytes that are reserved, and those that are taken. Any one axis may have length 1, as a single head does."""
    size = dict(zip("bhqkd", (32, 16, 32, 32, 32), strict=True)) | {chance.choice("bhqkd-"): 1}
    left, right, result = ("".join(chance.sample(labels, 4)) for labels in ("bhqd", "bhkd", "bhqk"))
    equation, values = f"{left},{right}->{result}", [tf.ones([size[own] for own in term]) for term in (left, right)]
    softgpu.reset()
    before = softgpu.stats().bytes_in_use
    made = tf.raw_ops.Einsum(inputs=values, equation=equation)
    *inputs, output = (Operand(tuple(own.shape), 4 * own.shape.num_elements()) for own in (*values, made))
    reserved = sum(work_of(Node("", "Einsum").with_attrs(equation=equation), inputs, [output], "eigen")[1])
    return reserved, softgpu.stats().peak_bytes - before - output.bytes


@child.case
def einsums():
    return [_sizes(random.Random(seed)) for seed in range(200)]


def test_each_gets_its_room_and_little_more(einsums):
    assert all(abs(reserved - taken) < MIB // 2 for reserved, taken in einsums)
    assert len({reserved for reserved, _ in einsums}) > 4
