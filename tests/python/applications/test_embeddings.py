import numpy as np
from sentence_transformers import SentenceTransformer
from shipped import saved, vitrify_run, without_pytorch

import vitrify

TEXTS = ["A cup of coffee.", "", "[1, 2]", "Déjà vu, 世界 🙂\n", "longer than it reads " * 100]


def test_minilm_gives_the_vectors_of_encode_without_pytorch(tmp_path):
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    program = vitrify.export_application(model)
    assert str(program.inputs[0]) == "input_ids: int64[batch, length]"
    path, expected = saved(program, tmp_path), model.encode(TEXTS)

    vectors = without_pytorch(path, "program(texts)", texts=TEXTS)["embeddings"]
    np.testing.assert_allclose(vectors, expected, atol=2e-6)
    texts = [word for text in TEXTS for word in ("--text", text)]
    vitrify_run("run", path, *texts, "-o", tmp_path / "vectors.npy")
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), expected, atol=2e-6)

    timed = vitrify_run("bench", path, "--shape", "input_ids=5x7", "--calls", 1)
    assert timed.count("[5, 7]") == 2
