"""Draws an image with a diffusers pipeline: Stable Diffusion, SDXL, PixArt-Sigma or IF."""

import argparse

from diffusers import DiffusionPipeline

import vitrify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="a glass teapot")
parser.add_argument("--model", required=True, help="a hub name or a folder")
parser.add_argument("--lora", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="image.png")
arguments = parser.parse_args()

pipe = vitrify.compile(DiffusionPipeline.from_pretrained(arguments.model))
if arguments.lora:
    pipe.load_lora_weights(arguments.lora)
    pipe.fuse_lora()
    pipe.unload_lora_weights()

pipe(arguments.prompt, num_inference_steps=arguments.steps).images[0].save(arguments.output)
print(f"Wrote {arguments.output}. Compiled:", *vitrify.compiled_parts(pipe))
