"""NumPy writes a file, vitrify-run copies it through a program, and NumPy reads the copy."""

from pathlib import Path

import numpy as np
import pytest
from native_tools import vitrify_run

from vitrify import _core

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]


def save_copier(types):
    """A program that gives back its inputs, each of a dtype and a shape."""
    graph = _core.Graph()
    for dtype, shape in types:
        strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        graph.add_output(graph.add_input((_core.DType[dtype], shape), strides, False), strides)
    _core.Archive(
        graph,
        symbols=[],
        inputs=[f"in{i}" for i in range(len(types))],
        outputs=[f"out{i}" for i in range(len(types))],
        tensors={},
        aliases={},
        structure="",
        freeze=True,
        extra_weight_memory=None,
        disabled_passes=[],
        max_autotune=False,
        allow_bfloat16=False,
    ).save("copier.vitrify")


def check_copies(arrays, version=None):
    save_copier([(array.dtype.name, array.shape) for array in arrays])
    for i, array in enumerate(arrays):
        with open(f"in{i}.npy", "wb") as file:
            np.lib.format.write_array(file, array, version)
    files = [word for i in range(len(arrays)) for word in (f"in{i}.npy", "-o", f"out{i}.npy")]
    vitrify_run("run", "copier.vitrify", *files)
    for i, array in enumerate(arrays):
        expected = array.astype(array.dtype.newbyteorder("="))
        np.testing.assert_array_equal(np.load(f"out{i}.npy"), expected, strict=True)
        assert (Path(f"out{i}.npy").stat().st_size - array.nbytes) % 64 == 0


def sample(dtype, shape):
    values = np.random.default_rng(0).uniform(0, 127, shape)
    return np.asarray(values > 64 if dtype == "bool" else values).astype(dtype)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("bytes_order", "<>")
def test_every_dtype_in_every_form(version, order, bytes_order):
    dtypes = {name: np.dtype(name).newbyteorder(bytes_order) for name in DTYPES}
    arrays = [sample(name, (2, 3, 5)).astype(dtype, order) for name, dtype in dtypes.items()]
    check_copies(arrays, version)
    header = Path("in8.npy").read_bytes()[:128]
    assert f"'{bytes_order}f8', 'fortran_order': {order == 'F'}".encode() in header


@pytest.mark.parametrize("shape", [(), (1,), (7,), (0,), (3, 0, 2), (4, 1, 3), (2,) * 9])
def test_odd_shapes(shape):
    array = sample("float32", shape)
    check_copies([array, array.T, array.astype(">i2")])


def test_a_file_may_be_a_pipe():
    save_copier([("int16", (3,))])
    np.save("x.npy", np.array([1, -2, 3], "int16"))
    printed = vitrify_run("run", "copier.vitrify", "/dev/stdin", input=Path("x.npy").read_bytes())
    assert printed == "out0: int16[3]  1 -2 3\n"


def test_printing_widens_each_dtype():
    arrays = [
        np.array([-1.5, 2**-24, 65504, np.inf, np.nan], "float16"),
        np.array([True, False]),
        np.array([-128], "int8"),
        np.arange(9),
    ]
    save_copier([(array.dtype.name, array.shape) for array in arrays])
    for i, array in enumerate(arrays):
        np.save(f"{i}.npy", array)
    assert vitrify_run("run", "copier.vitrify", *(f"{i}.npy" for i in range(4))).splitlines() == [
        "out0: float16[5]  -1.5 5.96046e-08 65504 inf nan",
        "out1: bool[2]  true false",
        "out2: int8[1]  -128",
        "out3: int64[9]  0 1 2 3 4 5 6 7 ...",
    ]


def refusal(name="x.npy"):
    save_copier([("float32", (2,))])
    complaint = vitrify_run("run", "copier.vitrify", name, status=3)
    assert name in complaint
    return complaint


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize(
    ("dtype", "words"),
    [
        (object, "Python objects"),
        ([("a", "f4"), ("b", "i4")], "structured"),
        ([("温度", "f4")], "structured"),
        ("U3", "strings"),
        ("S3", "strings"),
        ("datetime64[s]", "dates"),
        ("complex64", "complex"),
        ("uint32", "unsigned"),
        ("V2", "raw bytes"),
        (np.longdouble, "extended precision"),
    ],
)
def test_other_dtypes_are_named(dtype, words):
    np.save("x.npy", np.zeros(2, dtype))
    assert words in refusal()


def test_other_files_are_named():
    array = np.zeros(2, "float32")
    np.savez("x.npz", array)
    assert ".npz, not .npy" in refusal("x.npz")
    with open("x.npy", "wb") as file:
        np.save(file, array)
        np.save(file, array)
    assert "must hold one array" in refusal()
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:130])
    assert "truncated" in refusal()
    array.tofile("x.npy")
    assert "not a .npy file" in refusal()
