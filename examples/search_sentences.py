"""Finds the sentence that is nearest in meaning to a question, with sentence-transformers."""

import argparse

from sentence_transformers import SentenceTransformer

import vitrify

SENTENCES = [
    "A compiler turns programs into machine code.",
    "Sand melts in a furnace, and cools into glass.",
    "Paris lies on the Seine.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="How is glass made?")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
arguments = parser.parse_args()

model = vitrify.compile(SentenceTransformer(arguments.model, device="cpu"))

embeddings = model.encode([arguments.question, *SENTENCES])
print(SENTENCES[model.similarity(embeddings[:1], embeddings[1:]).argmax()])
print("Compiled:", *vitrify.compiled_parts(model))
