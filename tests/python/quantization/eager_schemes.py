"""Each scheme, written again in eager PyTorch. Weights are [columns, depth], as in `nn.Linear`."""

import math

import torch
import torch.nn.functional as F
from checks import last_record

SAME = 65
"""In decibels. It allows a rounding that goes the other way, and no other scheme."""

FP6 = torch.tensor(
    sorted(
        {m / 16 for m in range(4)}
        | {(4 + m) * 2.0 ** (e - 5) for e in range(1, 8) for m in range(4)}
    )
)
"""The magnitudes of e3m2, in the order of their codes."""


def layers():
    """What the latest graph's layers got."""
    return [layer for segment in last_record().segments for layer in segment.layers]


def schemes():
    return {layer.name: layer.scheme for layer in layers()}


def decibels(actual, expected):
    return 20 * torch.log10(expected.double().norm() / (actual.double() - expected).norm()).item()


def _scale(x, reach):
    return (x.abs().amax(-1, keepdim=True) / reach).clamp_min(1e-30)


def in_groups(function, x, group):
    return torch.cat([function(part) for part in x.split(group, -1)], -1)


def int8(x):
    scale = _scale(x, 127.5)
    return (x * (1 / scale)).round().clamp(-128, 127) * scale


def int4(x):
    least, most = x.aminmax(dim=-1, keepdim=True)
    scale = ((most - least) / 15).clamp_min(1e-30)
    middle = least + 8 * scale
    return (((x - (middle - 8 * scale)) / scale).round().clamp(0, 15) - 8) * scale + middle


def fp8(x, scale=None):
    scale = _scale(x, 448) if scale is None else scale
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def fp6(x):
    scale = _scale(x, 28)
    size = (x / scale).abs()
    middles = (FP6[1:] + FP6[:-1]) / 2
    low, high = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return FP6[torch.where(low % 2 == 0, low, high)] * x.sign() * scale


def prune(weights):
    fours = F.pad(weights, (0, -weights.shape[-1] % 4)).unflatten(-1, (-1, 4))
    dropped = fours.abs().argsort(dim=-1, descending=True, stable=True)[..., 2:]
    return fours.scatter(-1, dropped, 0).flatten(-2)[..., : weights.shape[-1]]


def smoothed_scales(activations, weights):
    shares = [(peaks / peaks.max()).clamp_min(1 / 16) for peaks in (activations, weights)]
    factors = (shares[0] / shares[1]).sqrt()
    return factors * ((activations / factors).max() * 1.5 / 127.5)


def _static_int8(x, weights, peaks, weight_peaks):
    apart = 0
    if len(peaks) >= 256:
        mask = torch.ones_like(peaks).index_fill(0, (peaks * weight_peaks).topk(16).indices, 0)
        apart = F.linear(x * (1 - mask), weights)
        x, weights, peaks = x * mask, weights * mask, peaks * mask
    scales = smoothed_scales(peaks, weight_peaks)
    return F.linear((x / scales).round().clamp(-128, 127), int8(weights * scales)) + apart


def linear(scheme, x, weights, calibration=None, sparse=False, on_gpu=False):
    x, dense = x.float(), weights.float()
    weights, depth = prune(dense) if sparse else dense, x.shape[-1]
    name, _, group = (scheme or "").partition("-")
    group = int(group or 128)
    if name.endswith("sq"):
        rows = torch.cat(calibration).abs().flatten(0, -2)
        peaks = rows.amax(0) if len(rows) >= 256 else rows.max().repeat(depth)
    if name == "int8sq":
        return _static_int8(x, weights, peaks, dense.abs().amax(0))
    if name == "int8dq" and on_gpu:
        x = int8(x)
    elif name == "int8dq":
        depth += -depth % 4 if sparse else 0
        x = in_groups(int8, x, next((n for n in range(256, 95, -32) if depth % n == 0), depth))
    elif name == "int4dq":
        x = in_groups(int8, x, math.gcd(group, depth) if depth % 32 == 0 else depth)
    elif name in ("fp8dq", "fp8sq"):
        x = fp8(x, (x.abs() if name == "fp8dq" else peaks).max() / 448)
    encode = {"int8": int8, "int4": lambda w: in_groups(int4, w, group), "fp8": fp8, "fp6": fp6}
    for prefix, function in encode.items():
        if name.startswith(prefix):
            weights = function(weights)
    return F.linear(x, weights)
