import copy
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from served import Accumulator, Scorer, export_function, export_scorer, scorer_inputs
from torch.testing import assert_close

import vitrify


@pytest.fixture(scope="module")
def scorer():
    return export_scorer()


@pytest.fixture(scope="module")
def fresh_accumulator():
    return vitrify.export(Accumulator().eval(), (torch.ones(3),))


@pytest.fixture
def accumulator(fresh_accumulator):
    return copy.copy(fresh_accumulator)


def as_tensors(arrays):
    assert all(type(array) is np.ndarray for array in arrays.values())
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def test_it_gives_the_kind_that_it_was_given(scorer):
    model, program = scorer
    x, ids = scorer_inputs(3)
    expected = model(x, ids, 2.0)
    assert_close(program(x.clone().requires_grad_(), ids, 2.0), expected)
    assert_close(program(ids=ids, x=x.numpy()), expected)
    assert_close(as_tensors(program(x.numpy(), ids=ids.numpy())), expected)
    assert_close(program.run(x, ids), list(expected.values()))
    with torch.device("meta"):
        actual = program(x, ids)
    assert_close(actual, expected)


def misaligned(x):
    return np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "Fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "with gaps": lambda x: x.repeat(2, axis=1)[:, ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned and read-only": misaligned,
    "transposed tensor": lambda x: torch.tensor(x).T.contiguous().T,
    "expanded tensor": lambda x: torch.tensor(x)[1:2].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_may_lie_in_any_way(scorer, layout):
    model, program = scorer
    inputs = [LAYOUTS[layout](tensor.numpy()) for tensor in scorer_inputs(3)]
    expected = model(*(torch.tensor(array.tolist()) for array in inputs), 2.0)
    assert_close(torch.as_tensor(program(*inputs)["scores"]), expected["scores"])


def test_a_lazily_negated_tensor_is_read_as_it_prints(scorer):
    model, program = scorer
    x, ids = scorer_inputs(3)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert_close(program(negated, ids), model(-x, ids, 2.0))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((3, 4)), "float64"),
        (np.zeros((3, 4), np.complex64), "must be float32, not complex64"),
        (np.zeros((3, 4), np.uint16), "must be float32, not uint16"),
        (np.zeros(4, np.float32), r"\[4\]"),
        (np.zeros((3, 5), np.float32), "5"),
        (np.zeros((9, 4), np.float32), "9"),
        ([[0.0] * 4] * 3, "not list"),
        (None, "not NoneType"),
        (torch.zeros(3, 4, device="meta"), "not on meta"),
        (torch.zeros(3, 4).to_sparse(), "dense"),
        (torch.zeros(3, 4, dtype=torch.complex64), "complex64"),
    ],
)
def test_a_bad_input_is_named(scorer, x, message):
    with pytest.raises(vitrify.InputError, match=f"input 'x'.*{message}"):
        scorer[1](x, np.zeros((3, 5), np.int64))


def test_inputs_must_agree_in_count_and_shared_sizes(scorer):
    x, ids = scorer_inputs(3)
    with pytest.raises(vitrify.InputError, match="input 'ids'"):
        scorer[1](x, ids[:2])
    with pytest.raises(vitrify.InputError, match=r"\(x, ids\), but got 1"):
        scorer[1].run(x)
    with pytest.raises(IndexError):
        scorer[1](x, ids + 10)


def test_it_describes_itself(scorer):
    x, ids = scorer[1].inputs
    assert (x.name, x.dtype, x.shape, x.is_written) == ("x", "float32", ("batch", 4), False)
    assert (ids.min_shape[0], ids.opt_shape, ids.max_shape) == (1, (4, 5), (8, 6))
    assert repr(scorer[1]) == (
        "<vitrify.Program (x: float32[batch, 4], ids: int64[batch, length]) -> "
        "(scores: float32[batch, 3], best: int64[batch])>"
    )


