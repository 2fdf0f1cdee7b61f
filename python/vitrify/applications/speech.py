"""Whisper: from samples of sound to text."""

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

import vitrify
from vitrify.applications import decoder, tokenizers

_DYNAMIC_RANGE = 8
"""Of a spectrogram, in powers of ten."""


def export(model: Any, processor: Any, **options: Any) -> vitrify.Program:
    if not hasattr(processor, "feature_extractor"):
        raise TypeError("Whisper needs its processor: export_application(model, processor)")
    extractor, settings = processor.feature_extractor, model.generation_config
    filters = torch.from_numpy(extractor.mel_filters).float().T.contiguous()

    def encode(model: Any, samples: Tensor) -> dict[str, Any]:
        padded = torch.nn.functional.pad(samples, (0, extractor.n_samples - samples.shape[1]))
        window = torch.hann_window(extractor.n_fft)
        spectra = torch.stft(
            padded, extractor.n_fft, extractor.hop_length, window=window, return_complex=True
        )
        powers = torch.view_as_real(spectra[..., :-1]).square().sum(-1)
        levels = (filters @ powers).clamp(min=1e-10).log10()
        levels = levels.maximum(levels.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE)
        states = model.get_encoder()(((levels + 4) / 4).to(model.dtype)).last_hidden_state
        return decoder.remember(model, states, torch.ones_like(states[..., 0], dtype=torch.int64))

    context = model.config.max_target_positions
    generation = decoder.describe(model, context) | {"max_tokens": context}
    generation["start"] = [settings.decoder_start_token_id, settings.no_timestamps_token_id]
    if getattr(settings, "is_multilingual", False):
        generation["start"][1:1] = [None, settings.task_to_id["transcribe"]]
        generation["languages"] = {name.strip("<|>"): x for name, x in settings.lang_to_id.items()}

    samples = (
        torch.randn(1, extractor.sampling_rate, generator=torch.Generator().manual_seed(0)) / 8
    )
    with torch.no_grad():
        encoded = encode(model, samples)
    shapes = [(decoder.BATCH, Dim("samples", min=1, max=extractor.n_samples))]
    encoder = vitrify.export(
        decoder.as_method(encode, model), (samples,), dynamic_shapes=shapes, **options
    )
    steps = decoder.export_decoder(model, context, options, encoded)
    return decoder.assemble(steps, encoder, tokenizers.carry(processor.tokenizer), generation)
