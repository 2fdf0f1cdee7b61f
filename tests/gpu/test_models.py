"""Whole models and pipelines on the GPU, against eager on the CPU."""

import copy

import pytest
import torch
from checks import attention_kernels, relative_error
from evidence import TOLERANCE, compile_fully, only_compiled_work
from gpu_checks import GPU, on_gpu

import vitrify
from vitrify import releases

transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.caching, pytest.mark.usefixtures("no_gradients")]

OURS = {"gpu_kernels": "vitrify"}
HALF_TOLERANCE = 1e-2
"""Ten roundings of float16, for the error's norm over the result's."""


def assert_generates_alike(model, ids, **settings):
    settings |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **settings)
    compiled, runs = compile_fully(on_gpu(model), **OURS), vitrify.statistics().runs
    actual = compiled.generate(ids.to(GPU), **settings)
    assert vitrify.statistics().runs >= runs + len(expected.logits)
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert relative_error(torch.cat(actual.logits).cpu(), torch.cat(expected.logits)) <= TOLERANCE


def small_llama():
    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=pytest.mark.slow)])
def test_a_small_language_model_generates_like_eager(cache):
    settings = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    assert_generates_alike(small_llama(), torch.tensor([[5, 6, 7]]), **settings)


@pytest.mark.skipif(not releases.is_newest(torch.__version__), reason="others trace each case")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_one_pair_of_graphs_serves_padded_prompts_and_others(dtype):
    eager, graphs = small_llama(), vitrify.statistics().graphs
    compiled = compile_fully(on_gpu(eager).to(dtype), **OURS)
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    for batch, length, padding in ((1, 7, 0), (2, 15, 3), (2, 16, 0), (1, 1, 0)):
        ids = torch.randint(1, 99, (batch, length))
        ids[0, :padding] = 0
        expected, actual = (
            model.generate(x, attention_mask=x > 0, **settings).logits[0].cpu().float()
            for model, x in ((eager, ids), (compiled, ids.to(GPU)))
        )
        limit = TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE
        assert relative_error(actual, expected) <= limit
    ids = torch.ones(1, 9, dtype=torch.int64).to(GPU)
    assert attention_kernels(lambda: compiled.generate(ids, **settings)) == [{"causal"}, set()]
    assert vitrify.statistics().graphs == graphs + 2


@pytest.mark.slow
def test_pretrained_gpt2_generates_like_eager():
    name = "openai-community/gpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)("Glass is made of", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert_generates_alike(model, ids.input_ids, max_new_tokens=4)


@pytest.mark.slow
def test_pretrained_bert_fills_a_mask_like_eager():
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(
        ["The capital of France is [MASK].", "Hello"], padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    expected = model(**batch).logits
    compiled = compile_fully(on_gpu(model), **OURS)
    for dtype, tolerance in ((torch.float32, TOLERANCE), (torch.float16, HALF_TOLERANCE)):
        runs = vitrify.statistics().runs
        actual = compiled.to(dtype)(**on_gpu(dict(batch))).logits.cpu().float()
        assert vitrify.statistics().runs > runs
        assert relative_error(actual, expected) <= tolerance
        assert tokenizer.decode(actual[0, 6].argmax()) == "paris"


def seeded(name):
    pytest.importorskip("diffusers")
    import seeded_pipelines

    def draw(pipe):
        return seeded_pipelines.draw(pipe, "a glass teapot", height=16, width=16).cpu().float()

    pipe = getattr(seeded_pipelines, name)()
    expected = draw(copy.deepcopy(pipe))
    assert expected.std() > 0.01
    return pipe, draw, expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stable_diffusion", "sdxl", "pixart_sigma", "deepfloyd_if"])
def test_a_pipeline_draws_like_eager(name):
    pipe, draw, expected = seeded(name)
    draw(compile_fully(pipe.to(GPU), **OURS))
    with only_compiled_work():
        assert relative_error(draw(pipe), expected) <= TOLERANCE


@pytest.mark.slow
def test_a_pipeline_in_float16_draws_like_eager():
    pipe, draw, _ = seeded("stable_diffusion")
    expected = draw(pipe.to(GPU, torch.float16))
    draw(compile_fully(pipe, **OURS))
    with only_compiled_work():
        assert relative_error(draw(pipe), expected) <= HALF_TOLERANCE


@pytest.mark.slow
def test_a_pipeline_whose_models_take_turns_on_the_gpu():
    pipe, draw, expected = seeded("stable_diffusion")
    pipe.enable_model_cpu_offload()
    held = vitrify.statistics().prepared_bytes
    draw(compile_fully(pipe, **OURS))
    with only_compiled_work():
        assert relative_error(draw(pipe), expected) <= TOLERANCE
    assert vitrify.statistics().prepared_bytes <= held


def test_a_model_that_accelerate_moves_in_and_out_leaves_nothing_on_the_gpu():
    accelerate = pytest.importorskip("accelerate")
    model, x = (
        torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.SiLU()),
        torch.randn(1, 8, 5, 5),
    )
    expected = model(x)
    model, hook = accelerate.cpu_offload_with_hook(model, GPU)
    compile_fully(model, **OURS)
    for _ in range(2):
        before = vitrify.statistics()
        assert relative_error(model(x).cpu(), expected) <= TOLERANCE
        assert vitrify.statistics().runs > before.runs
        hook.offload()
        assert vitrify.statistics().prepared_bytes <= before.prepared_bytes