def test_a_number_serves_for_a_tensor_of_rank_zero():
    program = export_function(lambda a, n: a * n, torch.tensor(1.5), torch.tensor(2).char())
    assert program(0.5, 6) == program(np.float32(0.5), np.int8(6)) == np.array(3, np.float32)
    for bad in (128, 1.5):
        with pytest.raises(vitrify.InputError, match="input 'n' must be int8"):
            program(0.5, bad)


def test_float32_stands_in_for_bfloat16_under_numpy():
    program = export_function(lambda x: -x, torch.ones(8).bfloat16())
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    x = torch.tensor([*ties, 0.1, -0.0, 1e-40, 3.4e38, torch.inf, torch.nan])
    x.view(torch.int32)[-1] = 0x7FFFFFFF  # Rounding would carry this NaN into the sign.
    expected = -x.bfloat16()
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    assert_close(program(x.bfloat16()), expected, **exactly)
    assert_close(torch.from_numpy(program(x.numpy())), expected.float(), **exactly)

    own = ml_dtypes.bfloat16
    y = program(x.bfloat16().float().numpy().astype(own))
    assert y.dtype == own
    assert_close(torch.from_numpy(y.astype(np.float32)), expected.float(), **exactly)


def test_a_write_to_an_input_reaches_the_caller():
    program = export_function(lambda x: x.add_(1) * 2, torch.zeros(3))
    assert program.inputs[0].is_written
    tensor = torch.zeros(3)
    for x in (tensor, np.zeros(6, np.float32)[::-2], np.zeros(3, ">f4")):
        assert (program(x).tolist(), x.tolist()) == ([2] * 3, [1] * 3)
    assert tensor._version > 0
    for x in (np.frombuffer(bytes(12), np.float32), torch.zeros(1).expand(3)):
        with pytest.raises(vitrify.InputError, match="writes to input 'x'"):
            program(x)


def test_an_output_too_large_to_allocate_is_a_memory_error():
    any_length = ({0: torch.export.Dim("length")},)
    program = vitrify.export(torch.nn.ReLU().eval(), (torch.ones(4),), dynamic_shapes=any_length)
    for huge in (torch.ones(1).expand(2**47), np.broadcast_to(np.float32(1), 2**47)):
        with pytest.raises(MemoryError):
            program(huge)


def test_state_can_be_read_reset_and_put_back(accumulator):
    ones = np.ones(3, np.float32)
    assert [accumulator(ones)[0] for _ in range(2)] == [2, 4]
    kept = accumulator.state()
    accumulator.reset_state()
    assert accumulator(ones)[0] == 2
    assert kept["total"].tolist() == [2, 2, 2]
    accumulator.refit(kept)
    assert accumulator(ones)[0] == 6


@pytest.mark.parametrize("how", ["copy", "deepcopy", "pickle", "save"])
def test_a_copy_goes_on_from_the_same_state_by_itself(accumulator, how, tmp_path):
    ones = np.ones(3, np.float32)
    accumulator.threads = 3
    accumulator(ones)
    if how == "save":
        accumulator.save(tmp_path / "model.vitrify")
        other = vitrify.load(tmp_path / "model.vitrify", threads=3)
    else:
        other = getattr(copy, how, lambda x: pickle.loads(pickle.dumps(x)))(accumulator)
    assert other.threads == 3
    assert [program(ones)[0] for program in (other, other, accumulator)] == [4, 6, 4]


def test_refit_takes_a_whole_state_dict_or_a_part(scorer):
    model, original = scorer
    program, other, inputs = copy.copy(original), Scorer().eval(), scorer_inputs(2)
    other.norm.running_var += 1
    program.refit(other.state_dict())
    assert_close(program(*inputs), other(*inputs, 2.0))
    other.head.weight.data = torch.randn(4, 3).T
    program.refit({"head.weight": other.head.weight.detach().numpy()})
    assert_close(program(*inputs), other(*inputs, 2.0))
    assert_close(original(*inputs), model(*inputs, 2.0))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"head.wieght": torch.zeros(3, 4)}, "did you mean 'head.weight'"),
        ({"head.weight": torch.zeros(4, 3)}, "head.weight"),
        ({"head.weight": torch.zeros(3, 4).double()}, "head.weight"),
        ({"head.weight": None}, "head.weight"),
    ],
)
def test_a_refused_refit_changes_nothing(scorer, bad, message):
    model, program = scorer
    with pytest.raises(vitrify.InputError, match=message):
        program.refit({"head.bias": torch.ones(3), **bad})
    inputs = scorer_inputs(2)
    assert_close(program(*inputs), model(*inputs, 2.0))


