"""Whether a plan that there is can serve a run: one with other fetches, other feeds or a batch of another size."""

from __future__ import annotations

import math
from collections.abc import Mapping

from mtflms.errors import ConfigError
from mtflms.graph.nodes import Shape, needed_by, port, producer
from mtflms.graph.op_types import VARIABLES, is_pure
from mtflms.graph.step import Step
from mtflms.planner import fit
from mtflms.planner.state import LEAST_BYTES
from mtflms.runtime.plan import Plan

_LIKE_ITS_OWN = 1.02  # The allocator's replay was for the plan's own sizes, and its headroom covers this much more.


def serves_fetches(plan: Plan, step: Step) -> bool:
    """A run may ask for a little more, such as a scalar summary, or for less if that leaves out no effect."""
    planned, context, declared = plan.question.step, plan.read.context, plan.question.job.declared
    if not set(map(producer, plan.read.fixed or ())) <= set(step.feeds):
        return False
    if step is planned:
        return True
    is_declared = bool(declared and declared.question.step is planned) and step.is_a_form_of(planned)
    if plan.decision.action in ("disabled", "not_planned"):
        return is_declared
    own = context.step
    has_fetches = set(step.targets) <= set(own.fetched) and set(step.results) <= {*own.results, *own.extras}
    if not (has_fetches and set(step.feeds) <= set(own.feeds)):
        return False

    # Beside a plan, it has to fit into the nursery.
    rooms = plan.decision.fitted.plan.cards.values() if plan.decision.fitted else ()
    small_bytes = min((card.schedule.timeline.small_limit for card in rooms), default=LEAST_BYTES)

    def is_small(name: str) -> bool:
        specs = [*context.specs[name], *(context.specs[producer(t)][port(t)] for t in own.nodes[name].inputs)]
        return all(
            s.dtype.size == 0 or (s.shape is not None and math.prod(s.shape) * s.dtype.size <= small_bytes)
            for s in specs
        )

    asked = needed_by(own.nodes, step.ends)
    unasked = [own.nodes[name] for name in own.running if name not in asked]
    return (
        all(name in step.feeds for name in (*asked, *own.running) if own.nodes[name].op == "Placeholder")
        and all(is_pure(node.op) or node.op in (*VARIABLES, "ReadVariableOp") for node in unasked)
        and all(map(is_small, asked - own.running.keys()))
        and (is_declared or all(is_small(node.name) for node in unasked))
    )


def is_known_to_hold(plan: Plan, truths: Mapping[str, bool], seen: Mapping[str, Shape]) -> bool:
    if plan.decision.action in ("disabled", "not_planned"):
        return True

    def is_within(shape: Shape, most: Shape | None) -> bool:
        return 0 in shape or (most is not None and len(shape) == len(most) and all(map(int.__le__, shape, most)))

    is_small_enough = any(
        all(is_within(shape, sizes.get(name)) for name, shape in seen.items()) for sizes in plan.sizes
    )
    is_the_same = (plan.read.fixed or {}).items() <= seen.items()
    return is_small_enough and is_the_same and plan.question.truths.items() <= truths.items()


def prove_for(plan: Plan, seen: Mapping[str, Shape]) -> bool:
    """Tries the proof again for a batch of a new shape. That costs less than a plan, and takes no memory."""
    if plan.read.watch or plan.read.fixed:
        return False
    known = {**plan.sizes[0], **seen}
    try:
        read = plan.read.for_inputs(known)
    except ConfigError:
        return False
    if len(read.context.unsized) > len(plan.read.context.unsized):
        return False
    if plan.proven:
        rooms = plan.decision.fitted.plan.cards if plan.decision.fitted else {}
        most = {n: min(_LIKE_ITS_OWN * own, rooms[n].room.card_bytes) for n, own in plan.proven.bounds.items()}
        holds = all(own <= most[number] for number, own in plan.proven.bounds_for(read.context).items())
    else:
        holds = fit.fits_in_any_order(
            read.reading.program, plan.hardware.budgets(plan.swap), plan.hardware.margin_share
        )
    plan.sizes += [known] * holds
    return holds
