"""The kernels over texts, against plain Python."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils import murmurhash3_32

pytest.importorskip("triton", reason="Triton is built for Linux only")

from ctrflow.kernels.text.sorting import TextIndex, group, sort_order
from ctrflow.kernels.text.texts import BLOCK, Texts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Long common prefixes, and lengths around each size of a word.
WORDS = st.builds(
    str.__add__, st.sampled_from(["", "a" * 6, "a" * 7, "é" * 8]), st.text("ab\0\x7f€", max_size=5)
)


def on_device(words):
    encoded = [word.encode() for word in words]
    data = torch.tensor(list(b"".join(encoded)), dtype=torch.uint8, device=DEVICE)
    return Texts.of_lengths(data, torch.tensor(list(map(len, encoded)), device=DEVICE))


def words_of(texts):
    data, spans = bytes(texts.data.tolist()), zip(texts.starts.tolist(), texts.lengths.tolist(), strict=True)
    return [data[start : start + length].decode() for start, length in spans]


@settings(max_examples=30)
@given(st.lists(WORDS, max_size=20))
def test_hashes_and_copies(words):
    texts, backwards = on_device(words), torch.arange(len(words), device=DEVICE).flip(0)
    assert texts.murmur_hashes().tolist() == [murmurhash3_32(word.encode(), positive=True) for word in words]
    assert words_of(texts.take(backwards).packed()) == words[::-1]
    joined = Texts.join([texts, texts.take(backwards)], ord("|"))
    assert words_of(joined) == [f"{a}|{b}" for a, b in zip(words, words[::-1], strict=True)]
    assert words_of(Texts.concatenate([joined, texts]))[len(words) :] == words


@pytest.fixture(params=["sound", "colliding"], scope="module")
def fingerprints(request):
    """With the second, the first two seeds give a hash of two bits."""
    real = Texts.fingerprints
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "colliding":
            patch.setattr(
                Texts, "fingerprints", lambda self, seed: real(self, seed) & (3 if seed < 2 else -1)
            )
        yield


@settings(max_examples=20)
@given(st.lists(WORDS, max_size=20), st.lists(WORDS, max_size=8))
def test_groups_and_searches_are_exact_even_if_fingerprints_collide(fingerprints, words, others):
    distinct, groups = group(on_device(words))
    known = words_of(distinct)
    assert sorted(known) == sorted(set(words))
    assert [known[number] for number in groups.tolist()] == words
    found = TextIndex(distinct).find(on_device(words + others)).tolist()
    assert found == [known.index(word) if word in known else -1 for word in words + others]


@settings(max_examples=50)
@given(st.dictionaries(WORDS, st.sampled_from([-(2**62), 0, 1]), max_size=30))
def test_texts_sort_by_their_numbers_and_then_by_their_bytes(numbers):
    words = list(numbers)
    order = sort_order(
        torch.tensor(list(numbers.values()), dtype=torch.int64, device=DEVICE), on_device(words)
    )
    assert [words[n] for n in order.tolist()] == sorted(
        words, key=lambda word: (numbers[word], word.encode())
    )


def test_several_programs_each_take_their_own_texts():
    numbers = np.random.default_rng(0).integers(10 ** np.arange(2 * BLOCK + 1).clip(1, 10)).tolist()
    texts = on_device(list(map(str, numbers)))
    assert texts.integers().tolist() == numbers
    assert len(group(texts)[0]) == len(set(numbers)) == len(texts.fingerprints(2).unique())
