"""Random programs against eager on the CPU. VITRIFY_RANDOM_GRAPHS may name seeds, as in `5:90`."""

import os

import pytest
from generator import generate
from gpu_checks import GPU
from programs import failure_of, shrink
from torch.overrides import TorchFunctionMode

import vitrify

QUICK, ALL = 25, 2000


class StableTies(TorchFunctionMode):
    """PyTorch leaves open which of equal elements comes first. On a GPU we take the earliest."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        usual = function(*args, **kwargs)  # What it refuses stays refused.
        is_sorting = name in ("sort", "argsort", "topk")
        return getattr(self, name)(*args, **kwargs) if is_sorting else usual

    @staticmethod
    def sort(x, dim=-1, descending=False, stable=None):
        return x.sort(dim=dim, descending=descending, stable=True)

    def argsort(self, *args, **kwargs):
        return self.sort(*args, **kwargs).indices

    def topk(self, x, k, dim=-1, largest=True, sorted=True):
        parts = self.sort(x, dim, largest)
        return tuple(part.narrow(dim, 0, k).clone() if x.dim() else part for part in parts)


def assert_agree(seeds):
    runs, reports = vitrify.statistics().runs, []
    for seed in seeds:
        with StableTies():
            program = generate(seed)
        if failure := failure_of(program, GPU):
            kind = type(failure)
            small = shrink(program, lambda each, kind=kind: isinstance(failure_of(each, GPU), kind))
            reports.append(
                f"seed {seed} fails, and shrinks to\n{small}\n{failure_of(small, GPU)}\n"
            )
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)
    assert vitrify.statistics().runs > runs


def test_random_programs_give_eagers_answers():
    assert_agree(range(*map(int, os.environ.get("VITRIFY_RANDOM_GRAPHS", str(QUICK)).split(":"))))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(QUICK, ALL, QUICK))
def test_many_more_do(first):
    assert_agree(range(first, first + QUICK))
