"""Builds Programs as the graph's reader does: by hand, and at random from a seed."""

import dataclasses
import random

from mtflms.planner.costs import Costs, Link, Roofline
from mtflms.planner.program import HOST, RECEIVE, Loop, Op, Path, Program, Tensor, Work
from mtflms.planner.search import Room
from mtflms.units import MIB

TINY = 256
_FEATURES = "view control multi impure scratch stays unorderable host host_variable small summary overwrites"
ROOFLINE = Roofline(1e-6, {"matmul": 1e-12, "stream": 2e-12, "transpose": 4e-12})


def costs(bytes_per_second=12e9):
    return Costs(ROOFLINE, Link(bytes_per_second, bytes_per_second, "assumed"))


def rooms(program, card_bytes, bytes_per_second=12e9, **fields):
    return {card: Room(card_bytes, costs(bytes_per_second), **fields) for card in range(len(program.cards))}


class Builder:
    """Methods that add an op return its first output. `self[tensor]` is the op that made a tensor."""

    def __init__(self, cards=1):
        self.cards = tuple(f"/gpu:{card}" for card in range(cards))
        self.ops, self.tensors, self.received = [], [], {}

    def __getitem__(self, tensor):
        return self.tensors[tensor].op

    def add(self, op, outputs):
        """`outputs` holds the fields of each new Tensor."""
        index, first = len(self.ops), len(self.tensors)
        name = op.name or f"{op.type}_{index}"
        self.tensors += [Tensor(f"{name}:{at}", index, **{"card": op.card} | own) for at, own in enumerate(outputs)]
        self.ops.append(op._replace(name=name, outputs=tuple(range(first, len(self.tensors)))))
        return first

    def owner(self, tensor):
        return tensor if self.tensors[tensor].view_of < 0 else self.owner(self.tensors[tensor].view_of)

    def on_card(self, tensor, card):
        own = self.tensors[tensor]
        if card in (HOST, own.card):
            return tensor
        if (tensor, card) not in self.received:
            receive = Op("", RECEIVE, card, (tensor,), orderable=False, pure=False)
            self.received[tensor, card] = self.add(receive, [{"bytes": own.bytes or TINY}])
        return self.received[tensor, card]

    def op(self, *inputs, size=MIB, card=0, flops=0, stays="", name="", **fields):
        """An elementwise op, or with `flops` a matmul. A tuple as `size` gives several outputs."""
        inputs = tuple(self.on_card(tensor, card) for tensor in inputs)
        sizes = size if isinstance(size, tuple) else (size,)
        touched = sum(sizes) + sum(self.tensors[tensor].bytes for tensor in inputs)
        work = Work("matmul" if flops else "elementwise", flops, touched)
        op = Op(name, "MatMul" if flops else "Map", card, inputs, work=work, **fields)
        return self.add(op, [{"bytes": own, "stays_because": stays} for own in sizes])

    def batch(self, size=MIB):
        return self.op(size=size, card=HOST, pure=False, has_effect=True)

    def variable(self, size=MIB, card=0):
        return self.add(Op("", "VariableV2", card, pure=False), [{"bytes": size, "role": "variable"}])

    def view(self, tensor, *operands, **fields):
        own = self.tensors[tensor]
        op = Op("", "Reshape", own.card, (tensor, *operands), **fields)
        return self.add(op, [{"bytes": own.bytes, "view_of": tensor}])

    def read(self, variable):
        shown = self.view(variable)
        self.ops[-1] = self.ops[-1]._replace(type="Identity")
        return shown

    def update(self, variable, *inputs, **fields):
        own = self.tensors[variable]
        inputs = (variable, *(self.on_card(tensor, own.card) for tensor in inputs))
        op = Op(
            "", "AssignSub", own.card, inputs, pure=False, writes=(self.owner(variable),), has_effect=True, **fields
        )
        op = op._replace(work=Work("elementwise", 0, 2 * own.bytes))
        return self.add(op, [{"bytes": own.bytes, "view_of": variable}])

    def argument(self, outer, tensor, carried=False):
        """Shows a tensor of the Builder `outer` in this one, which is a loop's body."""
        own = outer.tensors[outer.owner(tensor)]
        fields = {"bytes": own.bytes, "stays_because": "carried"} if carried else {"bytes": 0, "role": own.role}
        return self.add(Op("", "Argument", own.card, orderable=False, pure=False), [fields])

    def loop(self, body, carried, constant, trips):
        """Returns every output."""
        loop = Loop(
            body, trips, tuple(range(len(carried))), paths=tuple(Path(at, at, at) for at in range(len(carried)))
        )
        op = Op("", "Loop", min(body.used_cards, default=HOST), (*carried, *constant), pure=False, loop=loop)
        self.add(op, [{"bytes": body.tensors[t].bytes, "card": body.tensors[t].card} for t in body.results])
        return self.ops[-1].outputs

    def finish(self, results=()):
        """One last op waits for each op that nothing else needs, as a train op does."""
        needed = {self[tensor] for op in self.ops for tensor in op.inputs} | {self[tensor] for tensor in results}
        needed.update(before for op in self.ops for before in op.after)
        loose = tuple(index for index in range(len(self.ops)) if index not in needed)
        ops = (*self.ops, Op("train", "NoOp", HOST, after=loose))
        return Program(self.cards, ops, tuple(self.tensors), (len(self.ops),), tuple(results))

    def finish_body(self, values):
        results = tuple(self.view(value, orderable=False) for value in values)
        return Program(self.cards, tuple(self.ops), tuple(self.tensors), tuple(map(self.__getitem__, results)), results)


