"""Many kinds of model, each small: what shows that coverage and speed carry beyond the workloads.

Like the workloads, they come from their public libraries with seeded weights, and each maps a
tuple of tensors to one tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workloads import Call, Workload

TIMM = (
    # Convolutional.
    "convnextv2_atto",
    "cs3darknet_s",
    "densenet121",
    "dla46_c",
    "dpn48b",
    "ese_vovnet19b_slim_dw",
    "ghostnet_050",
    "hrnet_w18_small",
    "inception_v3",
    "legacy_xception",
    "mixnet_s",
    "mobilenetv2_035",
    "nf_regnet_b0",
    "regnety_002",
    "repvgg_a0",
    "res2net50_48w_2s",
    "resnest14d",
    "resnet10t",
    "rexnet_100",
    "skresnet18",
    "tf_efficientnet_b0",
    "vgg11_bn",
    # Mixers of tokens without attention.
    "focalnet_tiny_srf",
    "gmlp_ti16_224",
    "poolformer_s12",
    # Transformers.
    "cait_xxs24_224",
    "convit_tiny",
    "crossvit_tiny_240",
    "deit_tiny_distilled_patch16_224",
    "eva02_tiny_patch14_224",
    "pit_ti_224",
    "pvt_v2_b0",
    "swin_tiny_patch4_window7_224",
    "volo_d1_224",
    "xcit_nano_12_p16_224",
    # Hybrids.
    "coat_lite_tiny",
    "eca_halonext26ts",
    "edgenext_xx_small",
    "efficientvit_b0",
    "lambda_resnet26t",
    "levit_128s",
    "maxvit_pico_rw_256",
    "mobilevit_xxs",
)
"""Small members of forty families."""

PICTURE_SIDE = 128
"""For the models that take any size."""

_SMALL = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    # The default of 0.02 would leave the attention of so narrow a model almost uniform.
    "initializer_range": 0.08,
}
_VOCABULARY = 1000
_TEXT = {
    **_SMALL,
    "vocab_size": _VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
_GROUPED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 32}
_TWO_STACKS = {
    **_TEXT,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 384,
    "decoder_ffn_dim": 384,
    "init_std": 0.08,
}

Inputs = dict[str, Tensor]


def _timm(name: str) -> Workload:
    import timm

    model = timm.create_model(name)
    settings = model.pretrained_cfg
    side = max(PICTURE_SIDE, *settings.get("min_input_size") or [0])
    if settings.get("fixed_input_size"):
        side = settings["input_size"][-1]
    return model, (torch.randn(1, 3, side, side),)


def _tokens(length: int) -> Tensor:
    return torch.randint(3, _VOCABULARY, (2, length))


def _text() -> Inputs:
    """Two sequences, of which the second is padded."""
    mask = (torch.arange(48) < torch.tensor([[48], [37]])).long()
    return {"input_ids": _tokens(48) * mask, "attention_mask": mask}


def _two_texts() -> Inputs:
    return {**_text(), "decoder_input_ids": _tokens(19)}


def _pictures() -> Inputs:
    return {"pixel_values": torch.randn(2, 3, PICTURE_SIDE, PICTURE_SIDE)}


def _captioned_pictures() -> Inputs:
    return {**_text(), **_pictures()}


def _spectrograms() -> Inputs:
    return {"input_features": torch.randn(2, 80, 200), "decoder_input_ids": _tokens(19)}


def _sounds() -> Inputs:
    return {"input_values": torch.randn(2, 16000)}


def _transformers(
    name: str, make_inputs: Callable[[], Inputs], output: str = "logits", **settings: Any
) -> Workload:
    import transformers

    kind = getattr(transformers, name)
    inputs = make_inputs()
    names = tuple(inputs)

    def call(model: nn.Module, *values: Tensor) -> Tensor:
        result: Tensor = getattr(model(**dict(zip(names, values, strict=True))), output)
        return result

    return Call(kind(kind.config_class(**settings)), call), tuple(inputs.values())


def _entry(*arguments: Any, **settings: Any) -> Callable[[], Workload]:
    return partial(_transformers, *arguments, **settings)


TRANSFORMERS: dict[str, Callable[[], Workload]] = {
    # Encoders.
    "albert": _entry("AlbertForMaskedLM", _text, **_TEXT, embedding_size=64),
    "deberta_v2": _entry(
        "DebertaV2ForMaskedLM",
        _text,
        **_TEXT,
        relative_attention=True,
        position_buckets=16,
        pos_att_type=["p2c", "c2p"],
    ),
    "distilbert": _entry("DistilBertForMaskedLM", _text, **_TEXT, hidden_dim=384),
    "modernbert": _entry(
        "ModernBertForMaskedLM", _text, **_TEXT, local_attention=16, cls_token_id=1, sep_token_id=2
    ),
    "mpnet": _entry("MPNetForMaskedLM", _text, **_TEXT),
    "roberta": _entry("RobertaForMaskedLM", _text, **_TEXT),
    # Decoders.
    "bloom": _entry("BloomForCausalLM", _text, **_TEXT),
    "gemma2": _entry("Gemma2ForCausalLM", _text, **_GROUPED, sliding_window=16),
    "gpt2": _entry("GPT2LMHeadModel", _text, **_TEXT),
    "gpt_neox": _entry("GPTNeoXForCausalLM", _text, **_TEXT),
    "opt": _entry("OPTForCausalLM", _text, **_TEXT, ffn_dim=384, init_std=0.08),
    "qwen3": _entry("Qwen3ForCausalLM", _text, **_GROUPED),
    # A mixture of experts. By default they would run in a custom operation of the library's.
    "mixtral": _entry(
        "MixtralForCausalLM",
        _text,
        **_GROUPED,
        num_local_experts=4,
        experts_implementation="batched_mm",
    ),
    # Encoder-decoders.
    "bart": _entry("BartForConditionalGeneration", _two_texts, **_TWO_STACKS),
    "t5": _entry(
        "T5ForConditionalGeneration", _two_texts, **_TEXT, d_kv=32, d_ff=384, num_decoder_layers=2
    ),
    # Vision.
    "clip": _entry(
        "CLIPModel",
        _captioned_pictures,
        "logits_per_image",
        text_config=_TEXT,
        vision_config={**_SMALL, "image_size": PICTURE_SIDE, "patch_size": 16},
    ),
    # Its position embeddings are made for a larger picture, and are interpolated.
    "dinov2": _entry("Dinov2Model", _pictures, "last_hidden_state", **_SMALL, patch_size=16),
    "segformer": _entry("SegformerForSemanticSegmentation", _pictures, depths=[1, 1, 1, 1]),
    "swinv2": _entry(
        "Swinv2ForImageClassification",
        _pictures,
        image_size=PICTURE_SIDE,
        embed_dim=32,
        depths=[2, 2],
        num_heads=[2, 4],
        window_size=8,
        num_labels=100,
    ),
    # Audio.
    "wav2vec2": _entry("Wav2Vec2ForCTC", _sounds, **_SMALL, conv_dim=[64] * 7),
    "whisper": _entry(
        "WhisperForConditionalGeneration",
        _spectrograms,
        **_TWO_STACKS,
        max_source_positions=100,
        decoder_start_token_id=1,
    ),
}

ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    **{name: partial(_timm, name) for name in TIMM},
    **TRANSFORMERS,
}

_SETTLING_COPIES = 8
"""A batch norm after global pooling sees one value from each."""


def _vary_constant_weights(model: nn.Module) -> None:
    """Fresh biases, norms and layer scales are zeros, ones or tiny, which would hide faults."""
    for name, weight in model.named_parameters():
        if weight.min() == weight.max():
            if weight.squeeze().dim() > 1 or "bias" in name:
                weight.normal_(0, 0.1)
            else:
                weight.uniform_(0.25, 0.75)


def _settle_batch_norms(model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    for norm in norms:
        # A positive bias keeps a deep random network from amplifying rounding errors.
        norm.bias.normal_(0.25, 0.25)
        norm.momentum = 1.0
        norm.train()
    if norms:
        scales = torch.linspace(0.5, 1.5, _SETTLING_COPIES)
        model(*(torch.cat([torch.randn_like(x) * scale for scale in scales]) for x in inputs))
    model.eval()


def build(name: str) -> Workload:
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    with torch.no_grad():
        _vary_constant_weights(model.eval())
        _settle_batch_norms(model, inputs)
    return model, inputs
