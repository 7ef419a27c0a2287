"""Reading a bzip2-compressed MediaWiki dump in parts."""

import bz2
import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus import compressed_dump, ingest
from bertmill.data.corpus.readers import FilePart
from bertmill.data.files import bzip2
from bertmill.data.files.discovery import FileInfo
from bertmill.runtime.errors import UserError
from support.corpus_samples import LINES, read_counts

TEXTS = [f"{line} 磨坊。" for line in LINES.splitlines()[:12]]


def format_dump(texts, comment=""):
    revisions = (f"<revision><comment>{comment}</comment><text>{text}</text></revision>" for text in texts)
    pages = "".join(f"  <page>\n    <ns>0</ns>\n    {revision}\n  </page>\n" for revision in revisions)
    return f"<mediawiki>\n{pages}  <page>\n    <ns>1</ns>\n  </page>\n</mediawiki>\n".encode()


def compress_streams(content, stream_bytes):
    return [bz2.compress(content[start : start + stream_bytes], 1) for start in range(0, len(content), stream_bytes)]


DUMP = format_dump(TEXTS)
STREAMS = compress_streams(DUMP, len(DUMP) // 6 + 1)
MULTISTREAM_DUMP = b"".join(STREAMS)
# At level 1 a block holds 100 kB, so this stream has four blocks, which start at unaligned bit offsets.
SINGLE_STREAM_DUMP = bz2.compress(format_dump(TEXTS, "".join(map(str, range(7000)))), 1)


@pytest.fixture(scope="module")
def dump_path(tmp_path_factory):
    return tmp_path_factory.mktemp("dump") / "wiki.xml.bz2"


def write_file(path, content):
    path.write_bytes(content)
    return FileInfo(path, path.name, len(content), 0)


def split_dump(path, content, part_bytes):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(compressed_dump, "MIN_PART_BYTES", part_bytes)
        return list(ingest.split_source_files([write_file(path, content)], CorpusConfig(encoding="utf-8")))


def read_parts(parts):
    """Return the documents of each of `parts`, and the sum of their format counts and dropped counts."""
    counters = Counter()
    return [list(part.read_documents(CorpusConfig(), counters, counters)) for part in parts], counters


def assert_parts_cover_dump(parts):
    documents_by_part, counters = read_parts(parts)
    assert [document for documents in documents_by_part for document in documents] == TEXTS
    assert counters == {"MediaWiki dump": 1, "redirects_and_other_pages": 1}


@settings(max_examples=15)
@given(stream_bytes=st.integers(200, 3000), part_bytes=st.integers(500, 3000), newline=st.sampled_from(["\n", "\r\n"]))
def test_parts_read_each_page_once(dump_path, stream_bytes, part_bytes, newline):
    streams = compress_streams(DUMP.replace(b"\n", newline.encode()), stream_bytes)
    assert_parts_cover_dump(split_dump(dump_path, bz2.compress(b"").join(streams), part_bytes))


@pytest.mark.parametrize("shift", range(-2, 12))
def test_parts_read_page_whose_first_line_spans_blocks(dump_path, shift):
    offset = DUMP.index(b"  <page>", 100) + shift
    first_stream = bz2.compress(DUMP[:offset])
    assert_parts_cover_dump(split_dump(dump_path, first_stream + bz2.compress(DUMP[offset:]), len(first_stream)))


def test_single_stream_is_divided_among_parts(dump_path):
    parts = split_dump(dump_path, SINGLE_STREAM_DUMP, len(SINGLE_STREAM_DUMP) // 2 + 1)
    (first_documents, last_documents), _ = read_parts(parts)
    assert first_documents + last_documents == TEXTS
    assert min(len(first_documents), len(last_documents)) > 2


@pytest.mark.parametrize("magic_words", [(0x3141, 0x5926, 0x5359), (0x1772, 0x4538, 0x5090)], ids=["block", "end"])
def test_iter_blocks_ignores_magic_number_inside_block(dump_path, magic_words):
    # The header of a block has a bitmap of the byte values that it uses, which here spells a magic number.
    bitmap = "".join(f"{word:016b}" for word in magic_words)
    data = bytes(value for value, bit in enumerate(bitmap) if bit == "1")
    content = bz2.compress(data) + bz2.compress(b"next")
    dump_path.write_bytes(content)
    assert len(list(bzip2._find_magic_numbers(content, range(len(content))))) == 5
    assert [block.data for block in bzip2.iter_blocks(dump_path, range(len(content)))] == [data, b"next"]
    assert [block.data for block in bzip2.iter_blocks(dump_path, range(5, len(content)))] == [b"next"]


@pytest.mark.parametrize("window_bytes", [1, 7, 50])
def test_magic_numbers_do_not_depend_on_search_window(monkeypatch, window_bytes):
    content = b"".join(STREAMS[:2])
    expected_bits = list(bzip2._find_magic_numbers(content, range(len(content))))
    monkeypatch.setattr(bzip2, "_SEARCH_WINDOW_BYTES", window_bytes)
    assert list(bzip2._find_magic_numbers(content, range(len(content)))) == expected_bits
    assert expected_bits[::2] == [32, 8 * len(STREAMS[0]) + 32]


@pytest.mark.parametrize("part_bytes", [len(STREAMS[0]), len(MULTISTREAM_DUMP)], ids=["parts", "whole"])
@pytest.mark.parametrize("offset", [0, 4, 10, 100, len(STREAMS[1]) - 7], ids=["header", "magic", "crc", "data", "end"])
def test_corrupt_stream_raises_error(dump_path, offset, part_bytes):
    content = bytearray(MULTISTREAM_DUMP)
    content[len(STREAMS[0]) + offset] ^= 0x10
    with pytest.raises(UserError, match=r"wiki\.xml\.bz2"):
        read_parts(split_dump(dump_path, content, part_bytes))


def test_bit_flip_never_changes_documents_silently(dump_path):
    generator = random.Random(0)
    boundaries = [*range(0, len(MULTISTREAM_DUMP), 300), len(MULTISTREAM_DUMP)]
    for _ in range(40):
        content = bytearray(MULTISTREAM_DUMP)
        content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        file = write_file(dump_path, content)
        parts = [compressed_dump.CompressedDumpPart(file, False, range(*pair)) for pair in pairwise(boundaries)]
        try:
            assert_parts_cover_dump(parts)
        except UserError as error:
            assert "is corrupt or truncated" in str(error)


@pytest.mark.parametrize(
    "content",
    [b"".join(STREAMS[:-1]), MULTISTREAM_DUMP[:-1], MULTISTREAM_DUMP[:-50], MULTISTREAM_DUMP + bytes(100)],
    ids=["between streams", "in end marker", "in block", "zero padding"],
)
def test_truncated_dump_is_rejected_during_planning(dump_path, content):
    with pytest.raises(UserError, match=r"wiki\.xml\.bz2.*(truncated|ended before)"):
        split_dump(dump_path, content, 500)


@pytest.mark.parametrize(("replacement", "expected_message"), [(b"<", "not valid XML"), (b"\xff", "not valid utf-8")])
def test_invalid_page_error_names_location(dump_path, replacement, expected_message):
    content = b"".join(compress_streams(DUMP.replace(b"<ns>1", replacement), 500))
    file = write_file(dump_path, content)
    with pytest.raises(UserError, match=f"bz2, line 51: .*{expected_message}"):
        read_parts([compressed_dump.CompressedDumpPart(file, False)])
    with pytest.raises(UserError, match=f"bz2, after byte 100: .*{expected_message}"):
        read_parts([compressed_dump.CompressedDumpPart(file, False, range(100, file.size))])


def test_other_compressed_file_is_one_part(dump_path):
    [part] = split_dump(dump_path, bz2.compress(LINES.encode()), 100)
    assert part == FilePart(part.file, False)


def test_small_dump_keeps_released_task_name(dump_path):
    [part] = split_dump(dump_path, MULTISTREAM_DUMP, len(MULTISTREAM_DUMP))
    [task] = ingest.plan_read_tasks(0, [part], CorpusConfig())
    [expected_task] = ingest.plan_read_tasks(0, [FilePart(part.file, False)], CorpusConfig())
    assert task.name == expected_task.name


def test_prepare_resumes_within_dump_and_matches_uncompressed_dump(prepare_file, monkeypatch):
    expected_directory = prepare_file("wiki.xml", DUMP, "workers=1")
    monkeypatch.setattr(compressed_dump, "MIN_PART_BYTES", len(MULTISTREAM_DUMP) // 4 + 1)
    monkeypatch.setattr(ingest, "_READ_TASK_BYTES", 1)
    start_offsets = []

    def record_and_iter_blocks(path, start_range):
        start_offsets.append(start_range.start)
        if len(start_offsets) == 3:
            raise KeyboardInterrupt
        return bzip2.iter_blocks(path, start_range)

    monkeypatch.setattr(compressed_dump, "iter_blocks", record_and_iter_blocks)
    with pytest.raises(KeyboardInterrupt):
        prepare_file("wiki.xml.bz2", MULTISTREAM_DUMP, "workers=1")
    shard_directory = prepare_file("wiki.xml.bz2", MULTISTREAM_DUMP, "workers=1")

    assert [offset // compressed_dump.MIN_PART_BYTES for offset in start_offsets] == [0, 1, 2, 2, 3]
    assert read_counts(shard_directory) == read_counts(expected_directory)
    shards, expected_shards = (
        [path.read_bytes() for path in sorted(directory.glob("*/*.parquet"))]
        for directory in (shard_directory, expected_directory)
    )
    assert len(shards) == 2
    assert shards == expected_shards
