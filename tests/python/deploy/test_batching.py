import numpy as np
import pytest
import torch
from served import Accumulator, export_function, export_scorer, scorer_inputs

import vitrify
from vitrify.serving.batching import Batcher, read_json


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
