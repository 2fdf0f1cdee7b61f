"""Small seeded models in the place of those that the guides download.

Each function readies the current folder. A folder with a model's name prevails over the hub.
"""

import shutil
from pathlib import Path

import torch

ROOT = Path(__file__).parents[3]


def diffusion(monkeypatch):
    import peft

    monkeypatch.syspath_prepend(ROOT / "tests/python/pipelines")
    import seeded_pipelines

    pipe = seeded_pipelines.stable_diffusion()
    pipe.save_pretrained("stable-diffusion-v1-5/stable-diffusion-v1-5")
    pipe.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    pipe.save_lora_weights("my-lora", unet_lora_layers=peft.get_peft_model_state_dict(pipe.unet))


def language_models(monkeypatch):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    tokenizer = transformers.GPT2Tokenizer(vocab={w: i for i, w in enumerate(words)}, merges=[])
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    tokenizer.save_pretrained(name)
    sizes = {"vocab_size": len(words), "hidden_size": 64, "intermediate_size": 64}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **tokens)
    transformers.LlamaForCausalLM(config).save_pretrained(name)
    shutil.copy(ROOT / "LICENSE", "sample.txt")


def ocr_and_detection(monkeypatch):
    from doctr import models
    from PIL import Image
    from torch import nn
    from torchvision.models import detection
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    def backbone(*layers):
        return nn.Sequential(nn.Conv2d(3, 8, 4, 4), *layers)

    def reader(*names, **options):
        shape = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
        features = nn.Sequential(*(nn.Conv2d(depth, 8, 2, 2) for depth in (3, 8, 8)))
        finder = models.detection.DBNet(
            IntermediateLayerGetter(features, {"1": "0", "2": "1"}),
            head_chans=8,
            cfg=shape | {"input_shape": (3, 64, 64)},
        )
        nn.init.constant_(finder.prob_head[-1].bias, 99)  # The whole page is one word.
        speller = models.recognition.CRNN(
            backbone(), "glass", rnn_units=8, cfg=shape | {"input_shape": (3, 32, 128)}
        )
        return ocr_predictor(finder.eval(), speller.eval())

    def detector(**options):
        features = backbone()
        features.out_channels = 8
        anchors = AnchorGenerator(((16,),), ((1,),))
        sizes = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 20}
        model = detection.FasterRCNN(features, 3, rpn_anchor_generator=anchors, **sizes)
        with torch.no_grad():  # Seeded scores are otherwise so close that rounding orders them.
            model.rpn.head.cls_logits.weight *= 100
            model.roi_heads.box_predictor.cls_score.weight *= 10
        return model

    ocr_predictor = models.ocr_predictor
    monkeypatch.setattr(models, "ocr_predictor", reader)
    monkeypatch.setattr(detection, "fasterrcnn_mobilenet_v3_large_320_fpn", detector)
    photograph = Image.open(ROOT / "examples/coffee.jpg").resize((96, 64))
    photograph.save("photograph.jpg")
    photograph.save("page.png")
