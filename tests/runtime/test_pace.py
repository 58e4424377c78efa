"""Planning again when the steps miss their prediction. The steps' times are scripted, and the link really changes."""

import itertools
import os
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.runtime import journal, measuring, pace
from mtflms.runtime.job import Job
from tests.graph import models, runs
from tests.graph.child import Child

child = Child(runs.CARDS)
STEPS, SLOW_MBPS = 20, 30
# The step before which the link slows, each step's time over the first prediction, and the environment's switch.
SCRIPTS = {
    "the new plan is faster": (0, lambda step: 90 if step < 4 else 40, "1"),
    "the new plan is slower": (0, lambda step: 90 if step < 4 else 95, "1"),
    "the link slows later": (5, lambda step: 1 if step < 5 else 90 if step < 12 else 40, "1"),
    "the kernels are timed too slow": (0, lambda step: 0.5 if step < 4 else 0.4, "1"),
    "a few slow steps": (5, lambda step: 90 if step in (6, 7, 8) else 1, "1"),
    "switched off": (0, lambda step: 90, "0"),
}


def train(cards, swap, before_step=lambda step, job: None):
    """Returns every variable."""
    softgpu.set_link_speed(0)
    with tf.Graph().as_default() as graph:
        update, config = models.minimize(models.network(models.next_points())[0]), models.on_cards(cards)
        if swap:
            mtflms.rewrite(update, swap, session_config=config)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            for step in range(STEPS):
                before_step(step, Job.of(graph))
                session.run(update)
            return session.run(tf.global_variables())


@child.cases(SCRIPTS)
def scripted(name):
    (slows_at, times, switch), plans, now = SCRIPTS[name], [], {}

    def before_step(step, job):
        plans.append(job.latest)
        now["seconds"] = times(step) * pace.predicted_seconds(job.declared)
        softgpu.set_link_speed(SLOW_MBPS if step >= slows_at and step in (4, 12) else 0)  # When it may be probed.

    def note(self, seconds, shapes, stock=pace.Pace.note):
        stock(self, now["seconds"], shapes)

    with mock.patch.object(pace.Pace, "note", note), mock.patch.dict(os.environ, MTFLMS_REPLAN=switch):
        ours = train(runs.SMALL, mtflms.SwapConfig(link_bandwidth="1000GB/s"), before_step)
    report, order = journal.latest(), list(dict.fromkeys(plans))
    return {
        "name": name,
        "plans": [(order.index(plan), len(list(steps))) for plan, steps in itertools.groupby(plans[1:])],
        "sent": [plan.report.value.devices[0].to_host_bytes for plan in order],
        "measured": report.devices[0].timing.measured_seconds / pace.predicted_seconds(order[0]),
        "findings": [finding.code for finding in report.findings],
        "error": max(float(np.abs(a - b).max()) for a, b in zip(ours, train(runs.LARGE, None), strict=True)),
    }


def test_another_plan_is_tried_only_after_a_lasting_miss_and_the_faster_stays(scripted):
    plans, measured = {
        "the new plan is faster": ([[0, 4], [1, 15]], 40),
        "the new plan is slower": ([[0, 4], [1, 4], [0, 11]], 90),
        "the link slows later": ([[0, 12], [1, 7]], 40),
        "the kernels are timed too slow": ([[0, 4], [1, 15]], 0.4),
        "a few slow steps": ([[0, 19]], 1),
        "switched off": ([[0, 19]], 90),
    }[scripted["name"]]
    assert (scripted["plans"], round(scripted["measured"], 6)) == (plans, measured)
    assert scripted["findings"] == ["replanned"] * (len(plans) > 1)


def test_the_plan_for_the_slower_link_sends_less(scripted):
    assert all(later < scripted["sent"][0] for later in scripted["sent"][1:]) and scripted["sent"][0]


def test_every_variable_is_stocks_whatever_plans_it_took(scripted):
    assert scripted["error"] < 1e-6


@child.cases(("another shape", "a probe fails"))
def in_a_function(name):
    """The sixth step, before which it plans again, has a batch that the first plan alone has been shown to hold."""
    weights, plans = [tf.Variable(tf.fill([64, 64], 0.01), use_resource=True) for _ in range(12)], []

    @tf.function(input_signature=[tf.TensorSpec([None, None, 64])])
    def step(x):
        with tf.GradientTape() as tape:
            for weight in weights:
                x = tf.tanh(x @ weight)
        for weight, gradient in zip(weights, tape.gradient(x, weights), strict=True):
            weight.assign_sub(1e-6 * gradient)

    def note(self, seconds, shapes, stock=pace.Pace.note):
        stock(self, 1e3, shapes)

    def starting(plan, *others, stock=measuring.first_step):
        plans.append(plan)
        return stock(plan, *others)

    failure = tf.errors.ResourceExhaustedError(None, None, "") if name == "a probe fails" else None
    mtflms.enable(mtflms.SwapConfig(link_bandwidth="1000GB/s"))
    with (
        mock.patch.object(pace.Pace, "note", note),
        mock.patch.object(measuring, "first_step", starting),
        mock.patch.object(pace, "with_fresh_costs", wraps=pace.with_fresh_costs, side_effect=failure) as probe,
        mock.patch.dict(os.environ, MTFLMS_REPLAN="1"),
    ):
        for number, shape in enumerate([(96, 64), (64, 96), (96, 64), (96, 64), (96, 64), (64, 96)]):
            softgpu.set_link_speed(SLOW_MBPS * (number == 5))
            step(tf.ones([*shape, 64]))
    return name, probe.call_count, len(plans), [sorted(own.values())[-1] for own in plans[-1].sizes]


def test_a_plan_on_trial_is_proven_for_its_batch_and_a_failed_probe_ends_nothing(in_a_function):
    name, probes, plans, sizes = in_a_function
    assert (probes, plans) == (1, 1 + (name == "another shape")) and [64, 96, 64] in sizes


def test_only_warm_steps_of_one_shape_count_and_later_checks_take_longer():
    own = pace.Pace(1.0)
    for seconds, shapes in ((50, "a"), (1, "a"), (70, "b"), (3, "a")):
        own.note(seconds, shapes)
    assert own.take() is None
    own.note(2, "a")
    assert own.take() == 2
    own.is_settled, own.checks = True, 3
    assert [own.note(1, "a") or own.take() for _ in range(32)] == [None] * 31 + [1]
