"""Complex numbers and Fourier transforms, compiled and saved."""

import pytest
import torch
from agreement import check
from torch import fft
from torch.export import Dim

import vitrify


def rotate(x, angles):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


def test_a_rotary_embedding_is_one_segment():
    x, angles = torch.randn(2, 5, 8), torch.randn(5, 4)
    check(rotate, x, angles)
    torch.testing.assert_close(vitrify.export(rotate, (x, angles))(x, angles), rotate(x, angles))


def test_a_program_holds_a_complex_buffer():
    module = torch.nn.Module()
    module.register_buffer("turns", torch.randn(5, 4, dtype=torch.complex64))
    module.forward = lambda x: torch.view_as_real(torch.view_as_complex(x) * module.turns[:3])
    x = torch.randn(3, 4, 2)
    torch.testing.assert_close(vitrify.export(module, (x,))(x), module(x))


def test_arithmetic():
    def arithmetic(a, b, x):
        return (
            (a + b, a - 2j, a * b.conj(), a / b, a * x, x / a, a**2, -a, a @ b.mT, a == b),
            (a.abs(), a.angle(), a.exp(), a.log(), a.real + a.imag, a.sum(-1), a.mean(0)),
            (torch.cat([a, b], -1)[:, 1::2] * 2, a.flip(-1), torch.where(x > 0, a, b)),
        )

    a, b = torch.randn(2, 3, 4, dtype=torch.complex64)
    check(arithmetic, a, b, torch.randn(3, 4))


@pytest.mark.parametrize("length", [1, 2, 128, 131, 400, 1024, 2 * 1009, 20_000])
def test_transforms_of_any_length(length):
    def transforms(z):
        return fft.fft(z, norm="ortho"), fft.irfft(fft.rfft(z.real) * 2, length)

    check(transforms, torch.randn(2, length, dtype=torch.complex64))


def test_a_saved_transform_takes_any_length():
    def spectrum(x):
        return fft.rfft(x, norm="ortho").abs()

    program = vitrify.export(spectrum, (torch.randn(300),), dynamic_shapes=[(Dim("n", min=2),)])
    for length in (2, 97, 1000):
        x = torch.randn(length)
        torch.testing.assert_close(program(x), spectrum(x), rtol=1e-4, atol=1e-5)


def test_sound_goes_to_its_spectra_and_back():
    def filtered(x):
        window = torch.hann_window(64)
        spectra = torch.stft(x, 64, 16, window=window, return_complex=True)
        return torch.istft(spectra * torch.linspace(1, 0, 33)[:, None], 64, 16, window=window)

    x = torch.randn(2, 400)
    check(filtered, x)
    torch.testing.assert_close(vitrify.export(filtered, (x,))(x), filtered(x))
