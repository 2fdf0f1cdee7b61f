"""Draws a 64-pixel image with DeepFloyd's own objects, which are neither modules nor callable."""

import argparse

import torch

import vitrify

# The package scripts one small function as it is imported, and PyTorch no longer can.
vars(torch.jit)["script"] = lambda function: function
from deepfloyd_if.modules import IFStageI, T5Embedder  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("t5", help="the folder of a text encoder, such as t5-v1_1-xxl")
parser.add_argument("stage", help="the folder of a first stage, such as IF-I-M-v1.0")
parser.add_argument("--prompt", default="a glass teapot")
parser.add_argument("--steps", default="smart27", help="a number, or the name of a schedule")
parser.add_argument("--output", default="image.png")
arguments = parser.parse_args()

embedder = vitrify.compile(T5Embedder("cpu", arguments.t5, torch_dtype=torch.float32))
stage = vitrify.compile(IFStageI(arguments.stage, "cpu"))

embeddings = embedder.get_text_embeddings([arguments.prompt])
images, _ = stage.embeddings_to_image(embeddings, sample_timestep_respacing=arguments.steps)
stage.to_images(images)[0].save(arguments.output)
print(f"Wrote {arguments.output}. Compiled:", *vitrify.compiled_parts([embedder, stage]))
