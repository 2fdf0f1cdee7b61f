import pytest
import torch
from checks import assert_runs_like_eager, compile_fully, compile_partly, last_record, left_to_torch
from torch import nn
from torch.nn.utils import rnn

import vitrify
from vitrify.frontend.dynamo.backend import backend

pytestmark = pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5),
    "lstm projected": lambda: nn.LSTM(5, 6, proj_size=4),
    "gru": lambda: nn.GRU(5, 6, batch_first=True, bias=False),
    "gru deep": lambda: nn.GRU(5, 19, num_layers=3, bidirectional=True),
    "lstm projected both ways": lambda: nn.LSTM(5, 33, 2, False, bidirectional=True, proj_size=9),
    "rnn_tanh": lambda: nn.RNN(5, 6, bidirectional=True),
    "rnn_relu": lambda: nn.RNN(5, 6, nonlinearity="relu"),
}


def around(layer):
    def model(x):
        outputs, state = layer(x * 2)
        return outputs, outputs.relu(), state

    return model


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_one_loop_for_every_length_and_batch(kind):
    model = around(LAYERS[kind]().eval())
    compiled, graphs = compile_fully(model), vitrify.statistics().graphs
    for shape in ((3, 4), (7, 9), (12, 20), (40, 2)):
        assert_runs_like_eager(compiled, model, torch.randn(*shape, 5))
    assert vitrify.statistics().graphs == graphs + 2


def test_the_code_does_not_grow_with_the_length():
    model, steps = around(LAYERS["lstm"]().eval()), set()
    for length in (4, 400):
        with torch.inference_mode():
            assert_runs_like_eager(compile_fully(model, False), model, torch.randn(3, length, 5))
        steps.add(last_record().segments[0].report.steps)
    assert len(steps) == 1


def test_a_given_state_one_step_and_no_batch():
    lstm, gru = nn.LSTM(5, 6, 2, bidirectional=True).eval(), nn.GRU(5, 6).eval()

    def model(x, hidden, memory):
        return lstm(x[:1], (hidden, memory)), gru(x[:, 0], hidden[:1, 0])

    inputs = torch.randn(7, 3, 5), torch.randn(4, 3, 6), torch.randn(3, 4, 6).transpose(0, 1)
    compiled = compile_fully(model)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_other_dtypes(dtype):
    layer, x = LAYERS["lstm"]().eval().to(dtype), torch.randn(3, 9, 5, dtype=dtype)
    with torch.no_grad():
        actual = compile_fully(layer)(x)[0]
        exact = layer.double()(x.double())[0]
    torch.testing.assert_close(actual, exact.to(dtype))


def test_cells_compile():
    lstm, gru, plain = nn.LSTMCell(5, 6), nn.GRUCell(6, 7), nn.RNNCell(7, 4)

    def model(x):
        first = second = third = None
        for step in x:
            first = lstm(step, first)
            second = gru(first[0], second)
            third = plain(second, third)
        return first, second, third

    assert_runs_like_eager(compile_fully(model), model, torch.randn(3, 2, 5))


def test_a_layer_can_be_left_to_torch_whole():
    model = around(LAYERS["gru"]().eval())
    compiled = compile_partly(model, torch_executed_ops=["vitrify.gru"])
    assert_runs_like_eager(compiled, model, torch.randn(3, 4, 5))
    assert left_to_torch() == ["vitrify.gru.default"]


def test_gradients_and_new_weights_reach_a_layer():
    layer, x = LAYERS["lstm"]().eval(), torch.randn(3, 4, 5)
    model = around(layer)
    compiled = compile_fully(model)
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


def test_the_backend_given_as_a_function_compiles_a_layer_too():
    model, graphs = around(LAYERS["lstm"]().eval()), vitrify.statistics().graphs
    options = {"require_full_compilation": True}
    with torch.no_grad():
        compiled = torch.compile(model, backend=backend, fullgraph=True, options=options)
        assert_runs_like_eager(compiled, model, torch.randn(3, 4, 5))
    assert vitrify.statistics().graphs == graphs + 1


def test_other_backends_never_see_these_operations():
    from torch._dynamo.backends.common import aot_autograd

    targets = []

    def record(module, _):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return module

    compile_partly(torch.relu)
    with torch.no_grad(), torch._dynamo.config.patch(allow_rnn=True):
        other = aot_autograd(fw_compiler=record)
        torch.compile(around(nn.GRU(5, 6)), backend=other)(torch.randn(2, 3, 5))
    assert any("sigmoid" in target for target in targets)
    assert not any("vitrify" in target for target in targets)