def perceptron(layers=8, size=4 * MIB):
    """A plain training step: each layer is a matmul and an activation, and its backward pass needs both."""
    b = Builder()
    weights = [b.variable(MIB // 4) for _ in range(layers)]
    x, saved = b.op(b.batch(TINY), size=size), []
    for weight in weights:
        z = b.op(x, weight, size=size, flops=1e9)
        saved.append((weight, x, z))
        x = b.op(z, size=size)
    loss = b.op(x, size=TINY)
    gradient = b.op(x, loss, size=size)
    for weight, x, z in reversed(saved):
        inner = b.op(gradient, z, size=size)
        gradient = b.op(inner, weight, size=size, flops=1e9)
        b.update(weight, b.op(inner, x, size=MIB // 4, flops=1e9))
    return b.finish([loss])


class _Random:
    """Each Program has only some of the features, so that none hides another."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.cards = 2 if chance.random() < 0.3 else 1
        self.unit = chance.choice([TINY, 16 << 10, MIB, MIB, MIB, 4 * MIB, 1024 * MIB])
        self.odds = {feature: chance.choice([0, 0.1, 0.3]) for feature in _FEATURES.split()}

    def has(self, feature):
        return self.chance.random() < self.odds[feature]

    def size(self):
        if self.has("small"):
            return self.chance.choice([TINY, 4 << 10, 32 << 10])
        return self.unit * self.chance.choice([1, 1, 1, 2, 4])

    def card(self):
        return self.chance.randrange(self.cards)

    def op(self, b, *inputs, card, **fields):
        """One op with random features. It may return a view of its output, or its second output."""
        chance = self.chance
        inputs = [b.view(tensor) if self.has("view") else tensor for tensor in inputs]
        drawn = {
            "size": (self.size(), self.size()) if self.has("multi") else self.size(),
            "pure": not self.has("impure"),
            "scratch": (self.size(),) if self.has("scratch") else (),
            "stays": "excluded" if self.has("stays") and chance.random() < 0.5 else "",
            "orderable": not (self.has("unorderable") and chance.random() < 0.5),
        }
        if self.odds["overwrites"]:
            drawn["overwrites"] = tuple(range(len(inputs)))
        if self.has("control") and (earlier := [t for t in b.tensors[-8:] if b.ops[t.op].orderable]):
            drawn["after"] = (chance.choice(earlier).op,)
        b.op(*inputs, card=HOST if self.has("host") and chance.random() < 0.5 else card, **drawn | fields)
        made = chance.choice(b.ops[-1].outputs)
        while self.has("view"):
            made = b.view(made, *[b.op(made, size=TINY, card=HOST)] * (chance.random() < 0.2))
        return made

    def passes(self, b, x, weights):
        """Adds a forward and a backward pass. Returns the loss, and each weight's gradient."""
        chance, layers, card = self.chance, [], self.card()
        for weight in weights:
            card = self.card() if chance.random() < 0.3 else card
            values = [x, self.op(b, x, weight, card=card, flops=self.unit * chance.choice([20, 200, 1000]))]
            for _ in range(chance.randrange(4)):
                others = [chance.choice([weight, *values])] * chance.randrange(2)
                if self.has("impure"):
                    others.append(b.op(b.op(size=self.size(), card=card, pure=False), size=self.size(), card=card))
                values += [*(other for other in others if other != weight), self.op(b, values[-1], *others, card=card)]
            if self.has("summary"):
                b.op(chance.choice(values), size=TINY, card=chance.choice([HOST, card]))
            layers.append((weight, card, values))
            x = values[-1]
        loss = b.op(x, size=TINY, card=card)
        gradient, gradients = self.op(b, x, loss, card=card), []
        for weight, card, values in reversed(layers):
            for value in reversed(values[1:]):
                if chance.random() < 0.7:
                    gradient = self.op(b, gradient, value, card=card)
            size, flops = b.tensors[weight].bytes or self.unit, 200 * self.unit
            gradients.insert(0, self.op(b, gradient, values[0], card=card, flops=flops, size=size))
            if weight != weights[0]:
                gradient = self.op(b, gradient, weight, card=card, flops=flops)
        return loss, gradients

    def microbatches(self, b, x, weights):
        """The same passes in a loop that carries the sums of the loss and of the gradients."""
        sums = [b.op(size=size, card=self.card()) for size in (TINY, *(b.tensors[w].bytes for w in weights))]
        constant = [b.on_card(tensor, max(0, b.tensors[tensor].card)) for tensor in (x, *weights)]
        body = Builder(self.cards)
        carried = [body.argument(b, tensor, carried=True) for tensor in sums]
        x, *weights = [body.argument(b, tensor) for tensor in constant]
        loss, gradients = self.passes(body, x, weights)
        totals = [
            body.op(own, new, size=body.tensors[own].bytes, card=body.tensors[own].card)
            for own, new in zip(carried, [loss, *gradients], strict=True)
        ]
        loss, *gradients = b.loop(body.finish_body(totals), sums, constant, self.chance.randint(1, 4))
        return loss, gradients

    def training(self, in_loop):
        chance, b = self.chance, Builder(self.cards)
        counter = b.variable(TINY, chance.choice([HOST, 0]))
        variables = [
            b.variable(max(TINY, self.size() // 4), HOST if self.has("host_variable") else self.card())
            for _ in range(chance.choice([1, 2, 4, 6, 8]))
        ]
        if early := chance.random() < 0.5:
            b.update(counter)
        weights = [b.read(variable) for variable in variables]
        x = b.batch(self.size())
        loss, gradients = (self.microbatches if in_loop else self.passes)(b, x, weights)
        rate = self.op(b, b.view(counter), size=TINY, card=0, after=())
        for variable, gradient in zip(variables, gradients, strict=True):
            own = b.tensors[variable]
            if chance.random() < 0.4:
                slot = b.update(b.variable(own.bytes, own.card), gradient)
                gradient = b.op(slot, gradient, variable, size=own.bytes, card=own.card)
            updated = b.update(variable, gradient, rate)
            if self.has("summary"):
                b.op(updated, size=TINY, card=own.card)
        if not early:
            b.update(counter)
        return b.finish([loss])

    def dag(self):
        chance, b = self.chance, Builder(self.cards)
        values = [b.batch(self.size()), b.variable(self.size(), self.card())]
        for _ in range(chance.choice([1, 3, 10, 20, 40])):
            inputs = [
                chance.choice(values[-3:] if chance.random() < 0.6 else values) for _ in range(chance.randrange(4))
            ]
            values.append(self.op(b, *inputs, card=self.card(), flops=chance.choice([0, 0, 200 * self.unit])))
        return b.finish([values[-1], *chance.sample(values, chance.randrange(2))])


def random_program(seed):
    """Of every four seeds, two give a training step, one gives it in a loop, and one gives a graph of no shape."""
    source = _Random(seed)
    return source.dag() if seed % 4 == 3 else source.training(in_loop=seed % 4 == 2)


def renamed(program, seed=0):
    chance = random.Random(seed)
    ops = tuple(
        op._replace(name=str(chance.random()), loop=op.loop and op.loop._replace(body=renamed(op.loop.body, seed + 1)))
        for op in program.ops
    )
    tensors = tuple(tensor._replace(name=str(chance.random())) for tensor in program.tensors)
    return dataclasses.replace(program, ops=ops, tensors=tensors)
