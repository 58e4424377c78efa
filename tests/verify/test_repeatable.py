from tests import processes


def orders():
    import tensorflow.compat.v1 as tf

    from mtflms.graph.capture.fetches import Fetches
    from mtflms.verify import repeatable

    with tf.Graph().as_default():
        counter = tf.get_variable("global_step", [], tf.int64, use_resource=True)  # As TPUEstimator makes it.
        tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, counter)
        weight = tf.get_variable("weight", initializer=2.0, use_resource=False)
        late_reader, update, count = 3 * weight, tf.assign_sub(weight, 1.0).op, counter.assign_add(1, read_value=False)
        fetches = [tf.group(update, count), late_reader]
        repeatable.update_last(Fetches.of(fetches))
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            read = session.run(fetches)[1]
        return [late_reader.op in Fetches.of(update).ops(), update in Fetches.of(count).ops(), read]


def test_a_reference_reads_then_updates_then_counts():
    assert processes.call(orders) == [True, True, 6.0]
