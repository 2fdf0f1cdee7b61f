"""Language models, from a prompt to text, against transformers' `generate`."""

import collections
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from shipped import saved, vitrify_run, without_pytorch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import vitrify

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def square(x):", "Déjà vu, 世界 🙂: one, two, three,"]
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
SMALL |= {"max_position_embeddings": 64, "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 2}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def small(family, tokenizer, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tokenizer), **SMALL | settings)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def llama(tokenizer, tmp_path_factory):
    model = small("Llama", tokenizer)
    program = vitrify.export_application(model, tokenizer)
    return model, program, saved(program, tmp_path_factory.mktemp("llama"))


def expected_tokens(model, tokenizer, prompt, count, **settings):
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    made = model.generate(tokens, max_new_tokens=count, **{"do_sample": False} | settings)[0]
    return made[1 if model.config.is_encoder_decoder else tokens.shape[1] :].tolist()


def rows_of(pieces):
    rows = collections.defaultdict(list)
    for piece in pieces:
        rows[piece.row].append(piece.token)
    return list(rows.values())


def assert_generates_alike(program, model, tokenizer, prompts=PROMPTS, count=12):
    expected = [expected_tokens(model, tokenizer, prompt, count) for prompt in prompts]
    assert rows_of(program.stream(prompts, max_tokens=count)) == expected
    assert rows_of(program.stream(prompts[0], max_tokens=count)) == expected[:1]


def test_smollm2_gives_transformers_tokens_without_pytorch(tokenizer, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    path = saved(vitrify.export_application(model, tokenizer), tmp_path)
    try:
        expected = [expected_tokens(model, tokenizer, prompt, 24) for prompt in PROMPTS]
        pieces = without_pytorch(path, "list(program.stream(x, max_tokens=24))", x=PROMPTS)
        assert rows_of(pieces) == expected
        text = tokenizer.decode(expected[0], skip_special_tokens=True)
        assert vitrify_run("generate", path, PROMPTS[0], "-n", 24) == text + "\n"

        turn = [{"role": "user", "content": "Name a colour."}]
        chat = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        answer = expected_tokens(model, tokenizer, chat, 16)
        printed = vitrify_run("generate", path, "--chat", "Name a colour.", "-n", 16)
        assert printed == tokenizer.decode(answer, skip_special_tokens=True) + "\n"
    finally:
        path.unlink()


def test_each_row_of_a_batch_is_as_if_alone(llama, tokenizer):
    assert_generates_alike(llama[1], llama[0], tokenizer)


def test_t5_translates_as_in_transformers():
    name = "google-t5/t5-small"
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    program = vitrify.export_application(model, tokenizer)
    prompts = [f"translate English to German: {x}" for x in ("The house is small.", "Thank you")]
    assert_generates_alike(program, model, tokenizer, prompts, 20)
    assert program.generate(prompts[0]) == "Das Haus ist klein."


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mixtral", {"num_local_experts": 4}),
        pytest.param("Mistral", {"sliding_window": 6}, marks=pytest.mark.slow),
        pytest.param("GPT2", {}, marks=pytest.mark.slow),
        pytest.param("Qwen3", {"head_dim": 8}, marks=pytest.mark.slow),
        pytest.param("Gemma2", {"head_dim": 8, "sliding_window": 6}, marks=pytest.mark.slow),
    ],
)
def test_other_families(family, settings, tokenizer):
    model = small(family, tokenizer, **settings)
    assert_generates_alike(vitrify.export_application(model, tokenizer), model, tokenizer)


def test_a_model_without_a_kv_cache_is_refused_with_what_works(tokenizer):
    config = transformers.MambaConfig(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1)
    with pytest.raises(vitrify.CompilationError, match=r"KV cache.*use_cache=False"):
        vitrify.export_application(AutoModelForCausalLM.from_config(config), tokenizer)


def test_generate_itself_is_refused_at_once(llama):
    with pytest.raises(vitrify.CompilationError, match="export_application"):
        vitrify.export(llama[0].generate, (torch.ones(1, 3, dtype=torch.int64),))


def test_a_repetition_penalty_is_that_of_transformers(llama, tokenizer):
    model, program, _ = llama
    plain, expected = (
        expected_tokens(model, tokenizer, PROMPTS[0], 30, repetition_penalty=x) for x in (1.0, 0.5)
    )
    assert plain != expected
    assert rows_of(program.stream(PROMPTS[0], max_tokens=30, repetition_penalty=0.5)) == [expected]


@torch.no_grad()
def test_samples_follow_the_models_distribution(llama, tokenizer):
    model, program, _ = llama
    scores = model(**tokenizer(PROMPTS[0], return_tensors="pt")).logits[0, -1]
    best = scores.topk(4)
    chances = (best.values / 0.2).softmax(0)
    settings = {"max_tokens": 1, "temperature": 0.2, "top_k": 4, "seed": 1}
    drawn = collections.Counter(x.token for x in program.stream(PROMPTS[:1] * 2000, **settings))
    assert drawn.keys() <= set(best.indices.tolist())
    shares = torch.tensor([drawn[token] / 2000 for token in best.indices.tolist()])
    torch.testing.assert_close(shares, chances, rtol=0, atol=0.04)

    settings["top_p"] = chances[0].item() + 0.01
    drawn = {piece.token for piece in program.stream(PROMPTS[:1] * 200, **settings)}
    assert drawn == set(best.indices[:2].tolist())


