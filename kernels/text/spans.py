"""The kernels over texts. A text is a span of bytes, which is given by its start and its length.

In every kernel, one program owns BLOCK texts and one lane walks along one text, until the program's longest
text ends. Ids are short and neighbours lie side by side, so the lanes of a warp share their cache lines.
"""

import triton
import triton.language as tl

# These numbers change from call to call, and must not cause another compilation.
_jit = triton.jit(do_not_specialize=["count", "number"])


@triton.jit
def _spans(
    data: tl.tensor, starts: tl.tensor, lengths: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the indices of this program's texts, pointers to them, and their lengths (0 past the last)."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    texts = data + tl.load(starts + rows, rows < count, 0)
    return rows, texts, tl.load(lengths + rows, rows < count, 0).to(tl.int32)


@triton.jit
def _word(texts: tl.tensor, lengths: tl.tensor, at: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Returns each text's BYTES bytes from `at` on as a little-endian uint64, with zeros past its end."""
    word = tl.zeros(lengths.shape, tl.uint64)
    for byte in tl.static_range(BYTES):
        word |= tl.load(texts + at + byte, at + byte < lengths, 0).to(tl.uint64) << 8 * byte
    return word


@_jit
def murmur_kernel(
    data: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each text's MurmurHash3 (x86, 32 bits, seed 0)."""
    rows, texts, sizes = _spans(data, starts, lengths, count, BLOCK)
    state, at, longest = tl.zeros([BLOCK], tl.uint32), 0, tl.max(sizes)
    while at < longest:
        word = _word(texts, sizes, at, 4).to(tl.uint32) * 0xCC9E2D51
        state ^= (word << 15 | word >> 17) * 0x1B873593  # which is 0 past the text's end
        state = tl.where(at + 4 <= sizes, (state << 13 | state >> 19) * 5 + 0xE6546B64, state)
        at += 4
    state ^= sizes.to(tl.uint32)
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    tl.store(out + rows, (state ^ state >> 16).to(tl.int64), rows < count)


@_jit
def fingerprint_kernel(
    data: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes a 64-bit hash of each text. Each `number` gives another hash function."""
    rows, texts, sizes = _spans(data, starts, lengths, count, BLOCK)
    factor = ((tl.zeros([BLOCK], tl.int32) + number).to(tl.uint64) * 2 + 1) * 0x9E3779B97F4A7C15
    state, at, longest = sizes.to(tl.uint64) * factor, 0, tl.max(sizes)
    while at < longest:
        mixed = (state ^ _word(texts, sizes, at, 8)) * factor
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93
        state = tl.where(at < sizes, mixed ^ mixed >> 29, state)
        at += 8
    tl.store(out + rows, state.to(tl.int64, bitcast=True), rows < count)


@_jit
def equal_kernel(
    data: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    other_data: tl.tensor,
    other_starts: tl.tensor,
    other_lengths: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes 1 for each text that has the same bytes as the other text of its index, and otherwise 0."""
    rows, texts, sizes = _spans(data, starts, lengths, count, BLOCK)
    _, others, other_sizes = _spans(other_data, other_starts, other_lengths, count, BLOCK)
    is_equal = sizes == other_sizes
    sizes = tl.where(is_equal, sizes, 0)
    at, longest = 0, tl.max(sizes)
    while at < longest:
        is_equal &= _word(texts, sizes, at, 8) == _word(others, sizes, at, 8)
        at += 8
    tl.store(out + rows, is_equal.to(tl.int64), rows < count)


@_jit
def sort_key_kernel(
    data: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes a key that sorts as each text's seven bytes from `number` on do.

    Its lowest four bits count the bytes that the text has left, up to 8, so a text precedes its extensions.
    """
    rows, texts, sizes = _spans(data, starts, lengths, count, BLOCK)
    key = tl.zeros([BLOCK], tl.int64)
    for byte in tl.static_range(7):
        key = key << 8 | tl.load(texts + number + byte, number + byte < sizes, 0).to(tl.int64)
    tl.store(out + rows, key << 4 | tl.minimum(tl.maximum(sizes - number, 0), 8), rows < count)


@_jit
def parse_kernel(
    data: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the number that each text of decimal digits spells."""
    rows, texts, sizes = _spans(data, starts, lengths, count, BLOCK)
    value, at, longest = tl.zeros([BLOCK], tl.int64), 0, tl.max(sizes)
    while at < longest:
        value = tl.where(at < sizes, 10 * value + _word(texts, sizes, at, 1).to(tl.int64) - 48, value)
        at += 1
    tl.store(out + rows, value, rows < count)


@_jit
def copy_kernel(
    data: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    target: tl.tensor,
    target_starts: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copies each text into the bytes `target`, where it begins at its entry of `target_starts`."""
    rows, texts, sizes = _spans(data, starts, lengths, count, BLOCK)
    copies, at, longest = target + tl.load(target_starts + rows, rows < count, 0), 0, tl.max(sizes)
    while at < longest:
        for byte in tl.static_range(8):
            tl.store(copies + at + byte, tl.load(texts + at + byte, at + byte < sizes), at + byte < sizes)
        at += 8
