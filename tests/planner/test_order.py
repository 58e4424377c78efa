import pytest

from mtflms.planner.order import choose_order
from mtflms.planner.program import HOST
from tests.planner.programs import TINY, Builder, random_program


def places(b, program):
    """Where the op that made each tensor comes in the order."""
    order = choose_order(program).ops
    return [order.index(b[tensor]) for tensor in range(len(b.tensors))]


@pytest.mark.parametrize("seed", range(60))
def test_each_op_comes_once_and_after_all_that_it_waits_for(seed):
    program = random_program(seed)
    order = choose_order(program)
    assert sorted(order.ops) == list(range(len(program.ops)))
    at = {op: place for place, op in enumerate(order.ops)}
    edges = [(before, op) for op, befores in enumerate(program.predecessors) for before in befores]
    assert all(at[first] < at[then] for first, then in edges + order.guards)


def test_a_mask_is_drawn_just_before_its_use():
    b = Builder()
    noise = b.op(pure=False)
    mask = b.op(noise)
    x = b.op(b.op(b.batch(), flops=1e9), flops=1e9)
    dropped = b.op(x, mask)
    at = places(b, b.finish([dropped]))
    assert [at[x], at[noise], at[mask]] == [at[dropped] - 3, at[dropped] - 2, at[dropped] - 1]


def test_an_update_runs_as_soon_as_its_gradient_exists():
    b = Builder()
    weights = [b.variable() for _ in range(12)]
    flow, gradients = b.op(b.batch(), flops=1e9), []
    for _ in weights:
        flow = b.op(flow, flops=1e9)
        gradients.append(b.op(flow, flops=1e9))
    updates = [b.update(weight, b.op(gradient)) for weight, gradient in zip(weights, gradients, strict=True)]
    at = places(b, b.finish())
    assert all(at[update] < at[following] for update, following in zip(updates, gradients[1:-1], strict=False))


@pytest.mark.parametrize("home", [0, HOST])
@pytest.mark.parametrize("orderable", [True, False], ids=["plain", "a collective"])
def test_a_reader_comes_before_an_update_that_the_model_made_first(home, orderable):
    b = Builder()
    counter = b.variable(TINY, home)
    increment = b.update(counter)
    reader = b.op(b.view(counter), b.op(b.batch(), flops=1e9), orderable=orderable)
    follower = b.op(reader)
    assert choose_order(b.finish()).guards == [(b[reader if orderable else follower], b[increment])]


def test_a_reader_that_the_model_puts_after_the_update_stays_there():
    b = Builder()
    variable = b.variable()
    b.op(variable, after=(b[b.update(variable)],))
    assert not choose_order(b.finish()).guards


def test_two_updates_that_wait_for_each_other_cost_no_other_variable_its_guard():
    b = Builder()
    first, second, counter = b.variable(), b.variable(), b.variable(TINY)
    increment = b.update(counter)
    new_first, new_second = b.update(first), b.update(second)
    reader = b.op(b.op(new_first, second), b.op(new_second, first), counter)
    at = places(b, b.finish())
    assert at[reader] < at[increment]
