import wave

import numpy as np
import pytest
import torch
from shipped import ROOT, saved, vitrify_run, without_pytorch
from transformers import AutoProcessor, WhisperForConditionalGeneration

import vitrify


def test_whisper_transcribes_as_in_transformers_without_pytorch(tmp_path):
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = AutoProcessor.from_pretrained("openai/whisper-tiny")
    with wave.open(str(ROOT / "examples/speech.wav")) as file:
        sound = np.frombuffer(file.readframes(-1), np.int16).astype(np.float32) / 32768

    def expected(samples, **settings):
        features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        tokens = model.generate(features, **settings)[0].tolist()
        return [token for token in tokens if token < model.generation_config.eos_token_id]

    program = vitrify.export_application(model, processor)
    path = saved(program, tmp_path)
    pieces = without_pytorch(path, "list(program.stream(sound))", sound=sound)
    assert [piece.token for piece in pieces[:-1]] == expected(sound)
    text = "".join(piece.text for piece in pieces)
    assert "we will walk to the market" in text
    np.save(tmp_path / "sound.npy", sound)
    assert vitrify_run("generate", path, "--samples", tmp_path / "sound.npy") == text + "\n"

    halves = sound[: len(sound) // 2 * 2].reshape(2, -1)
    texts = [processor.decode(expected(half, language="en")) for half in halves]
    assert program.generate(torch.from_numpy(halves), language="en") == texts

    with pytest.raises(vitrify.InputError, match="480000"):
        program.generate(np.zeros(480_001, np.float32))
    with pytest.raises(vitrify.InputError, match="elvish"):
        program.generate(sound, language="elvish")