def test_a_seed_repeats_a_sample_also_in_the_command(llama):
    _, program, path = llama
    texts = [program.generate("Hi", max_tokens=8, temperature=1, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    printed = vitrify_run("generate", path, "Hi", "-n", 8, "--temperature", 1, "--seed", 1)
    assert printed == texts[0] + "\n"


def test_it_stops_before_a_text_that_spans_tokens(llama):
    program = llama[1]
    texts = [piece.text for piece in program.stream(PROMPTS[0], max_tokens=8)]
    whole, stop = "".join(texts), texts[3][-1:] + texts[4]
    pieces = list(program.stream(PROMPTS[0], max_tokens=8, stop=["never", stop]))
    assert "".join(piece.text for piece in pieces) == whole[: whole.index(stop)]
    assert [piece.end for piece in pieces] == [None] * 4 + ["stop"]


@pytest.mark.parametrize("name", [SMOL, "google-t5/t5-small"])
def test_the_pieces_of_a_long_answer_add_up_to_its_text(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = small("Llama", tokenizer, max_position_embeddings=512, num_hidden_layers=1)
    if name == SMOL:  # Single bytes, most of which are parts of characters.
        model.generation_config.suppress_tokens = [*range(17), *range(300, len(tokenizer))]
    program = vitrify.export_application(model, tokenizer)
    pieces = list(program.stream("Once", max_tokens=400, temperature=5.0, seed=0))
    assert len(pieces) > 200
    whole = tokenizer.decode([x.token for x in pieces], skip_special_tokens=True)
    assert "".join(x.text for x in pieces) == whole


@pytest.fixture(scope="module")
def spelling():
    """Falls back to bytes, as Llama 2 does. It writes 🙂🙂... after x, and abcabc... after y."""
    pieces = ["<unk>", "<s>", "</s>", *"abcxy", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    model = small("Llama", tokenizer, num_hidden_layers=1, tie_word_embeddings=False)
    smile = [8 + byte for byte in "🙂".encode()]
    steps = [*itertools.pairwise([6, *smile, smile[0]]), *itertools.pairwise([7, 3, 4, 5, 3])]
    layer, table = model.model.layers[0], model.model.embed_tokens
    with torch.no_grad():
        for part in (layer.self_attn.o_proj, layer.mlp.down_proj, table, model.lm_head):
            part.weight.zero_()
        for channel, (token, following) in enumerate(steps):
            table.weight[token, channel] = model.lm_head.weight[following, channel] = 1
    return vitrify.export_application(model, tokenizer)


@pytest.mark.parametrize("count", [4, 5, 6, 13, 45, 48])
def test_an_answer_that_ends_within_a_character_keeps_the_others(spelling, count):
    whole, stray = divmod(count, 4)
    assert spelling.generate("x", max_tokens=count) == "🙂" * whole + "\ufffd" * stray


@pytest.mark.parametrize("stop", [["bc", "abc"], ["abc", "bc"]])
def test_the_earliest_stop_counts(spelling, stop):
    assert spelling.generate("y", max_tokens=9, stop=stop) == ""


def test_it_ends_with_the_models_context(llama, tokenizer):
    pieces = list(llama[1].stream(PROMPTS[0], max_tokens=1000))
    assert pieces[-1].end == "length"
    assert len(pieces) + len(tokenizer(PROMPTS[0]).input_ids) == SMALL["max_position_embeddings"]


def test_threads_generate_at_once(llama):
    def generate(prompt):
        return llama[1].generate(prompt, max_tokens=20)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, PROMPTS * 3)) == list(map(generate, PROMPTS)) * 3


@pytest.mark.parametrize("prompt", ["[a, b]", "-5 degrees", '"quoted"', "a=b", "run"])
def test_the_command_takes_a_prompt_as_it_was_typed(llama, prompt):
    _, program, path = llama
    words = ["--", prompt] if prompt.startswith("-") else [prompt]
    lines = vitrify_run("generate", path, "-n", 4, "--json", *words).splitlines()
    tokens = [json.loads(line)["token"] for line in lines]
    assert [tokens] == rows_of(program.stream(prompt, max_tokens=4))


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ("word " * 100, {}, "64"),
        ("", {}, "empty"),
        ([], {}, "prompt"),
        (b"bytes", {}, "string"),
        ("\ud800", {}, "Unicode"),
        ("Hi", {"max_new_tokens": 3}, "max_tokens"),
        ("Hi", {"max_tokens": 0}, "max_tokens"),
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"top_p": float("nan")}, "top_p"),
        ("Hi", {"language": "en"}, "language"),
        (torch.zeros(100), {}, "sound|samples"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_bad_request_is_refused_with_its_cause(llama, given, options, cause):
    with pytest.raises(vitrify.InputError, match=cause):
        llama[1].stream(given, **options)


def test_the_entries_share_one_copy_of_the_weights(llama):
    model, program, path = llama
    assert program.entries == ("prompt", "step", "single_step")
    assert path.stat().st_size < 1.3 * sum(4 * x.numel() for x in model.parameters())
