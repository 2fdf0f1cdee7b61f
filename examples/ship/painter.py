"""Ships a diffusers pipeline, and draws picture.png with the file."""

import argparse

from diffusers import DiffusionPipeline
from PIL import Image

import vitrify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="Stable Diffusion, SDXL or PixArt, by its name or its folder")
parser.add_argument("--steps", type=int, default=20)
arguments = parser.parse_args()

pipe = DiffusionPipeline.from_pretrained(arguments.model)
vitrify.export_application(pipe, num_inference_steps=arguments.steps).save("painter.vitrify")

# From here on, PyTorch is not needed.
(pixels,) = vitrify.load("painter.vitrify").seed(0)("a cup of coffee")["images"]
Image.fromarray((pixels * 255).round().astype("uint8")).save("picture.png")
print("Drew picture.png")
