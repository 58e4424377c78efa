"""Faults that are planted in the final graph must each be caught, and the graph as it was made must pass."""

import functools
import random

import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.graph.nodes import identity, producer, rewired
from mtflms.graph.op_types import TO_CARD, TO_HOST, WRITES_OVER
from mtflms.graph.passes import identity_n
from mtflms.pipeline import proof
from mtflms.planner.bound_check import BrokenPlanError
from mtflms.runtime.job import Job
from tests.graph import models
from tests.graph.child import Child, refusal

child = Child("256MiB")


def _branch(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(tf.sin(x)), lambda: 0.5 * x)


def _in_a_loop():
    points, weight = models.next_points(), tf.get_variable("weight", [8, 8])

    def body(n, total):
        x = points
        for _ in range(40):
            x = tf.tanh(x @ weight)
        return n + 1, total + tf.gradients(x, weight)[0]

    total = tf.while_loop(lambda n, _: n < 4, body, (0, tf.zeros([8, 8])))[1]
    return [weight.assign_sub(total).op]


def _wide():
    x = tf.ones([8, 512])
    for layer in range(6):
        x = tf.tanh(models.dense(x, 512, f"layer_{layer}"))
    tf.summary.scalar("most", tf.reduce_max(x))
    return [models.minimize(loss := tf.reduce_mean(x)), loss]


def _two_writers():
    weight = tf.get_variable("weight", [1024, 512])
    kept = [tf.get_variable(f"kept{n}", [1024, 512]) for n in range(6)]
    products = [tf.ones([8, 1024]) @ own for own in kept]
    return [weight.assign_add(tf.fill([1024, 512], tf.reduce_sum(own))).op for own in products[:2]] + products[2:]


def _with_an_average():
    update, loss = models.mlp()
    average = tf.get_variable("average", [64, 64], use_resource=True)
    return [update, loss, average.assign(0.9 * average + loss, read_value=False)]


STEPS = {
    "assigns": (_with_an_average, mtflms.SwapConfig("12MiB")),
    "swaps": (models.mlp, mtflms.SwapConfig("10MiB", recompute=False, offload_state=False)),
    "repeats": (models.mlp, mtflms.SwapConfig("12MiB", link_bandwidth="10MB/s", offload_state=False)),
    "branch": (functools.partial(models.mlp, middle=_branch), mtflms.SwapConfig("12MiB")),
    "loop": (_in_a_loop, mtflms.SwapConfig("4MiB")),
    "state": (_wide, mtflms.SwapConfig("9MiB")),
    "writers": (_two_writers, mtflms.SwapConfig("8MiB")),
}


@functools.cache
def _plan(name):
    build, swap = STEPS[name]
    with models.behaviour(1), tf.Graph().as_default() as graph:
        mtflms.rewrite(build(), swap)
    return Job.of(graph).declared


def _first(nodes, is_wanted):
    return next(node for node in nodes.values() if is_wanted(node))


def _without_edges(nodes, is_cut):
    return {
        name: node._replace(after=tuple(o for o in node.after if not is_cut(nodes[o], node)))
        for name, node in nodes.items()
    }


def dropped_update(nodes, repeats):
    update = _first(nodes, lambda node: node.op == "ApplyMomentum")
    return nodes | {update.name: identity(update.name, update.inputs[0], tf.float32, update.device, update.before[1:])}


def update_that_nothing_waits_for(nodes, repeats):
    last = [node for node in nodes.values() if node.op == "ApplyMomentum"][-1]
    return _without_edges(nodes, lambda first, then: first is last)


def read_after_its_write(nodes, repeats):
    """A product is repeated once the weight that it reads has been updated, for an op that comes later still."""
    product = _first(nodes, lambda node: node.op == "MatMul" and node.name.startswith("block_7/"))
    weight = nodes[producer(product.inputs[1])].inputs[0]
    update = _first(nodes, lambda node: node.op == "ApplyMomentum" and node.inputs[0] == weight)
    late, repeats["late"] = product._replace(name="late", after=(*product.after, update.name)), product.name
    counter = _first(nodes, lambda node: node.op == "AssignAdd")
    return nodes | {"late": late, counter.name: counter.waiting_for("late")}


