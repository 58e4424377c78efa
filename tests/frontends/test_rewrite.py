"""mtflms.rewrite on a plain Session: what it leaves alone, and what other fetches do afterwards."""

import pytest
import tensorflow.compat.v1 as tf

import mtflms
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child(runs.CARDS)
SWAP = mtflms.SwapConfig(offload_state=False)
UNTOUCHED = {"left_alone": mtflms.SwapConfig(), "disabled": mtflms.SwapConfig("16MiB", enabled=False)}


@child.cases(UNTOUCHED)
def untouched(action):
    def run():
        with tf.Graph().as_default() as graph:
            fetches, initializer = models.mlp(), tf.global_variables_initializer()
            before = graph.as_graph_def()
            mtflms.rewrite(fetches, UNTOUCHED[action], session_config=models.on_cards(runs.LARGE))
            with tf.Session(config=models.on_cards(runs.LARGE)) as session:
                session.run(initializer)
                session.run(fetches)
            return graph.as_graph_def() == before

    return models.measured(runs.LARGE, run) | {"action": action}


def test_a_graph_that_fits_or_is_switched_off_does_not_change(untouched):
    assert untouched["results"] is True


def test_it_is_reported_all_the_same(untouched):
    report = untouched["report"]
    assert (report["action"], runs.alarms(report)) == (untouched["action"], [])
    assert report["devices"][0]["measured_peak_bytes"] > runs.BUDGET_BYTES


@child.case
def again():
    with tf.Graph().as_default() as graph:
        fetches = models.mlp()
        first, after_first = mtflms.rewrite(fetches, mtflms.SwapConfig("16MiB")), graph.as_graph_def()
        second = mtflms.rewrite(fetches, mtflms.SwapConfig("12MiB"))
        return [first.action, second == first, graph.as_graph_def() == after_first]


def test_a_second_rewrite_changes_nothing(again):
    assert again == ["rewritten", True, True]


@child.case
def excluded():
    def actions(*patterns):
        with tf.Graph().as_default():
            (device,) = mtflms.rewrite(models.mlp(), mtflms.SwapConfig("16MiB", exclude=patterns)).devices
        return [(row.action, row.reason) for row in device.tensors if row.name.startswith("block_0/")]

    return {"without": actions(), "with": actions("^block_0/"), "typo": refusal(actions, "^block_0/", "blok")}


def test_what_is_excluded_stays_on_the_card(excluded):
    assert {action for action, _ in excluded["without"]} != {"kept"}
    assert {action for action, _ in excluded["with"]} == {"kept"}


def test_an_exclusion_that_matches_nothing_is_bad_input(excluded):
    assert excluded["typo"]["type"] == "ConfigError"
    assert "'blok'" in excluded["typo"]["message"]


@child.cases([1, 2])
def lone_fetches(version):
    """Each fetch, then the global step, the weights' sum and the batches that have been taken."""
    with tf.Graph().as_default(), models.behaviour(version):
        numbered = tf.data.Dataset.zip((tf.data.Dataset.range(99), models.batches()))
        number, features = tf.data.make_one_shot_iterator(numbered).get_next()
        loss, outputs = models.network(features["points"])
        optimizer = tf.train.GradientDescentOptimizer(0.01)
        gradients = optimizer.compute_gradients(loss)
        train_op = optimizer.apply_gradients(gradients, tf.train.get_or_create_global_step())
        summary = tf.summary.histogram("outputs", outputs)
        state = [tf.train.get_global_step(), tf.add_n([tf.reduce_sum(v) for v in tf.trainable_variables()]), number]
        initializer, config = tf.global_variables_initializer(), models.on_cards(runs.SMALL)
        mtflms.rewrite([train_op, loss], SWAP, session_config=config)
        with tf.Session(config=config) as session:
            session.run(initializer)
            states = {"start": session.run(state)}
            for name, fetch in (("loss", loss), ("summary", summary), ("step", {"all": [train_op, summary]})):
                session.run(fetch)
                states[name] = session.run(state)
            alone = session.run(gradients[0][0])
            states["gradient"] = session.run(state)
            session.run([train_op, gradients[0][0]])
            states["step with gradient"] = session.run(state)
    return {"states": states, "gradient": float(abs(alone).max())}


@pytest.mark.parametrize("fetch", ["loss", "summary"])
def test_a_lone_fetch_runs_no_update(lone_fetches, fetch):
    assert lone_fetches["states"][fetch][:2] == lone_fetches["states"]["start"][:2]


def test_each_fetch_takes_one_batch(lone_fetches):
    assert [state[2] for state in lone_fetches["states"].values()] == [0, 2, 4, 6, 8, 10]


def test_the_step_that_is_checked_updates_once(lone_fetches):
    assert [state[0] for state in lone_fetches["states"].values()] == [0, 0, 0, 1, 1, 2]


def test_a_lone_gradient_runs_no_update(lone_fetches):
    assert lone_fetches["gradient"] > 0
    assert lone_fetches["states"]["gradient"][:2] == lone_fetches["states"]["step"][:2]


MISTAKES = {"nothing": [], "a number": 3.5, "a name that is not there": "no_such_op"}


@child.cases(MISTAKES)
def mistake(name):
    with tf.Graph().as_default():
        return refusal(mtflms.rewrite, MISTAKES[name])


def test_what_is_no_step_is_bad_input(mistake):
    assert mistake["type"] == "ConfigError"