def test_threads_may_call_at_once_with_different_shapes(scorer):
    model, program = scorer
    calls = [scorer_inputs(1 + i % 8, 1 + i % 6) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(lambda inputs: program(*inputs), calls))
    assert_close(actual, [model(*inputs, 2.0) for inputs in calls])


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2"])
def test_a_bad_count_of_threads_is_refused(accumulator, count):
    with pytest.raises(ValueError, match="threads must be"):
        accumulator.threads = count


def test_a_bad_file_is_named(tmp_path):
    path = tmp_path / "notes.txt"
    with pytest.raises(FileNotFoundError, match=r"notes\.txt"):
        vitrify.load(path)
    path.write_text("This is not a program.")
    with pytest.raises(vitrify.BadFile, match=r"notes\.txt"):
        vitrify.load(path)


def test_it_loads_and_unpickles_where_only_numpy_can_be_imported(scorer, tmp_path):
    model, program = scorer
    inputs = scorer_inputs(5)
    arrays = [tensor.numpy() for tensor in (*inputs, model(*inputs, 2.0)["scores"])]
    program.save(tmp_path / "model.vitrify")
    (tmp_path / "pickle").write_bytes(pickle.dumps((program, *arrays)))
    source = f"""if True:
        import pickle, sys

        sys.modules.update(torch=None, rich=None, sympy=None)
        sys.path.insert(0, {str(Path(vitrify.__file__).parents[1])!r})
        import numpy, vitrify

        unpickled, x, ids, expected = pickle.load(open("pickle", "rb"))
        for program in (unpickled, vitrify.load("model.vitrify")):
            numpy.testing.assert_allclose(program(x, ids)["scores"], expected, atol=1e-5)
    """
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)


def test_a_written_input_may_interleave_with_another_but_share_no_element():
    program = export_function(lambda a, b: a.add_(1) * b, torch.ones(3), torch.ones(3))
    x, swapped = torch.ones(6), np.ones(3, ">f4")
    for a, b in ((x[:3], x[:3]), (x[:3], x[2:5]), (x[::2], x[2:5]), (swapped, swapped[::-1])):
        with pytest.raises(vitrify.InputError, match="'a', which shares memory with input 'b'"):
            program(a, b)
    assert program(x[::2], x[1::2]).tolist() == [2, 2, 2]
    assert x.tolist() == [2, 1] * 3


@pytest.mark.parametrize(("rows", "has_folder"), [(100, True), (10_000, True), (10_000, False)])
def test_writing_over_its_file_does_not_reach_a_program(rows, has_folder, tmp_path, monkeypatch):
    path, ids = tmp_path / "model.vitrify", torch.arange(rows)
    monkeypatch.setenv("TMPDIR", str(tmp_path if has_folder else tmp_path / "missing"))
    old, new = (torch.nn.Embedding(rows, 64).requires_grad_(False) for _ in range(2))
    vitrify.export(old, (ids,)).save(path)
    vitrify.export(new, (ids,)).save(tmp_path / "new")
    programs = [vitrify.load(path), vitrify.load(path)]
    shutil.copyfile(tmp_path / "new", path)
    assert_close(vitrify.load(path)(ids), new(ids))
    path.write_bytes(b"")
    assert_close([program(ids) for program in programs], [old(ids)] * 2)

    # Both map one copy, as two processes would, and it goes with the last of them.
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    inodes = [row[4] for row in maps if str(tmp_path) in "".join(row[5:])]
    is_shared = has_folder and rows > 100
    assert (len(inodes), len(set(inodes))) == ((2, 1) if is_shared else (0, 0))
    programs.clear()
    assert not list(tmp_path.glob("vitrify-*/*"))