def repeated_random_op(nodes, repeats):
    draw = _first(nodes, lambda node: node.op == "RngReadAndSkip")
    repeats["again"] = draw.name
    return rewired(nodes, {draw.output(): "again:0"}) | {
        "again": draw._replace(name="again", after=(*draw.after, draw.name))
    }


def missing_fences(nodes, repeats):
    return _without_edges(nodes, lambda first, then: first.op == TO_HOST)


def missing_gates(nodes, repeats):
    return _without_edges(nodes, lambda first, then: then.op == TO_CARD)


def broken_chain(nodes, repeats):
    return _without_edges(nodes, lambda first, then: then.op == "StatelessRandomUniformV2")


def another_tensors_copy(nodes, repeats):
    first, *_, last = (node for node in nodes.values() if node.op == TO_CARD and "Tanh" in node.name)
    return nodes | {last.name: last._replace(inputs=first.inputs)}


def other_attribute(nodes, repeats):
    product = _first(nodes, lambda node: node.op == "MatMul" and node.name in repeats)
    return nodes | {product.name: product.with_attrs(transpose_b=True)}


def added_attribute(nodes, repeats):
    update = _first(nodes, lambda node: node.op == "ApplyMomentum")
    return nodes | {update.name: update.with_attrs(use_more=True)}


def variable_on_another_card(nodes, repeats):
    weight = _first(nodes, lambda node: node.op == "VariableV2")
    return nodes | {weight.name: weight._replace(device=weight.device.replace("GPU:0", "GPU:7"))}


def variable_that_waits(nodes, repeats):
    weight, start = _first(nodes, lambda n: n.op == "VariableV2"), _first(nodes, lambda n: n.op == "Const")
    return nodes | {weight.name: weight.waiting_for(start.name)}


def summary_of_another_tensor(nodes, repeats):
    summary, other = _first(nodes, lambda n: n.op == "ScalarSummary"), _first(nodes, lambda n: n.op == "Mean")
    return nodes | {summary.name: summary._replace(inputs=(summary.inputs[0], other.output()))}


def cycle(nodes, repeats):
    draw, update = _first(nodes, lambda n: n.op == "Tanh"), _first(nodes, lambda n: n.op == "ApplyMomentum")
    return nodes | {draw.name: draw.waiting_for(update.name)}


def update_behind_a_branch(nodes, repeats):
    inside, update = _first(nodes, lambda n: n.op == "Sin"), _first(nodes, lambda n: n.op == "ApplyMomentum")
    return nodes | {update.name: update.waiting_for(inside.name)}


def overlapping_iterations(nodes, repeats):
    return {
        name: node.with_attrs(parallel_iterations=2) if node.op == "Enter" else node for name, node in nodes.items()
    }


def _store(nodes):
    return _first(nodes, lambda node: node.op == "Assign" and "CPU" in node.device)


def update_that_is_not_stored(nodes, repeats):
    store = _store(nodes)
    return _without_edges(nodes, lambda first, then: first is store)


def stored_before_the_update(nodes, repeats):
    return _without_edges(nodes, lambda first, then: then.op == "DestroyTemporaryVariable")


def stored_in_another_variable(nodes, repeats):
    store = _store(nodes)
    other = _first(nodes, lambda node: node.op == "VariableV2" and node.output() != store.inputs[0])
    return nodes | {store.name: store._replace(inputs=(other.output(), store.inputs[1]))}


def writers_that_overlap(nodes, repeats):
    return _without_edges(nodes, lambda first, then: first.op == "Assign" and then.op == "Identity")


def only_a_part_is_assigned(nodes, repeats):
    assign = _first(nodes, lambda node: node.op == WRITES_OVER)
    return nodes | {assign.name: assign.with_attrs(ellipsis_mask=0)}


