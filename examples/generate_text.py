"""Continues a text with a transformers pipeline, whose `generate` keeps its ordinary cache."""

import argparse

import transformers

import vitrify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Glass is made from")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
arguments = parser.parse_args()

pipe = vitrify.compile(transformers.pipeline("text-generation", arguments.model, device="cpu"))

print(pipe(arguments.prompt, max_new_tokens=30, do_sample=False)[0]["generated_text"])
print("Compiled:", *vitrify.compiled_parts(pipe))
