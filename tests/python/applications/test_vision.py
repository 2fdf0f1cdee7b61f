"""Detectors and docTR, with seeded weights."""

import json

import numpy as np
import pytest
import torch
from doctr.models import ocr_predictor
from shipped import saved, vitrify_run, without_pytorch
from torch import nn
from torchvision.models.detection import FasterRCNN, fasterrcnn_resnet50_fpn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import vitrify

SIZES = {"min_size": 96, "max_size": 128, "num_classes": 4, "rpn_post_nms_top_n_test": 60}


class TwoLevels(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 2, 2)

    def forward(self, x):
        fine = self.fine(x).tanh()
        return {"0": fine, "1": self.coarse(fine)}


def small_detector():
    anchors = AnchorGenerator(((16,), (64,)), ((0.5, 1, 2),) * 2)
    pooler = MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=40, canonical_level=3)
    return FasterRCNN(TwoLevels(), rpn_anchor_generator=anchors, box_roi_pool=pooler, **SIZES)


def resnet50_detector():
    return fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, **SIZES)


@pytest.mark.parametrize(
    "make", [small_detector, pytest.param(resnet50_detector, marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_faster_rcnn_gives_its_boxes_without_pytorch(make, tmp_path):
    model = make().eval()
    # Seeded scores are otherwise so close together that rounding orders them.
    model.rpn.head.cls_logits.weight *= 100
    model.roi_heads.box_predictor.cls_score.weight *= 10
    path = saved(vitrify.export_application(model, torch.rand(3, 80, 100)), tmp_path)
    pictures = torch.rand(3, 3, 80, 100) ** torch.tensor([1, 3, 0.3]).view(3, 1, 1, 1)
    found = without_pytorch(path, "list(map(program, pictures))", pictures=pictures.numpy())
    for actual, picture in zip(found, pictures, strict=True):
        (expected,) = model([picture])
        assert len(expected["boxes"]) > 3
        actual = {name: torch.from_numpy(array) for name, array in actual.items()}
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)

    np.save(tmp_path / "picture.npy", pictures[0].numpy())
    vitrify_run("run", path, tmp_path / "picture.npy", "-o", f"boxes={tmp_path / 'boxes.npy'}")
    np.testing.assert_allclose(np.load(tmp_path / "boxes.npy"), found[0]["boxes"], atol=1e-3)

    program = vitrify.load(path)
    background = "roi_heads.box_predictor.cls_score.bias"
    program.refit({background: torch.tensor([1e4, 0, 0, 0])})
    assert program(pictures[0])["boxes"].shape == (0, 4)


@torch.no_grad()
def test_doctr_detects_and_recognizes_without_pytorch(tmp_path):
    predictor = ocr_predictor(
        "db_mobilenet_v3_large", "crnn_mobilenet_v3_small", pretrained_backbone=False
    )
    predictor.det_predictor.model.cfg["input_shape"] = (3, 64, 96)
    program = vitrify.export_application(predictor)
    path, recognizer = saved(program, tmp_path), predictor.reco_predictor.model
    assert "".join(json.loads(program.files["vocabulary.json"])) == recognizer.vocab

    for entry, part in (
        ("detect", predictor.det_predictor),
        ("recognize", predictor.reco_predictor),
    ):
        pictures = torch.rand(3, *part.model.cfg["input_shape"])
        logits = without_pytorch(path, f"program.entry('{entry}')(x)", x=pictures.numpy())["logits"]
        assert not part.model.exportable
        part.model.exportable = True
        expected = part.model(part.pre_processor.normalize(pictures))["logits"]
        torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=1e-4, atol=1e-4)
