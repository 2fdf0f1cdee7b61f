"""A seed gives eager's random numbers."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import vitrify

DRAWS = {
    "uniform": lambda x: x + torch.rand_like(x) + torch.empty_like(x).uniform_(-2, 5),
    "normal": lambda x: x * torch.randn_like(x) + torch.normal(x, 2.0),
    "float64": lambda x: torch.rand(x.shape, dtype=torch.float64) + torch.randn_like(x.double()),
    "integers": lambda x: torch.randint(3, 1000, x.shape) + torch.randint(2**30, x.shape),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()),
    "unread": lambda x: [torch.rand(5), x + torch.rand(1)][1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_saved_program_draws_eagers_numbers(name):
    function = DRAWS[name]
    program = vitrify.export(function, (torch.randn(3, 17),), dynamic_shapes=[{0: Dim("n", min=1)}])
    for rows in (1, 16, 37):
        x = torch.randn(rows, 17)
        program.seed(rows)
        actual = program(x), program(x)
        torch.manual_seed(rows)
        torch.testing.assert_close(actual, (function(x), function(x)))


def test_choices_follow_their_chances():
    chances = torch.tensor([0.1, 0.0, 0.6, 0.3]).repeat(4000, 1)
    program = vitrify.export(lambda x: (x.multinomial(1), x.bernoulli(0.75)), (chances,))
    chosen, kept = program.seed(0)(chances)
    shares = chosen.flatten().bincount(minlength=4) / len(chosen)
    torch.testing.assert_close(shares, chances[0], rtol=0, atol=0.03)
    assert abs((kept[:, 2] == 0).float().mean() - 0.25) < 0.03


def test_without_a_seed_each_session_draws_its_own():
    x = torch.zeros(20)
    program = vitrify.export(DRAWS["normal"], (x,))
    assert not torch.equal(program.session()(x), program.session()(x))


@pytest.mark.parametrize("way", ["torch", "vitrify"])
@torch.no_grad()
def test_a_compiled_model_draws_eagers_numbers(way):
    def model(x):
        noisy = functional.dropout(x.sin() + torch.randn_like(x), 0.3)
        return noisy.softmax(1).multinomial(2), noisy * torch.empty_like(x).exponential_()

    compiled = torch.compile(model, backend="vitrify") if way == "torch" else vitrify.compile(model)
    x, runs = torch.randn(5, 40), vitrify.statistics().runs
    results = []
    for each in (compiled, model):
        torch.manual_seed(3)
        results.append([each(x), each(x), torch.rand(1)])
    torch.testing.assert_close(*results)
    assert vitrify.statistics().runs > runs


def test_a_model_that_draws_may_also_keep_state():
    class Walk(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x + torch.rand(4)
            return self.total * 2

    model, x = Walk(), torch.randn(4)
    program = vitrify.export(model, (x,)).seed(3)
    torch.manual_seed(3)
    for _ in range(3):
        torch.testing.assert_close(program(x), model(x))
