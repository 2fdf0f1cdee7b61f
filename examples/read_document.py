"""Prints the text of a PDF or an image, with docTR."""

import argparse

from doctr import io, models

import vitrify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--detection", default="fast_base")
parser.add_argument("--recognition", default="crnn_vgg16_bn")
arguments = parser.parse_args()

predictor = models.ocr_predictor(arguments.detection, arguments.recognition, pretrained=True)
vitrify.compile(predictor)

is_pdf = arguments.file.lower().endswith(".pdf")
load = io.DocumentFile.from_pdf if is_pdf else io.DocumentFile.from_images
print(predictor(load(arguments.file)).render())
print("Compiled:", *vitrify.compiled_parts(predictor))
