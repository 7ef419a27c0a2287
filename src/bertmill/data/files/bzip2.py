"""Decompresses a bzip2 file from any byte offset, without reading the bytes before it.

A file is a sequence of streams, and a stream is a header, independent blocks and an end marker. Blocks and end markers
start with a 48-bit magic number at any bit offset, which is followed by a CRC.
"""

import bz2
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bertmill.runtime.errors import UserError

_STREAM_HEADER = re.compile(rb"BZh[1-9]")
_HEADER_BYTES = 4
_BLOCK_MAGIC = 0x314159265359
_END_MAGIC = 0x177245385090
_MAGIC_BITS = 48
_CRC_BITS = 32
# A block has at most 900,000 symbols of 20 bits, and its Huffman tables.
_MAX_BLOCK_BYTES = 2_400_000
_SEARCH_WINDOW_BYTES = 2**16
# Compressed data contains a magic number by chance, about once in 17 TB, so a block may end at a later one.
_MAX_END_CANDIDATES = 3


@dataclass(frozen=True)
class Block:
    start_bit: int
    stop_bit: int
    data: bytes

    @property
    def offset(self) -> int:
        """The byte offset in the compressed file at which the block starts."""
        return self.start_bit // 8


def is_bzip2_file(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_STREAM_HEADER.match(file.read(_HEADER_BYTES)))


def iter_blocks(path: Path, start_range: range) -> Iterator[Block]:
    """Yield the first valid block that starts in the byte range `start_range`, if any, and all blocks after it.

    Corruption after that block, or anywhere if the range starts at 0, raises a UserError. Readers of consecutive ranges
    therefore validate the entire file, provided that each one reads the first block beyond its range.
    """
    with _map_file(path) as content:
        if start_range.start == 0:
            yield from _iter_consecutive_blocks(path, content, 8 * _HEADER_BYTES)
            return
        for start_bit in _find_magic_numbers(content, start_range):
            if block := _decompress_block(content, start_bit):
                yield block
                yield from _iter_consecutive_blocks(path, content, block.stop_bit)
                return


def read_tail(path: Path) -> bytes:
    """Return the data of the last two blocks. Raise a UserError if the file ends inside a stream."""
    with _map_file(path) as content:
        tail_range = range(max(len(content) - 2 * _MAX_BLOCK_BYTES, 0), len(content))
        magic_bits = _find_magic_numbers(content, tail_range)
        block_offsets = [bit // 8 for bit in magic_bits if _read_bits(content, bit, _MAGIC_BITS) == _BLOCK_MAGIC]
    start = min(block_offsets[-2:], default=tail_range.stop)
    return b"".join(block.data for block in iter_blocks(path, range(start, tail_range.stop)))


@contextmanager
def _map_file(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def _iter_consecutive_blocks(path: Path, content: mmap.mmap, start_bit: int) -> Iterator[Block]:
    """Yield the blocks from the block or end marker at `start_bit` to the end of the file, which must have no gap."""
    while True:
        if block := _decompress_block(content, start_bit):
            yield block
            start_bit = block.stop_bit
            continue
        is_stream_end = _read_bits(content, start_bit, _MAGIC_BITS) == _END_MAGIC
        next_stream_offset = (start_bit + _MAGIC_BITS + _CRC_BITS + 7) // 8
        if is_stream_end and next_stream_offset == len(content):
            return
        if not is_stream_end or not _STREAM_HEADER.match(content, next_stream_offset):
            raise UserError(
                f"{path}: the bzip2 data after byte {start_bit // 8:,} is corrupt or truncated. Download it again."
            )
        start_bit = 8 * (next_stream_offset + _HEADER_BYTES)


def _decompress_block(content: mmap.mmap, start_bit: int) -> Block | None:
    """Return the block at `start_bit`, or None if no block with a correct CRC starts there."""
    if _read_bits(content, start_bit, _MAGIC_BITS) != _BLOCK_MAGIC:
        return None
    crc = _read_bits(content, start_bit + _MAGIC_BITS, _CRC_BITS)
    end_range = range(start_bit // 8 + 1, start_bit // 8 + _MAX_BLOCK_BYTES)
    for stop_bit in islice(_find_magic_numbers(content, end_range), _MAX_END_CANDIDATES):
        # The block is wrapped in a stream of its own, whose CRC equals that of its only block.
        bits = _read_bits(content, start_bit, stop_bit - start_bit)
        bits = (bits << _MAGIC_BITS | _END_MAGIC) << _CRC_BITS | crc
        bit_count = stop_bit - start_bit + _MAGIC_BITS + _CRC_BITS
        stream = b"BZh9" + (bits << -bit_count % 8).to_bytes((bit_count + 7) // 8)
        with suppress(OSError, ValueError):
            return Block(start_bit, stop_bit, bz2.decompress(stream))
    return None


def _find_magic_numbers(content: mmap.mmap, byte_range: range) -> Iterator[int]:
    """Yield the bit offset of each block or end magic number that starts in `byte_range`, in ascending order."""
    stop = min(byte_range.stop, len(content))
    for window_start in range(byte_range.start, stop, _SEARCH_WINDOW_BYTES):
        window = content[window_start : min(window_start + _SEARCH_WINDOW_BYTES, stop) + _MAGIC_BITS // 8]
        start_bits = [bit for magic in (_BLOCK_MAGIC, _END_MAGIC) for bit in _find_bit_pattern(window, magic)]
        # The last bytes of the window only complete a magic number that starts before them.
        stop_bit = 8 * min(_SEARCH_WINDOW_BYTES, stop - window_start)
        yield from (8 * window_start + bit for bit in sorted(start_bits) if bit < stop_bit)


def _find_bit_pattern(window: bytes, magic: int) -> Iterator[int]:
    for shift in range(8):
        # At any `shift`, the magic number covers five whole bytes after the byte in which it starts.
        whole_bytes = (magic << 8 - shift).to_bytes(7)[1:6]
        offset = 0
        while (offset := window.find(whole_bytes, offset + 1)) > 0:
            start_bit = 8 * (offset - 1) + shift
            if _read_bits(window, start_bit, _MAGIC_BITS) == magic:
                yield start_bit


def _read_bits(content: bytes | mmap.mmap, start_bit: int, bit_count: int) -> int:
    """Return `bit_count` bits as a big-endian integer. Bits beyond the end of `content` are zero."""
    stop_bit = start_bit + bit_count
    start = start_bit // 8
    stop = (stop_bit + 7) // 8
    value = int.from_bytes(content[start:stop].ljust(stop - start, b"\0"))
    return (value >> -stop_bit % 8) & ((1 << bit_count) - 1)
