"""Every architecture of docTR, seeded, through `ocr_predictor`."""

import copy

import cv2
import numpy as np
import pytest
import torch
from checks import relative_error
from doctr import models
from doctr.models.classification.zoo import ORIENTATION_ARCHS
from doctr.models.detection.fast.pytorch import reparameterize
from doctr.models.detection.zoo import ARCHS as DETECTORS
from doctr.models.recognition.zoo import ARCHS as RECOGNISERS
from evidence import TOLERANCE, compile_fully, only_compiled_work, run_example
from torch import nn

import vitrify

SIDE = 128
LETTERS = 6
"""The most that a recogniser writes, of those that take a step for each."""

DEFAULT = "fast_base", "crnn_vgg16_bn"
OTHERS = zip(
    (name for name in DETECTORS if name not in DEFAULT),
    (name for name in RECOGNISERS if name not in DEFAULT),
    strict=True,
)


def page(seed):
    random = np.random.default_rng(seed)
    image = np.full((SIDE, SIDE, 3), 255, np.uint8)
    for row in range(24, SIDE, 32):
        word = "".join(random.choice(list("vitreous"), 4))
        cv2.putText(image, word, (int(random.integers(4, 50)), row), 0, 0.8, (0, 0, 0), 2)
    return image


PAGES = [page(seed) for seed in range(5)]


@torch.no_grad()
def settle(predictor, images):
    """Fresh batch norms would hide a wrong fold, and let a deep network's signal die out."""
    model = predictor.model
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(0.25, 0.75)
            norm.bias.normal_(0.25, 0.25)
            norm.momentum = 1.0
            norm.train()
    model(torch.cat(predictor.pre_processor(images)))
    model.eval()


def detector(name):
    model = getattr(models.detection, name)(pretrained=False, pretrained_backbone=False)
    model.cfg = model.cfg | {"input_shape": (3, SIDE, SIDE)}
    for layer in model.modules():
        if isinstance(layer, nn.ConvTranspose2d):  # A random filter draws a pattern, not regions.
            layer.weight.data.lerp_(layer.weight.data.mean((2, 3), keepdim=True), 0.9)
    predictor = models.detection_predictor(model.eval(), batch_size=8)
    settle(predictor, PAGES)
    if isinstance(model, models.detection.FAST):  # As docTR does when it is given the name.
        predictor.model = model = reparameterize(model)
    # A seeded model has no sure pixels, so the threshold goes where no pixel is near it.
    levels = np.sort(np.stack(predictor(PAGES, return_maps=True)[1]), axis=None)
    middle = levels[len(levels) * 40 // 100 : len(levels) * 60 // 100]
    gap = np.diff(middle).argmax()
    model.postprocessor.bin_thresh = float(middle[gap : gap + 2].mean())
    model.postprocessor.box_thresh = 0
    return model


def recogniser(name):
    options = {"max_length": LETTERS} if name in ("sar_resnet31", "master", "parseq") else {}
    model = getattr(models.recognition, name)(
        pretrained=False, pretrained_backbone=False, **options
    )
    settle(models.recognition_predictor(model.eval()), [image[:32] for image in PAGES[:3]])
    return model


def reader(detection, recognition):
    """Reads one box of each page, since a seeded model may find hundreds."""
    predictor = models.ocr_predictor(detection, recognition, det_bs=3, reco_bs=3)
    predictor.reco_predictor.split_wide_crops = False
    predictor.add_hook(lambda pages: [boxes[:1] for boxes in pages])
    return predictor


def words(document):
    blocks = (block for page in document.pages for block in page.blocks)
    return [word for block in blocks for line in block.lines for word in line.words]


def through_the_backend(model):
    return torch.compile(model, backend="vitrify", options={"require_full_compilation": True})


def assert_reads_like_eager(predictor, twin, pages, left_to_torch=()):
    expected = words(twin(pages))
    assert len(expected) == len(pages)
    predictor(pages)
    with only_compiled_work(but=left_to_torch):
        actual = words(predictor(pages))
    assert [(w.geometry, w.value) for w in actual] == [(w.geometry, w.value) for w in expected]
    for score in ("objectness_score", "confidence"):
        ours, theirs = (torch.tensor([getattr(w, score) for w in ws]) for ws in (actual, expected))
        # A score next to zero is e to its logit, so its relative error is the logit's absolute one.
        if score == "objectness_score" and theirs.max() < 0.01:
            ours, theirs = ours.log(), theirs.log()
        assert relative_error(ours, theirs) <= TOLERANCE
    ours, theirs = (one.det_predictor(pages) for one in (predictor, twin))
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(found["words"][:, :4], wanted["words"][:, :4])


PAIRS = pytest.mark.parametrize(("detection", "recognition"), [DEFAULT, *OTHERS])


@pytest.mark.slow
@PAIRS
def test_a_compiled_predictor_reads_like_eager(detection, recognition):
    """Both models end on a smaller batch."""
    twin = reader(detector(detection), recogniser(recognition))
    predictor = compile_fully(copy.deepcopy(twin))
    assert_reads_like_eager(predictor, twin, PAGES)
    assert set(vitrify.compiled_parts(predictor)) == {
        "det_predictor.model.forward",
        "reco_predictor.model.forward",
    }


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(1, 2, 5, 4), (4, 2, 1, 5)])
def test_each_model_compiles_twice_for_documents_of_any_length(lengths):
    """Several batches are made in other threads, outside inference mode."""
    twin = reader(detector(DEFAULT[0]), recogniser(DEFAULT[1]))
    predictor, start = compile_fully(copy.deepcopy(twin)), vitrify.statistics().graphs
    for length in lengths:
        assert_reads_like_eager(predictor, twin, PAGES[:length])
    assert vitrify.statistics().graphs == start + 4


