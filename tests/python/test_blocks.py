"""A repeated block is traced twice, and copied for those that would do alike."""

import copy
import logging
import re

import pytest
import torch
from checks import assert_runs_like_eager
from torch import nn

import vitrify
from vitrify import releases

pytestmark = pytest.mark.usefixtures("no_gradients")

DEPTH = 6


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.scale = index, 0.5
        self.layer, self.activation = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x, state):
        return x + self.activation(self.layer(x)) * self.scale


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(map(block, range(DEPTH)))

    def forward(self, x, state=None):
        for block in self.blocks:
            x = block(x, state)
        return x


@pytest.fixture
def copies(caplog):
    """Counts the blocks that have been copied. Older releases of PyTorch trace them all."""
    caplog.set_level(logging.DEBUG, "vitrify.cache")

    def are(count):
        found = sum(map(int, re.findall(r"(\d+) blocks of", caplog.text)))
        return found == (count if releases.is_newest(torch.__version__) else 0)

    return are


def check(plain, state=lambda: None):
    model, x = copy.deepcopy(plain), torch.randn(3, 4)
    vitrify.compile(model, require_full_compilation=True)
    graphs = vitrify.statistics().graphs
    ours, theirs = state(), state()
    assert_runs_like_eager(lambda: model(x, ours), lambda: plain(x, theirs))
    assert vitrify.statistics().graphs == graphs + 1
    return model, ours, theirs


def test_the_model_stays_one_program(copies):
    check(Stack(Block))
    assert copies(DEPTH - 2)
    assert len(vitrify.statistics().records[-1].segments) == 1


def test_torch_compile_copies_blocks_too_and_sees_one_change(copies):
    model, x = Stack(Block), torch.randn(3, 4)
    compiled = torch.compile(model, backend="vitrify", options={"require_full_compilation": True})
    assert_runs_like_eager(lambda: compiled(x), lambda: model(x))
    assert copies(DEPTH - 2)
    model.blocks[-1].scale = 3.0
    assert_runs_like_eager(lambda: compiled(x), lambda: model(x))


DIFFERENCES = {
    "a number": lambda block: setattr(block, "scale", 2.0),
    "a number's type": lambda block: setattr(block, "scale", torch.tensor(2.0)),
    "a layer's class": lambda block: setattr(block, "activation", nn.ReLU()),
    "no bias": lambda block: setattr(block.layer, "bias", None),
    "a weight's strides": lambda block: block.layer.weight.t_(),
    "a hook": lambda block: block.layer.register_forward_hook(lambda m, i, y: y * 2),
    "a hook on the block": lambda block: block.register_forward_hook(lambda m, i, y: y * 2),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_block_that_differs_is_traced(difference, copies):
    plain = Stack(Block)
    DIFFERENCES[difference](plain.blocks[-1])
    check(plain)
    assert copies(DEPTH - 3)


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_copy_is_guarded_like_the_rest(difference):
    plain = Stack(Block)
    model, _, _ = check(plain)
    for each in (model, plain):
        DIFFERENCES[difference](each.blocks[4])
    assert_runs_like_eager(model, plain, torch.randn(3, 4))


@pytest.mark.parametrize("tied", [(0, 1), (1, 2), (1, 4), (3, 4), range(DEPTH), (0, 1, 2)])
def test_blocks_that_share_a_layer(tied):
    plain = Stack(Block)
    for index in tied:
        plain.blocks[index].layer = plain.blocks[tied[0]].layer
    check(plain)


USES_OF_THE_INDEX = {
    "arithmetic": lambda block, x, state: x * (block.index + 1),
    "an operand": lambda block, x, state: x + block.index,
    "a branch that the first take alike": lambda block, x, state: x + (block.index >= 4),
    "a truth value": lambda block, x, state: x + bool(block.index // 4),
    "membership": lambda block, x, state: x + (block.index in (3, 5)),
    "a table of numbers": lambda block, x, state: x + (1, 1, 1, 2, 1, 3)[block.index],
    "a given table of numbers": lambda block, x, state: x + state["numbers"][block.index],
    "a dictionary": lambda block, x, state: x + state["special"].get(block.index, 0),
    "a tensor's row": lambda block, x, state: x + state["rows"][block.index],
    "a text": lambda block, x, state: x + (f"layer{block.index}" == "layer4"),
    "a slice": lambda block, x, state: x + (len(state["numbers"][: block.index]) > 3),
}


@pytest.mark.parametrize("use", USES_OF_THE_INDEX)
def test_a_block_that_knows_its_index(use):
    class Knowing(Block):
        def forward(self, x, state):
            return USES_OF_THE_INDEX[use](self, super().forward(x, state), state)

    state = {"numbers": [1, 1, 1, 2, 1, 3], "special": {4: 1}, "rows": torch.randn(DEPTH, 4)}
    check(Stack(Knowing), lambda: state)


class Memory:
    def __init__(self, index):
        self.past = torch.full((2, 4), float(index))


class Cache:
    def __init__(self, places=range(DEPTH)):
        memories = list(map(Memory, range(DEPTH)))
        self.layers = [memories[place] for place in places]


class Caching(Block):
    def forward(self, x, state):
        memory = state.layers[self.index]
        memory.past = torch.cat([memory.past, self.layer(x)])
        return x + memory.past.mean(0)


def check_cache(plain, cache):
    _, ours, theirs = check(plain, cache)
    torch.testing.assert_close([x.past for x in ours.layers], [x.past for x in theirs.layers])


def test_each_copy_has_its_own_place_in_a_cache(copies):
    check_cache(Stack(Caching), Cache)
    assert copies(DEPTH - 2)


@pytest.mark.parametrize("places", [(0, 1, 2, 3, 3, 2), (0, 1, 2, 2, 4, 0), (0, 0, 0, 0, 1, 1)])
def test_blocks_that_share_a_place_in_a_cache(places):
    check_cache(Stack(lambda index: Caching(places[index])), Cache)
    check_cache(Stack(Caching), lambda: Cache(places))


def test_blocks_that_change_what_they_share():
    class Counting(Block):
        def forward(self, x, state):
            state["outputs"].append(self.layer(x))
            state["total"].add_(1)
            return x + state["total"] + (len(state["outputs"]) > 3)

    _, ours, theirs = check(Stack(Counting), lambda: {"outputs": [], "total": torch.zeros(4)})
    torch.testing.assert_close(ours, theirs)


def test_a_caller_that_changes_a_block_on_the_way():
    class Meddling(Stack):
        def forward(self, x, state):
            for index, block in enumerate(self.blocks):
                if index == 4:
                    block.scale = 3.0
                x = block(x, state)
            return x

    check(Meddling(Block))
