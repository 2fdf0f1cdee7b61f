"""The reader of `tokenizer.json`, against the library that writes them."""

import json
import random

import pytest
import transformers
from shipped import ROOT
from tokenizers import Tokenizer
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer

from vitrify import _core

MODELS = """
    HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2 google-t5/t5-small openai/whisper-tiny
    google-bert/bert-base-uncased google-bert/bert-base-cased FacebookAI/roberta-base
    sentence-transformers/all-mpnet-base-v2 FacebookAI/xlm-roberta-base
"""
PARTS = [
    *" \t\n\r\x00\x0b\x7f\x85\xa0\xad\u200b\u200d\u2028\u3000\ufeff\ufffd",
    *"aZ9_-'.,$^İıßǅΣςéẛ\u0301\u0345ﬁ½²\uff21한글中の،يกั🙂\U000e0041",
    *("  ", "'s", "'LL", "1234567", "hello", " World", "ΟΔΟΣ", "▁", "##", "x" * 120, "\r\n"),
]


def texts(special):
    draw = random.Random(0)
    parts = [*PARTS, *special[:4]]
    yield ""
    yield from (ROOT / "README.md").read_text().split("\n\n")
    yield from ("".join(draw.choices(parts, k=draw.randint(1, 12))) for _ in range(1500))


def assert_alike(theirs, special):
    theirs.no_truncation()
    theirs.no_padding()
    ours = _core.Tokenizer(theirs.to_str())
    for text in texts(special):
        tokens = theirs.encode(text).ids
        assert ours.encode(text, True) == tokens, ascii(text)
        assert ours.decode(tokens) == theirs.decode(tokens), ascii(text)


@pytest.mark.parametrize("name", MODELS.split())
def test_tokens_and_texts_are_the_librarys(name):
    wrapper = AutoTokenizer.from_pretrained(name)
    assert_alike(wrapper.backend_tokenizer, wrapper.all_special_tokens)


@pytest.mark.parametrize("family", ["Llama", "Gemma", "Qwen2", "CLIP"])
def test_families_whose_files_do_not_download(family):
    untrained = getattr(transformers, f"{family}Tokenizer")()
    theirs = untrained.backend_tokenizer
    special = [*untrained.all_special_tokens, *(f"<0x{byte:02X}>" for byte in range(256))]
    suffix = {"end_of_word_suffix": "</w>"} if family == "CLIP" else {}
    trainer = BpeTrainer(vocab_size=900, special_tokens=special, show_progress=False, **suffix)
    theirs.train_from_iterator((ROOT / "README.md").read_text().splitlines(), trainer)
    document = json.loads(theirs.to_str())
    document["added_tokens"] = [x for x in document["added_tokens"] if "<0x" not in x["content"]]
    assert_alike(Tokenizer.from_str(json.dumps(document)), untrained.all_special_tokens)


def test_an_unknown_step_is_named():
    document = json.loads(
        AutoTokenizer.from_pretrained("google-t5/t5-small").backend_tokenizer.to_str()
    )
    with pytest.raises(_core.Error, match="Reverse"):
        _core.Tokenizer(json.dumps(document | {"normalizer": {"type": "Reverse"}}))


def places_in(parent):
    for key in parent if isinstance(parent, dict) else range(min(len(parent), 3)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from places_in(parent[key])


@pytest.mark.parametrize("name", MODELS.split()[2:7:2])
def test_a_damaged_tokenizer_works_or_is_refused(name):
    document = json.loads(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    model, draw = document["model"], random.Random(0)
    is_list = isinstance(model["vocab"], list)
    model["vocab"] = model["vocab"][:200] if is_list else dict(list(model["vocab"].items())[:200])
    model["merges"], document["added_tokens"] = [], document["added_tokens"][:2]
    outcomes = []
    for parent, key in places_in(document):
        old = parent[key]
        scrambled = ["".join(draw.sample(old, len(old)))] * 5 if isinstance(old, str) else []
        for parent[key] in (None, -1, 2**31 - 1, 2**70, "", "(", [], {}, *scrambled):
            try:
                ours = _core.Tokenizer(json.dumps(document))
                ours.decode([*ours.encode("".join(PARTS), True), 0, 199, 10**6])
                outcomes.append(True)
            except _core.Error as error:
                assert "internal" not in str(error).lower()
                outcomes.append(False)
        parent[key] = old
    assert set(outcomes) == {False, True}
