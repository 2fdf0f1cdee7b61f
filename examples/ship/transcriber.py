"""Ships Whisper, and transcribes a recording with the file."""

import wave
from pathlib import Path

import numpy as np
from transformers import AutoProcessor, WhisperForConditionalGeneration

import vitrify

NAME = "openai/whisper-tiny"

model = WhisperForConditionalGeneration.from_pretrained(NAME)
vitrify.export_application(model, AutoProcessor.from_pretrained(NAME)).save("transcriber.vitrify")

# From here on, only NumPy is needed. The recording has one channel of 16 bits, at 16 kHz.
with wave.open(str(Path(__file__).parents[1] / "speech.wav")) as file:
    samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
print(vitrify.load("transcriber.vitrify").generate(samples))
