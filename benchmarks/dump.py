"""A MediaWiki dump to shards: `bertmill prepare` with two workers compared with one, including start-up.

    python benchmarks/dump.py [--scale SCALE]

The dump has 40 copies of the pages of the sample in BERTMILL_DATA, times SCALE. Each copy has its own suffix on every
long word, so that deduplication does not benefit from them.
"""

import argparse
import bz2
import os
import re
import tempfile
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from string import ascii_lowercase

from running import Result, format_rounds, run_bertmill

PAGE_PATTERN = re.compile(r"  <page>\n.*?</page>\n", re.DOTALL)
LONG_WORD_PATTERN = re.compile(r"(?<= )[a-z]{5,}(?= )")
# This is the layout of Wikimedia's multistream dumps.
PAGES_PER_STREAM = 100


def generate_xml_chunks(copy_count: int) -> Iterator[bytes]:
    """Yield the header of the dump, its pages in groups of `PAGES_PER_STREAM`, and its footer."""
    [sample_path] = Path(os.environ.get("BERTMILL_DATA", "."), "formats").glob("enwiki-*.bz2")
    sample = bz2.decompress(sample_path.read_bytes()).decode()
    yield sample[: sample.index("  <page>")].encode()
    for copy_index in range(copy_count):
        suffix = ascii_lowercase[copy_index % 26] * (1 + copy_index // 26)
        pages = PAGE_PATTERN.findall(LONG_WORD_PATTERN.sub(rf"\g<0>{suffix}", sample))
        for stream_pages in batched(pages, PAGES_PER_STREAM, strict=False):
            yield "".join(stream_pages).encode()
    yield b"</mediawiki>\n"


def write_dump(path: Path, copy_count: int, is_multistream: bool) -> int:
    """Write the compressed dump to `path`, and return its uncompressed size in bytes."""
    with path.open("wb") if is_multistream else bz2.open(path, "wb") as file:
        xml_bytes = 0
        for chunk in generate_xml_chunks(copy_count):
            file.write(bz2.compress(chunk) if is_multistream else chunk)
            xml_bytes += len(chunk)
    return xml_bytes


def read_shards(shard_directory: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(shard_directory.glob("*/*.parquet"))]


def run_benchmark(options: argparse.Namespace, scratch_directory: Path) -> Iterator[Result]:
    expected_shards: list[bytes] = []
    for layout in ("multistream", "single-stream"):
        dump_path = scratch_directory / f"{layout}.xml.bz2"
        megabytes = write_dump(dump_path, max(round(40 * options.scale), 1), layout == "multistream") / 1e6
        throughputs = {}
        for worker_count in (1, 2):
            workdir = scratch_directory / f"{layout}-{worker_count}"
            overrides = [f"corpus.path={dump_path}", f"workdir={workdir}", f"workers={worker_count}"]
            process = run_bertmill("prepare", *overrides)
            throughputs[worker_count] = megabytes / process.seconds
            shards = read_shards(Path(process.output))
            expected_shards = expected_shards or shards
            assert shards, f"{process.output} has no shards"
            assert shards == expected_shards, f"the shards of the {layout} dump differ with workers={worker_count}"
        case = f"{megabytes:.0f} MB of XML in a {layout} dump, workers=2"
        note = f"the largest process takes {process.peak_megabytes:.0f} MB"
        yield Result(case, "workers=1", throughputs[2], throughputs[1], "MB/s", note=note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the copies of the sample")
    with tempfile.TemporaryDirectory() as scratch_directory:
        for result in run_benchmark(parser.parse_args(), Path(scratch_directory)):
            print(format_rounds([result]), flush=True)


if __name__ == "__main__":
    main()
