"""Eager variables lie side by side once a function has a plan."""

import tensorflow as tf

from mtflms.runtime import own_function
from tests.graph.child import Child

child = Child("16MiB")


@child.case
def looked_up_in():
    """The means of two tables of 3 MiB, and the size of a tensor that takes nearly all that they leave."""
    tables = [tf.Variable(tf.fill([3 << 10, 256], value)) for value in (1.0, 2.0)]
    for table in tables:
        table.sparse_read([0])
    own_function._repack([(table.handle, tf.float32) for table in tables])
    rest = int(tf.size(tf.raw_ops.Empty(shape=[9 << 10, 256], dtype=tf.float32)))
    return [*(float(tf.reduce_mean(table)) for table in tables), rest]


def test_tables_that_have_been_looked_up_in_leave_the_rest_in_one_piece(looked_up_in):
    assert looked_up_in == [1.0, 2.0, 9 << 18]
