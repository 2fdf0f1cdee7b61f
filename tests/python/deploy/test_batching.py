import numpy as np
import pytest
import torch
from served import Accumulator, export_function, export_scorer, scorer_inputs
from torch import nn

import vitrify
from vitrify.runtime.batching import Batcher, read_json


@pytest.fixture(scope="module")
def scorer():
    model, program = export_scorer(fewest=3, most=8)
    return model, Batcher(program)


def request(rows, length=5):
    return [tensor.numpy() for tensor in scorer_inputs(rows, length)]


def assert_answers(model, inputs, outputs):
    expected = model(*map(torch.from_numpy, inputs), 2.0)
    torch.testing.assert_close(list(map(torch.from_numpy, outputs)), list(expected.values()))


@pytest.mark.parametrize("rows", [0, 1, 3, 8, 9, 24])
def test_any_number_of_rows_is_cut_or_padded_to_the_range(scorer, rows):
    model, batcher = scorer
    inputs = request(rows)
    assert_answers(model, inputs, batcher.run(inputs))


def test_requests_that_are_alike_share_a_call(scorer, monkeypatch):
    model, batcher = scorer
    shapes, run = [], batcher.program.run
    monkeypatch.setattr(batcher.program, "run", lambda *xs: shapes.append(xs[1].shape) or run(*xs))
    requests = [request(1), request(4, length=2), request(0), request(3), request(2, length=2)]
    for inputs, outputs in zip(requests, batcher.run_together(requests), strict=True):
        assert_answers(model, inputs, outputs)
    assert shapes == [(4, 5), (6, 2)]


def test_a_bad_request_fails_alone(scorer):
    model, batcher = scorer
    x, ids = good = request(2)
    bad = [[x, ids + 10], [x, ids[:1]], [x[0], ids], [x.astype(np.float64), ids]]
    first, *errors, last = batcher.run_together([good, *bad, good])
    assert_answers(model, good, first)
    assert_answers(model, good, last)
    assert isinstance(errors[0], IndexError)
    for error, message in zip(errors[1:], ["'ids' has 1 rows", "2 axes", "float64"], strict=True):
        assert isinstance(error, vitrify.InputError) and message in str(error)


def test_a_program_of_one_size_that_writes_to_its_input_leaves_the_rows_alone():
    batcher = Batcher(export_function(lambda x: x.add_(1) * 2, torch.zeros(2)))
    x = np.arange(5, dtype=np.float32)
    assert batcher.run([x])[0].tolist() == [2, 4, 6, 8, 10]
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_a_program_with_state_or_without_a_batch_is_refused():
    with pytest.raises(ValueError, match="updates 'total'"):
        Batcher(vitrify.export(Accumulator().eval(), (torch.ones(3),)))
    with pytest.raises(ValueError, match=r"unlike output: float32\[3\]"):
        Batcher(export_function(lambda x: x.sum(0), torch.ones(2, 3)))


def test_json_takes_the_dtypes_of_the_inputs(scorer):
    x, ids = read_json(scorer[1].program, {"ids": [[1, 2.0]], "x": [[0, 0.5]]})
    assert (x.dtype, x.tolist()) == (np.float32, [[0, 0.5]])
    assert (ids.dtype, ids.tolist()) == (np.int64, [[1, 2]])


@pytest.mark.parametrize("ids", [[[1.5]], [[2**63]], [[2**70]], [["1"]], [[None]], [[1], []], {}])
def test_json_is_never_rounded_or_wrapped_into_an_integer(scorer, ids):
    with pytest.raises(vitrify.InputError, match="input 'ids'"):
        read_json(scorer[1].program, {"x": [[0]], "ids": ids})


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(3, 3, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, x):
        y = self.layer(self.convolution(x)).cumsum(1).clone()
        y[:, 0] = 1
        return y[torch.arange(x.shape[0]), x[..., 0].argmax(1)]


def batcher_of(model, fewest=1, **options):
    shapes = {"min_shape": (fewest, 3, 8), "opt_shape": (4, 3, 8), "max_shape": (8, 3, 8)}
    return Batcher(vitrify.export(model, (vitrify.Input(**shapes),), **options))


@pytest.mark.parametrize(
    ("make", "options", "are_apart"),
    [
        (lambda: nn.Softmax(1), {}, True),
        (lambda: Recurrent(8, 4, batch_first=True), {}, True),
        (lambda: Encoder().eval(), {}, True),
        (lambda: nn.Linear(8, 4), {"quantization": "int8dq"}, True),
        (lambda: nn.Softmax(0), {}, False),
        (lambda: Recurrent(8, 4), {}, False),
        (lambda: nn.Linear(8, 4), {"quantization": "fp8dq"}, False),
        (lambda: lambda x: x / x.shape[0], {}, False),
        (lambda: lambda x: x + torch.arange(x.shape[0])[:, None, None], {}, False),
        (lambda: lambda x: x.flip(0), {}, False),
        (lambda: lambda x: x.transpose(0, 1).reshape(x.shape), {}, False),
        (lambda: lambda x: x if x.sum() > 0 else -x, {}, False),
    ],
)
def test_requests_are_joined_only_if_no_row_can_affect_another(make, options, are_apart):
    batcher = batcher_of(make(), **options)
    assert batcher.keeps_rows_apart == are_apart
    requests = [[(torch.randn(rows, 3, 8) * rows).numpy()] for rows in (2, 1, 3)]
    for inputs, outputs in zip(requests, batcher.run_together(requests), strict=True):
        np.testing.assert_allclose(outputs[0], batcher.program.run(*inputs)[0], atol=1e-5)


def test_a_fixed_batch_is_not_told_apart_by_position():
    x, table = torch.randn(4, 4), torch.randn(4)
    assert Batcher(export_function(lambda x: x + table, x)).keeps_rows_apart
    assert not Batcher(export_function(lambda x: x + table[:, None], x)).keeps_rows_apart


def test_rows_that_affect_each_other_are_not_cut_but_a_datasets_run_alone():
    batcher, x = batcher_of(nn.Softmax(0)), torch.randn(9, 3, 8).numpy()
    with pytest.raises(vitrify.InputError, match="may affect each other"):
        batcher.run([x])
    assert (batcher.run_records([x])[0] == 1).all()
