"""`generate` with its ordinary growing cache, pipelines, and sentence-transformers."""

import copy

import pytest
import torch
import transformers
from checks import relative_error
from evidence import TOLERANCE, compile_fully, only_compiled_work, run_example

import vitrify

PROMPTS = [
    "Glass is made from",
    "A compiler turns a program into",
    "The oldest city in all of the world is",
]


def greedy(model, tokens, **inputs):
    output = model.generate(
        **inputs,
        do_sample=False,
        num_beams=1,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences, torch.stack(output.logits)


def assert_generates_like_eager(model, requests):
    """The last request has a new length of prompt and of answer, and must compile nothing."""
    lengths = [4] * (len(requests) - 1) + [16]
    expected = [greedy(model, n, **one) for n, one in zip(lengths, requests, strict=True)]
    compile_fully(model, fullgraph=True)
    actual = [greedy(model, 4, **one) for one in requests[:-1]]
    with only_compiled_work():
        actual.append(greedy(model, 16, **requests[-1]))
    for (tokens, logits), (eager_tokens, eager_logits) in zip(actual, expected, strict=True):
        assert torch.equal(tokens, eager_tokens)
        assert relative_error(logits, eager_logits) <= TOLERANCE


def small_gpt2():
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = config.pad_token_id = 0
    return transformers.GPT2LMHeadModel(config).eval()


def test_a_small_gpt2_generates_in_two_graphs():
    graphs = vitrify.statistics().graphs
    requests = [{"input_ids": torch.randint(1, 99, (1, length))} for length in (5, 7, 9)]
    assert_generates_like_eager(small_gpt2(), requests)
    assert vitrify.statistics().graphs - graphs == 2


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("batches", [(3, 4, 1), (1, 3, 2)], ids=str)
def test_one_pair_of_graphs_serves_every_batch_of_prompts(batches, padding):
    def request(*shape):
        mask = torch.ones(shape, dtype=torch.int64)
        mask[0, :padding] = 0
        return {"input_ids": torch.randint(1, 99, shape), "attention_mask": mask}

    graphs = vitrify.statistics().graphs
    assert_generates_like_eager(small_gpt2(), list(map(request, batches, (5, 4, 7))))
    assert vitrify.statistics().graphs - graphs == 2


@torch.no_grad()
def test_a_decorated_forward_is_one_graph():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=4, **sizes)).eval()
    ids, graphs = torch.randint(1, 99, (1, 5)), vitrify.statistics().graphs
    expected = model(ids)
    torch.testing.assert_close(vitrify.compile(model)(ids).pooler_output, expected.pooler_output)
    assert vitrify.statistics().graphs - graphs == 1


@torch.no_grad()
def test_a_compiled_model_is_saved_copied_and_asked_for_more(tmp_path):
    model, ids = compile_fully(small_gpt2()), torch.randint(1, 99, (1, 5))
    model(ids)
    model.save_pretrained(tmp_path)
    eager = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    other = copy.deepcopy(model)
    # transformers installs hooks to gather these, the first time that they are asked for.
    other(ids, output_hidden_states=True)
    other(ids, output_hidden_states=True)
    with only_compiled_work():
        actual = other(ids, output_hidden_states=True).hidden_states
    torch.testing.assert_close(actual, eager(ids, output_hidden_states=True).hidden_states)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "prefix"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM", ""),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "translate English to German: "),
    ],
    ids=["gpt2", "t5"],
)
def test_a_language_model_generates_like_eager(name, kind, prefix):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    requests = [tokenizer(prefix + prompt, return_tensors="pt") for prompt in PROMPTS]
    assert_generates_like_eager(getattr(transformers, kind).from_pretrained(name), requests)


@pytest.mark.slow
def test_whisper_generates_like_eager():
    name = "openai/whisper-tiny"
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    time = torch.arange(32_000) / 16_000
    sounds = [(torch.sin(pitch * time * (1 + time)) * torch.sin(9 * time)) for pitch in (900, 2500)]
    requests = [
        {**extract(sound.numpy(), sampling_rate=16_000, return_tensors="pt"), "language": "en"}
        for sound in sounds
    ]
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    assert_generates_like_eager(model, requests)


@pytest.mark.slow
def test_a_pipeline_labels_like_eager():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = transformers.pipeline("text-classification", name, device="cpu")
    expected = classify(PROMPTS)
    assert compile_fully(classify) is classify
    classify(PROMPTS[:2])
    with only_compiled_work():
        actual = classify(PROMPTS)
    assert actual == [{**one, "score": pytest.approx(one["score"], abs=1e-4)} for one in expected]
    assert list(vitrify.compiled_parts(classify)) == ["model.forward"]


@pytest.mark.slow
def test_sentence_transformers_encodes_like_eager():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = [*PROMPTS, "Sand melts.", "It is so."]
    expected = model.encode(texts, convert_to_tensor=True)
    compile_fully(model)
    model.encode(texts[:2])
    model.encode(texts[:3])
    with only_compiled_work():
        actual = model.encode(texts, convert_to_tensor=True)
    assert relative_error(actual, expected) <= TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "printed"),
    [("generate_text.py", "Glass is made from"), ("search_sentences.py", "Sand melts")],
)
def test_the_example_runs(example, printed, capsys):
    run_example(example)
    assert printed in capsys.readouterr().out
