"""Every model that can be timed, by name."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import architectures, workloads
from benchmarks.workloads import Call, Workload


class _ThreeOperations(nn.Module):
    """So little work that the cost of a call is all there is to measure."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return (x * y + 1).relu()


def _three_operations() -> Workload:
    torch.manual_seed(0)
    return _ThreeOperations(), (torch.randn(4, 16), torch.randn(4, 16))


def _two_layers() -> Workload:
    """For trying a suite in seconds."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512))
    return model.eval(), (torch.randn(1, 16, 512),)


def _thin_bert(layers: int) -> Workload:
    """A graph of any length, with few weights."""
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    config = BertConfig(
        num_hidden_layers=layers, hidden_size=128, num_attention_heads=2, intermediate_size=512
    )
    model = Call(BertModel(config), lambda m, ids: m(input_ids=ids).last_hidden_state)
    return model.eval(), (torch.randint(config.vocab_size, (1, 128)),)


MODELS: dict[str, Callable[[], Workload]] = {
    **{name: partial(workloads.build, name) for name in workloads.WORKLOADS | workloads.MOBILE},
    **{name: partial(architectures.build, name) for name in architectures.ARCHITECTURES},
    "three_operations": _three_operations,
    "two_layers": _two_layers,
    "thin_bert_12": partial(_thin_bert, 12),
    "thin_bert_120": partial(_thin_bert, 120),
}


def __getattr__(name: str) -> Callable[[], Workload]:
    """For the command line: `vitrify profile benchmarks.catalog:resnet50`."""
    if name not in MODELS:
        raise AttributeError(name)
    return MODELS[name]