# Each fault, the step that it is planted in, and what the check must say.
FAULTS = {
    dropped_update: ("swaps", "would compute something else"),
    update_that_nothing_waits_for: ("swaps", "would not run"),
    read_after_its_write: ("swaps", "on the wrong side of"),
    repeated_random_op: ("swaps", "another value when it runs again"),
    missing_fences: ("swaps", "may hold"),
    missing_gates: ("swaps", "may hold"),
    broken_chain: ("swaps", "wait for its turn"),
    another_tensors_copy: ("swaps", "would read another value"),
    other_attribute: ("repeats", "would compute something else"),
    added_attribute: ("swaps", "would compute something else"),
    variable_on_another_card: ("swaps", "on another device"),
    variable_that_waits: ("swaps", "no longer be shared"),
    summary_of_another_tensor: ("state", "would read another value"),
    cycle: ("swaps", "would wait for itself"),
    update_behind_a_branch: ("branch", "under another condition"),
    overlapping_iterations: ("loop", "may overlap"),
    update_that_is_not_stored: ("state", "would not be stored"),
    stored_before_the_update: ("state", "would not be done"),
    stored_in_another_variable: ("state", "would assign a value"),
    only_a_part_is_assigned: ("assigns", "a value that the step does not have"),
    writers_that_overlap: ("writers", "might undo"),
}
BY_NAME = {fault.__name__: fault for fault in FAULTS}


def _verdict(step_name, fault):
    plan = _plan(step_name)
    applied, repeats = plan.proven.applied, dict(plan.proven.applied.repeats)
    step = applied.step.with_nodes(fault(dict(applied.step.nodes), repeats))
    rooms = {card: own.room.card_bytes for card, own in plan.decision.fitted.plan.cards.items()}
    try:
        return proof.prove(plan.read.context, applied._replace(step=step, repeats=repeats), rooms).bounds[0]
    except BrokenPlanError as error:
        return str(error)


@child.cases(BY_NAME)
def planted(name):
    step_name, expected = FAULTS[BY_NAME[name]]
    return _verdict(step_name, lambda nodes, repeats: nodes), _verdict(step_name, BY_NAME[name]), expected


def test_a_planted_fault_is_caught(planted):
    as_made, with_the_fault, expected = planted
    assert isinstance(as_made, int)
    assert expected in str(with_the_fault)


@child.case
def faulty_pass():
    def without_updates(step):
        return step.with_nodes(_without_edges(step.nodes, lambda first, then: first.op == "ApplyMomentum"))

    with pytest.MonkeyPatch.context() as patch, models.behaviour(1), tf.Graph().as_default():
        patch.setattr(identity_n, "split", without_updates)
        return refusal(mtflms.rewrite, models.mlp(), mtflms.SwapConfig("10MiB"))


def test_a_pass_that_loses_an_update_is_caught(faulty_pass):
    assert faulty_pass["code"] == "plan_rejected"
    assert "ApplyMomentum would not run" in faulty_pass["message"]


@child.cases(STEPS)
def damaged(name):
    """For a few of the plan's own edges at a time: the bound without them, or the refusal."""
    plan, chance = _plan(name), random.Random(0)
    before = plan.read.context.step.nodes

    def fault(nodes, repeats):
        is_added = lambda first, then: then.name not in before or first.name not in before[then.name].after  # noqa: E731
        is_about_tensors = lambda *ends: not any("nursery" in own.name or "alive" in own.name for own in ends)  # noqa: E731
        return _without_edges(
            nodes,
            lambda first, then: is_added(first, then) and is_about_tensors(first, then) and chance.random() < 0.02,
        )

    return plan.proven.bounds[0], [_verdict(name, fault) for _ in range(12)]


def test_fewer_edges_never_prove_a_lower_bound(damaged):
    bound, verdicts = damaged
    assert all(isinstance(verdict, str) or verdict >= bound for verdict in verdicts)
    assert any(isinstance(verdict, str) for verdict in verdicts)
