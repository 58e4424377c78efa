"""Draws a small training program from a seed, as plain data. `model.py` turns it into a graph."""

import random
from dataclasses import dataclass, replace

STEPS = 4
ROOM_TO_SPARE = 20  # So many times its smallest budget, with which a step is mostly left alone.
ACTIVATIONS = ("tanh", "sigmoid", "expm1", "log1p", "gelu", "rsqrt", "cube", "neutral", "transposed", "softmax")
PLAIN_LAYERS = ("dense", "dense", "dense", "gated", "tied", "twice", "dropout", "noise", "embedding", "split", "host")
STATEFUL_LAYERS = ("batch_norm", "counter", "stale_read", "spectral", "counting_loop", "checked")
CALLING_LAYERS = ("cond", "switch_case", "function", "custom_gradient", "recompute_grad")
LOOP_LAYERS = ("while_loop", "scan", "map_fn")
LARGE_LAYERS = ("attention", "attention", "one_hot", "logits")
OPTIMIZERS = ("sgd", "momentum", "adam", "adagrad", "rmsprop", "by_hand")
SCHEDULES = ("always", "always", "always", "accumulate", "loss_scale", "skip", "rotate", "microbatches")
JOINS = ("group", "nested_groups", "no_op", "identity", "tuple", "unread")


@dataclass(frozen=True)
class Layer:
    """`number` names its variables and seeds its random ops. `choice` settles whatever else its kind leaves open."""

    kind: str
    number: int
    activation: str
    choice: int
    inner: tuple = ()


@dataclass(frozen=True)
class Recipe:
    """`rows` and `training` are for each step. `room` is the budget over the smallest.

    One that `interrupts` does something else after its second step: a graph fetches the loss alone, and eager code sets
    the global seed.
    """

    seed: int
    control_flow: int
    variables: str
    rows: tuple
    width: int
    layers: tuple
    optimizer: str
    schedule: str
    clips: bool
    averages: str
    joins: tuple
    updates_first: bool
    summaries: tuple
    feeds: bool
    interrupts: bool
    training: tuple
    room: float
    link: str
    recompute: bool
    asks_for_xla: bool

    def all_layers(self):
        stack = list(self.layers)
        while stack:
            yield (layer := stack.pop())
            stack += layer.inner

    def has(self, *kinds):
        return any(layer.kind in kinds for layer in self.all_layers())


def draw(seed):
    """No program has a race, so stock's result is the only right one."""
    rng = random.Random(seed)
    control_flow = rng.choice((1, 2))
    schedule = rng.choice(SCHEDULES)
    # Ref variables cannot cross into a function. Version 2's branches and loops are functions, as is any switch_case.
    may_have_refs = control_flow == 1 and schedule != "rotate"
    variables = rng.choice(("ref", "ref", "resource", "mixed")) if may_have_refs else "resource"
    rows, width = rng.choice(((1024, 64), (512, 128), (64, 384)))  # From all activations to nearly all state.
    kinds = [*PLAIN_LAYERS * 2, *STATEFUL_LAYERS, *CALLING_LAYERS, "cond", "cond"]
    if schedule == "microbatches":
        kinds = [*PLAIN_LAYERS * 2, "cond"]
    elif rng.random() < 0.3:
        kinds += LOOP_LAYERS * 3
    barred = dict.fromkeys(("switch_case", "recompute_grad"), variables != "resource")
    barred["checked"] = schedule == "loss_scale"  # Its first gradients overflow.
    kinds = [kind for kind in kinds if not barred.get(kind)]
    numbers = iter(range(1, 1000))
    return Recipe(
        seed,
        control_flow,
        variables,
        tuple(rows - 16 * rng.randrange(3) for _ in range(STEPS)) if rng.random() < 0.15 else (rows,) * STEPS,
        width,
        _with_large_layers(seed, tuple(_layer(rng, kinds, numbers, depth=0) for _ in range(rng.randint(2, 4)))),
        rng.choice(OPTIMIZERS),
        schedule,
        clips=rng.random() < 0.3,
        averages=rng.choice(("", "", "", "", "read", "implicit")),
        joins=tuple(rng.choices(JOINS, k=3)),
        updates_first=rng.random() < 0.5,
        summaries=tuple(kind for kind in ("loss", "activation", "gradient") if rng.random() < 0.2),
        feeds=rng.random() < 0.5,
        training=tuple(rng.random() < 0.7 for _ in range(STEPS)),
        interrupts=rng.random() < 0.25,
        room=rng.choice((*(1, 1, 1.15, 1.4) * 4, ROOM_TO_SPARE)),
        link=rng.choice(("20MB/s", "2GB/s", "100GB/s")),
        recompute=rng.random() < 0.8,
        asks_for_xla=seed % 13 == 3,
    )


def _with_large_layers(seed, layers):
    """Every third program has some, anywhere. Their tensors are far larger than their inputs."""
    rng, numbers = random.Random(f"large {seed}"), iter(range(1000, 2000))

    def among(layers, count):
        layers = [replace(own, inner=among(own.inner, 0)) for own in layers]
        for at in range(len(layers)) if not count else ():
            layers[at] = large() if rng.random() < 0.3 else layers[at]
        for _ in range(count):
            layers.insert(rng.randint(0, len(layers)), large())
        return tuple(layers)

    def large():
        return Layer(rng.choice(LARGE_LAYERS), next(numbers), rng.choice(ACTIVATIONS), rng.randrange(12))

    return layers if seed % 3 else among(layers, rng.randint(1, 2))


def _layer(rng, kinds, numbers, depth):
    kind, inner = rng.choice(kinds), ()
    if kind in ("cond", "switch_case", *LOOP_LAYERS):
        inside = [*PLAIN_LAYERS, "counter", "counter"] if "counter" in kinds else [*PLAIN_LAYERS]
        inside += ["cond"] * 2 * (depth == 0)
        count = {"cond": 2, "switch_case": 3}.get(kind, 1)
        inner = tuple(_layer(rng, inside, numbers, depth + 1) for _ in range(count))
    return Layer(kind, next(numbers), rng.choice(ACTIVATIONS), rng.randrange(12), inner)
