"""Ships sentence-transformers' `encode`, and finds the nearest sentence with the file."""

from sentence_transformers import SentenceTransformer

import vitrify

SENTENCES = ["Paris lies on the Seine.", "Sand melts in a furnace, and cools into glass."]

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
vitrify.export_application(model).save("embedder.vitrify")

# From here on, only NumPy is needed.
vectors = vitrify.load("embedder.vitrify")(["How is glass made?", *SENTENCES])["embeddings"]
print(SENTENCES[(vectors[1:] @ vectors[0]).argmax()])
