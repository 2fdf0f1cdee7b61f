"""Programs take and give the tensors of any library that speaks DLPack."""

import gc
import types

import numpy as np
import pytest
import torch
from borrowed import Foreign

import vitrify


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_a_result_is_of_the_inputs_library_and_outlives_its_program(dtype):
    x = torch.randn(6, 4).mul(3).to(dtype).T[::2]
    result = vitrify.export(lambda x: x.flip(1), [x])(Foreign(x))
    gc.collect()
    assert isinstance(result, Foreign) and torch.equal(result.tensor, x.flip(1))


def test_sizes_that_depend_on_data():
    x = torch.tensor([1.0, -1, 2])
    assert vitrify.export(lambda x: x[x > 0], [x])(Foreign(x)).tensor.tolist() == [1, 2]


class Shared:
    """Its module has no `from_dlpack`."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_an_input_is_written_unless_it_is_read_only():
    program, x = vitrify.export(lambda x: x.add_(1) * 2, [torch.zeros(3)]), np.ones(3, "float32")
    assert np.from_dlpack(program(Shared(x))).tolist() == [4] * 3 and x.tolist() == [2] * 3
    x.flags.writeable = False
    with pytest.raises(vitrify.InputError, match=r"read-?only"):
        program(Shared(x))


def test_what_no_program_takes_is_named():
    program = vitrify.export(lambda x: x + 1, [torch.zeros(3)])
    with pytest.raises(vitrify.InputError, match="has a dtype that no program takes"):
        program(Shared(np.ones(3, "complex64")))
    with pytest.raises(vitrify.InputError, match="float32"):
        program(Shared(np.ones(3, "float64")))
    with pytest.raises(vitrify.InputError, match="neither the CPU nor an NVIDIA GPU"):
        program(types.SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (8, 0)))
