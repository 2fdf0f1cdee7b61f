"""Ships torchvision's Faster R-CNN, and finds the boxes in a photograph with the file."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.models import detection

import vitrify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeded", action="store_true", help="downloads no weights")
weights = detection.FasterRCNN_MobileNet_V3_Large_320_FPN_Weights.DEFAULT
chosen = None if parser.parse_args().seeded else weights

photograph = Image.open(Path(__file__).parents[1] / "coffee.jpg")
picture = np.asarray(photograph, np.float32).transpose(2, 0, 1) / 255
model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights=chosen, weights_backbone=None)
vitrify.export_application(model.eval(), torch.from_numpy(picture)).save("detector.vitrify")

# From here on, only NumPy is needed.
found = vitrify.load("detector.vitrify")(picture)
print(len(found["boxes"]), "boxes")
for box, label, score in zip(found["boxes"], found["labels"], found["scores"], strict=True):
    print(f"{score:.2f} {weights.meta['categories'][label]} at {box.round()}")
