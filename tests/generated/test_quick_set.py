"""A few of the generated programs. `make fuzz` runs thousands."""

import numpy as np
import pytest

from tests.generated import fuzz, recipes
from tests.generated.trials import differences
from tests.generated.ways import WAYS, Run

SEEDS = range(24)
FOUND_FAULTS = [
    (187, "session"),  # A loop that is planned twice.
    (967, "session"),  # One with a known branch inside.
    (113, "rewrite"),  # The output of a sparse update on the host is read.
    (39, "keras"),  # A label's gradient is added to a copy of the logits'.
    (102, "session"),  # The host does an update in a branch.
    (200, "rewrite"),  # Grappler folds an update whose ref a branch takes.
    (288, "function"),  # The smallest tensor under a branch's condition is in its gradient.
    (488, "function"),  # A call that has to run returns all that its gradient needs.
    (863, "function"),  # The host does an update in a switch_case.
]
RUNS = [*fuzz.runs_of(SEEDS, count=2), *FOUND_FAULTS]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return fuzz.train(RUNS, tmp_path_factory.mktemp("generated") / "outcomes.jsonl")


@pytest.mark.parametrize("run", RUNS, ids="{0[0]}-{0[1]}".format)
def test_every_variable_changes_as_in_stock_within_the_budget(outcomes, run):
    outcome = outcomes[run]
    assert outcome["verdict"] == "same", f"{outcome['detail']}\n{recipes.draw(run[0])}"


def test_nearly_every_run_has_a_plan_and_all_kinds_of_plan_occur(outcomes):
    plans = [outcome["plan"] for outcome in outcomes.values()]
    assert sum(plan[0] != "left_alone" for plan in plans) >= 0.8 * len(plans)
    assert {word for plan in plans for word in plan} >= {
        "swaps",
        "recomputes",
        "state",
        "one_hots",
        "slices",
        "fusions",
    }


def test_nearly_every_program_trains_on_half_of_stocks_peak(outcomes):
    assert sum(outcomes[seed, "rewrite"]["on half"] for seed in SEEDS) >= 0.9 * len(SEEDS)


def test_the_set_takes_every_way_in():
    assert {way for _, way in RUNS} == set(WAYS) == set(fuzz.WAYS)


def test_the_set_has_every_kind_of_layer_and_update():
    drawn = list(map(recipes.draw, SEEDS))
    kinds = (
        *recipes.PLAIN_LAYERS,
        *recipes.STATEFUL_LAYERS,
        *recipes.CALLING_LAYERS,
        *recipes.LOOP_LAYERS,
        *recipes.LARGE_LAYERS,
    )
    assert {layer.kind for recipe in drawn for layer in recipe.all_layers()} == set(kinds)
    assert {recipe.optimizer for recipe in drawn} == set(recipes.OPTIMIZERS)
    assert {recipe.schedule for recipe in drawn} == set(recipes.SCHEDULES)
    assert {(recipe.control_flow, recipe.variables) for recipe in drawn} >= {(1, "ref"), (1, "mixed"), (2, "resource")}


def _run(change, loss=1.0):
    first = np.full(4, 100, np.float32)
    return Run({"w": first}, {"w": first + np.float32(change)}, {"loss of step 0": loss})


@pytest.mark.parametrize(
    "ours", [_run(0), _run([0.5, 0.5, 0.5, 0.501]), _run(np.nan), _run(0.5, loss=1.001), Run(), _run(0.5, np.nan)]
)
def test_a_change_that_is_small_beside_the_variable_still_counts(ours):
    assert differences(ours, _run(0.5))
    assert not differences(_run(0.5), _run(0.5))
