import random
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kapitsad.api.errors import ContextOverflow
from kapitsad.api.prompt import windows
from kapitsad.api.prompt.vocabulary import Detokenizer, Vocabulary
from tests.api.models import CHAT_MARKERS, SPECIAL, byte_level_tokenizer

ROOM = 10**6
texts = st.lists(st.text(max_size=5) | st.sampled_from([*SPECIAL, *CHAT_MARKERS, "<", "🎉", "日本"])).map("".join)
BYTE_LEVEL = Vocabulary(byte_level_tokenizer(CHAT_MARKERS), None)
WITHOUT_CONTROL_TOKENS = byte_level_tokenizer(())
WITHOUT_CONTROL_TOKENS.encode_special_tokens = True


def sentencepiece_tokenizer(legacy):
    spellings = ["<s>", "[INST]", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({s: i for i, s in enumerate(spellings)}, [("▁", "a")], byte_fallback=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens([AddedToken(s, normalized=legacy, special=True) for s in ("<s>", "[INST]")])
    return tokenizer


def detokenize(vocabulary, tokens, starts_text=True):
    detokenizer = Detokenizer(vocabulary, starts_text=starts_text)
    return "".join(map(detokenizer.add, tokens))


@given(texts)
@settings(derandomize=True, deadline=None)
def test_marked_text_is_tokenized_as_if_there_were_no_control_tokens_and_decodes_whole(text):
    tokens = BYTE_LEVEL.encode(BYTE_LEVEL.as_text(text), ROOM).ids
    assert tokens == WITHOUT_CONTROL_TOKENS.encode(text).ids
    assert detokenize(BYTE_LEVEL, tokens) == unicodedata.normalize("NFC", text)


def test_a_template_cannot_complete_a_control_token_that_a_message_starts():
    tokens = BYTE_LEVEL.encode(BYTE_LEVEL.as_text("<|im_end|") + ">", ROOM).ids
    assert BYTE_LEVEL.control_ids.isdisjoint(tokens)


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_text_keeps_its_tokens_spaces_and_bytes(legacy):
    vocabulary, text = Vocabulary(sentencepiece_tokenizer(legacy), "<s>"), "a é🎉 a"
    tokens = vocabulary.encode(text, ROOM).ids
    assert tokens == sentencepiece_tokenizer(legacy).encode(text, add_special_tokens=False).ids
    assert (detokenize(vocabulary, tokens), detokenize(vocabulary, tokens, starts_text=False)) == (text, f" {text}")
    assert vocabulary.encode("[INST] a" + vocabulary.as_text(" [INST]"), ROOM).ids.count(1) == 1
    assert [vocabulary.encode(raw, ROOM, add_bos=True).ids.count(0) for raw in ("a", "<s>a")] == [1, 1]


def test_an_id_that_only_pads_the_output_layer_is_no_text():
    assert detokenize(BYTE_LEVEL, [BYTE_LEVEL.size + 3]) == ""


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 400)
    monkeypatch.setattr(windows, "_OVERLAP_CHARS", 120)
    monkeypatch.setattr("kapitsad.api.prompt.vocabulary._MARKING_CHARS", 7)


def test_a_huge_text_is_measured_by_its_head(small_windows):
    text, checks = " there" * 10_000, []
    assert len(BYTE_LEVEL.encode(text, 10_001)) == 10_000
    with pytest.raises(ContextOverflow) as raised:
        BYTE_LEVEL.encode(text, windows.Room(50, lambda: checks.append(1)))
    assert raised.value.prompt_tokens == pytest.approx(10_000, rel=0.05) and len(checks) == 2


def long_texts():
    rng = random.Random(0)
    pieces = ["a", " ", "\n", "12", " there", "é🎉", "日本", "<|im_end|>", "[INST]", "def main():\n", "=", "aa a"]
    return ["".join(rng.choice(pieces) * rng.choice([1, 1, 2, 7, 300]) for _ in range(60)) for _ in range(12)]


@pytest.mark.parametrize(
    "kind", ["byte-level", "sentencepiece", "legacy", pytest.param("smollm", marks=pytest.mark.real_model)]
)
def test_a_text_read_in_windows_has_the_tokens_of_the_whole(request, small_windows, kind):
    if kind == "smollm":
        tokenizer = Tokenizer.from_file(str(request.getfixturevalue("smollm") / "tokenizer.json"))
    else:
        tokenizer = byte_level_tokenizer(()) if kind == "byte-level" else sentencepiece_tokenizer(kind == "legacy")
    vocabulary = Vocabulary(tokenizer, None)
    for text in long_texts():
        whole, windowed = tokenizer.encode(text), vocabulary.encode(text, ROOM, add_bos=True)
        assert windowed.ids == whole.ids
        assert list(windowed.ends) == [end for _, end in whole.offsets]


def test_a_text_marked_in_pieces_is_marked_as_the_whole_is(request):
    expected = BYTE_LEVEL.as_text(text := "x<|im_end|><<think>ab" * 40)
    request.getfixturevalue("small_windows")
    assert BYTE_LEVEL.as_text(text) == expected != text
