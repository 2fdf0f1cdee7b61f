import pytest
import torch
from checks import assert_runs_like_eager, compile_partly, left_to_torch
from torch import nn
from torch.nn.utils import rnn

import vitrify

pytestmark = pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5),
    "lstm projected": lambda: nn.LSTM(5, 6, proj_size=4),
    "gru": lambda: nn.GRU(5, 6, batch_first=True, bias=False),
    "rnn_tanh": lambda: nn.RNN(5, 6, bidirectional=True),
    "rnn_relu": lambda: nn.RNN(5, 6, nonlinearity="relu"),
}


def around(layer):
    def model(x):
        outputs, state = layer(x * 2)
        return outputs, outputs.relu(), state

    return model


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_one_operation_for_every_length(kind, mode):
    model = around(LAYERS[kind]().eval())
    compiled, graphs = compile_partly(model), vitrify.statistics().graphs
    with mode():
        for shape in ((3, 4), (7, 9), (12, 20)):
            assert_runs_like_eager(compiled, model, torch.randn(*shape, 5))
    assert vitrify.statistics().graphs == graphs + 2
    assert left_to_torch() == [f"vitrify.{kind.split()[0]}.default"]


def test_gradients_and_new_weights_reach_a_layer():
    layer, x = LAYERS["lstm"]().eval(), torch.randn(3, 4, 5)
    model = around(layer)
    compiled = compile_partly(model)
    assert_runs_like_eager(compiled, model, x)
    layer.load_state_dict(LAYERS["lstm"]().state_dict(), assign=True)
    assert_runs_like_eager(compiled, model, x)
    actual, expected = (
        torch.autograd.grad(f(x)[1].sum(), list(layer.parameters())) for f in (compiled, model)
    )
    torch.testing.assert_close(actual, expected)


def test_packed_sequences_give_eagers_answer():
    layer = nn.GRU(5, 6).eval()

    def model(x, lengths):
        outputs, state = layer(rnn.pack_padded_sequence(x * 2, lengths))
        return rnn.pad_packed_sequence(outputs)[0] + 1, state

    compiled = torch.compile(model, backend="vitrify")
    for lengths in ([4, 2, 1], [3, 3, 2]):
        assert_runs_like_eager(compiled, model, torch.randn(4, 3, 5), torch.tensor(lengths))


def test_other_backends_never_see_these_operations():
    from torch._dynamo.backends.common import aot_autograd

    targets = []

    def record(module, _):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return module

    compile_partly(torch.relu)
    with torch.no_grad():
        backend = aot_autograd(fw_compiler=record)
        torch.compile(around(nn.GRU(5, 6)), backend=backend)(torch.randn(2, 3, 5))
    assert any("sigmoid" in target for target in targets)
    assert not any("vitrify" in target for target in targets)
