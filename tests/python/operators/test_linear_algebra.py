"""What PyTorch's samples leave out: large, ill-conditioned and singular matrices, and export."""

import pytest
import torch
from agreement import check, compiled
from checks import compile_partly, fallback_warnings, left_to_torch
from torch import linalg
from torch.export import Dim

import vitrify


def test_factors_of_larger_matrices():
    def factors(a, b):
        square = a @ a.mT + torch.eye(a.shape[-2])
        return (
            *linalg.lu(a),
            *linalg.qr(a.mT),
            linalg.cholesky(square),
            linalg.solve(square, b),
            linalg.eigvalsh(square),
            linalg.pinv(a),
            linalg.matrix_exp(square / -8),
        )

    check(factors, torch.randn(2, 33, 47).double(), torch.randn(2, 33, 5).double())


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_singular_values_of_a_matrix_without_full_rank(scale):
    a = torch.randn(12, 3).double() @ torch.randn(3, 7).double()
    a[:, 2] = 0
    check(lambda a: linalg.svdvals(a) / scale, a * scale)


def test_a_singular_matrix_raises():
    with pytest.raises(linalg.LinAlgError, match="singular"):
        compiled(lambda a: linalg.inv(a))(torch.ones(3, 3))
    program = vitrify.export(linalg.inv, (torch.eye(3),))
    with pytest.raises(IndexError, match=r"linalg\.inv: a matrix is singular"):
        program(torch.ones(3, 3))


def test_a_program_solves_systems_of_any_size():
    size = Dim("size", min=1)
    example = torch.randn(4, 4) + 9 * torch.eye(4), torch.randn(4, 2)
    shapes = (size, size), (size, None)
    program = vitrify.export(lambda a, b: linalg.solve(a, b), example, dynamic_shapes=shapes)
    for count in (1, 7):
        a, b = torch.randn(count, count).add(9 * torch.eye(count)), torch.randn(count, 2)
        torch.testing.assert_close(program(a, b), linalg.solve(a, b))


def test_by_default_lapack_serves_without_a_warning():
    with fallback_warnings() as messages:
        compile_partly(lambda a: linalg.det(a * 2) + 1)(torch.eye(3))
    assert left_to_torch() == ["aten._linalg_det.default"]
    assert not messages