@pytest.mark.slow
@PAIRS
def test_a_predictor_of_compiled_models_reads_like_eager(detection, recognition):
    pair = detector(detection), recogniser(recognition)
    predictor = reader(*map(through_the_backend, copy.deepcopy(pair)))
    # These call their last `Linear` from a loop that may end early, where Dynamo misses it.
    missed = ["addmm"] if recognition in ("master", "parseq") else []
    assert_reads_like_eager(predictor, reader(*pair), PAGES[:3], missed)


@pytest.mark.parametrize(
    ("name", "is_in_place"),
    [
        pytest.param(name, way, marks=[] if way and "crop" in name else pytest.mark.slow)
        for name in ORIENTATION_ARCHS
        for way in (True, False)
    ],
)
def test_orientations_are_eagers(name, is_in_place):
    make = (
        models.crop_orientation_predictor if "crop" in name else models.page_orientation_predictor
    )
    model = getattr(models.classification, name)(pretrained=False).eval()
    twin, images = make(model), [np.rot90(PAGES[turns], turns).copy() for turns in range(3)]
    settle(twin, images)
    model = copy.deepcopy(model)
    predictor = compile_fully(make(model)) if is_in_place else make(through_the_backend(model))
    predictor(images)
    with only_compiled_work():
        actual = predictor(images)
    assert actual == twin(images)
    with torch.inference_mode():
        (batch,) = twin.pre_processor(images)
        assert relative_error(predictor.model(batch), twin.model(batch)) <= TOLERANCE


@pytest.mark.slow
def test_the_example_runs(tmp_path, monkeypatch, capsys):
    predictor = reader(detector(DEFAULT[0]), recogniser(DEFAULT[1]))
    expected = predictor(PAGES[:1]).render()
    monkeypatch.setattr(models, "ocr_predictor", lambda *_, **__: predictor)
    cv2.imwrite(str(tmp_path / "page.png"), PAGES[0])
    run_example("read_document.py", tmp_path / "page.png")
    assert expected.strip() and expected in capsys.readouterr().out
