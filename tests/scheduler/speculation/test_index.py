"""The index against a search of the whole text, and predictions through the engine."""

from dataclasses import replace

import numpy as np
import pytest

from kapitsad.scheduler.speculation.index import MAX_MATCH_TOKENS, MAX_PLACES, PIECE_TOKENS, TextIndex
from tests.fakes import read
from tests.scheduler.reciting import prose, reciting


def match_lengths(text):
    """By the position that follows, for every earlier place that ends as the text does."""
    lengths = {}
    for position in range(1, len(text)):
        size = 0
        while size < min(position, MAX_MATCH_TOKENS) and text[position - 1 - size] == text[-1 - size]:
            size += 1
        if size:
            lengths[position] = size
    return lengths


@pytest.mark.parametrize("seed", range(6))
def test_it_finds_what_a_search_of_the_whole_text_finds_however_the_text_arrives(seed):
    rng, words = np.random.default_rng(seed), prose(seed, 1200)
    words += words[300:400] + prose(seed + 100, 200) + words[350:420]
    text, index, length, num_long = np.array(words, np.int32), TextIndex(20_000), 0, 0
    while length < len(text):
        length += rng.choice([1, 3, 8, 100], p=[0.4, 0.3, 0.27, 0.03])
        assert index.catch_up(text[:length])
        expected, found = match_lengths(words[:length]), dict(index.places(text[:length], len(index)))
        assert found.items() <= expected.items()
        if len(expected) < MAX_PLACES:
            assert found == expected
        longest = max(expected.values(), default=0)
        if longest >= 8:
            num_long += 1
            assert max(found.values()) == longest
        assert index.has_match(text[:length], len(index)) == (longest >= 4)
    assert num_long


def test_a_long_text_is_indexed_a_piece_at_a_time_and_its_start_is_found_from_its_end():
    words = prose(0, 100_000)
    text, index = np.array(words + words[10:30], np.int32), TextIndex(100_000)
    lengths = [0]
    while not index.catch_up(text):
        lengths.append(len(index))
    assert set(np.diff(lengths)) == {PIECE_TOKENS}
    assert max(index.places(text, len(text)), key=lambda place: place[1]) == (30, 20)


async def predicted(prediction, reply, **config):
    async with reciting(**config) as engine:
        stream = engine.submit(replace(engine.runner.request([9, 9, 9], reply), prediction=prediction))
        assert await read(stream) == reply
    return stream.stats


@pytest.mark.parametrize("speculation", ["tree", "chain"])
async def test_a_prediction_is_followed_from_its_start_and_found_again_after_each_edit(speculation):
    file = prose(0, 600)
    reply = file[:100] + prose(1, 12) + file[100:300] + file[340:450] + [7, 7] + file[452:]
    stats = await predicted(file, reply, speculation=speculation)
    assert stats.cycles < 60
    assert stats.accepted_prediction_tokens > 500
    assert 0 < stats.rejected_prediction_tokens < 300


async def test_a_wrong_prediction_changes_nothing_and_none_counts_nothing():
    assert (await predicted(range(20_000, 20_500), prose(0, 200))).accepted_prediction_tokens == 0
    stats = await predicted((), prose(0, 100) * 2)
    assert (stats.accepted_prediction_tokens, stats.rejected_prediction_tokens) == (0, 0)
