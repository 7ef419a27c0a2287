"""Tar and zip archives."""

import gzip
import io
import tarfile
import tempfile
import zipfile

import pytest

from bertmill.data.files import archives
from bertmill.data.files.formats import check_supported_format
from bertmill.runtime.errors import UserError
from support.corpus_samples import BLOCKS, JSON_LINES, LINES, read_corpus_file

TEXTS = LINES.splitlines()


def create_tar(members, compression="", **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}", **options) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if content is None:
                info.type = tarfile.SYMTYPE
                info.linkname = "a.txt"
            else:
                info.size = len(content)
            archive.addfile(info, io.BytesIO(content or b""))
    return buffer.getvalue()


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


ARCHIVERS = {
    "a.zip": create_zip,
    "a.tar": create_tar,
    "a.tgz": lambda members: create_tar(members, "gz"),
    "a.TAR.bz2": lambda members: create_tar(members, "bz2"),
    "a.tar.zst": lambda members: create_tar(members, "zst"),
    "data.xz": lambda members: create_tar(members, "xz", preset=0),
}


@pytest.mark.parametrize("file_name", ARCHIVERS)
def test_archive_members_are_detected_and_ignored_like_files(tmp_path, file_name):
    members = {
        "./a/文本.jsonl.gz": gzip.compress(JSON_LINES.encode()),
        "b/inner.zip": create_zip({"b.txt": BLOCKS}),
        **dict.fromkeys(["README.md", "__MACOSX/a.txt", "a/.hidden", "state.json", "dataset_info.json"], b"\0"),
    }
    documents, formats, dropped = read_corpus_file(tmp_path / file_name, ARCHIVERS[file_name](members))
    assert documents == [*TEXTS, *BLOCKS.strip().split("\n\n")]
    assert formats == {"JSON Lines (column “Text”)": 1, "text (blocks)": 1}
    assert dropped == {"stray_files": 5}


@pytest.mark.parametrize("file_name", ["a.zip", "a.tgz"])
@pytest.mark.parametrize(("file_count", "expected_formats"), [(19, {"text (lines)": 19}), (20, {"text (file)": 20})])
def test_short_member_among_many_is_one_document(tmp_path, file_name, file_count, expected_formats):
    members = {f"{index}.txt": "\n".join(TEXTS[:3]).encode() for index in range(file_count)} | {"README": b"Notes."}
    assert read_corpus_file(tmp_path / file_name, ARCHIVERS[file_name](members))[1] == expected_formats


@pytest.mark.parametrize("file_name", ["a.zip", "a.tar"])
def test_member_name_does_not_determine_output_path(tmp_path, monkeypatch, file_name):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    members = dict.fromkeys(["../a.txt", "../../b.txt", str(tmp_path / "c.txt"), "d" * 300], b"The mill turns.")
    assert read_corpus_file(tmp_path / file_name, ARCHIVERS[file_name](members))[0] == ["The mill turns."] * 4
    assert {path.name for path in tmp_path.rglob("*")} == {"temporary", file_name}


def test_link_is_counted_and_not_followed(tmp_path):
    documents, _, dropped = read_corpus_file(tmp_path / "a.tar", create_tar({"a.txt": b"Mill.", "b.txt": None}))
    assert (documents, dropped) == (["Mill."], {"links_and_devices_in_archives": 1})


def test_error_names_archives_and_gbk_member(tmp_path):
    inner_archive = create_zip({"XXXX.jsonl": '{"text": "Mill."}\n{'}).replace(b"XXXX", "语料".encode("gbk"))
    content = create_tar({"磨坊.zip": inner_archive}, encoding="gbk", format=tarfile.GNU_FORMAT)
    with pytest.raises(UserError, match=r"/a\.tar/磨坊\.zip/语料\.jsonl, line 2: not valid JSON"):
        read_corpus_file(tmp_path / "a.tar", content)


TWO_MEMBERS = {"a.txt": b"Mill.", "b.txt": b"Wheel."}
TAR = create_tar(TWO_MEMBERS)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.tar", TAR[:1024], "a.tar cannot be read: .*truncated"),
        ("a.tar", TAR[:1100], "a.tar cannot be read: .*truncated"),
        ("a.tar", TAR[:1538], "a.tar.* cannot be read: unexpected end"),
        ("a.tar", TAR.replace(b"b.txt", b"c.txt"), "a.tar cannot be read: .*corrupt"),
        ("a.tar", TAR * 2, "data after the end"),
        ("a.tgz", gzip.compress(TAR)[:-4], "a.tgz cannot be read"),
        ("a.zip", create_zip(TWO_MEMBERS)[:-30], "a.zip cannot be read"),
        ("a.zip", create_zip(TWO_MEMBERS).replace(b"Wheel", b"Whale"), "a.zip/b.txt cannot be read: Bad CRC"),
        ("a.zip", create_zip({"b.pdf": "%PDF-1"}), "a.zip/b.pdf: .pdf files are not supported"),
        ("a.zip", create_zip({"b.zip": create_zip({"c.zip": create_zip({"d.tar": TAR})})}), "d.tar: .* 3 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_archive_is_rejected(tmp_path, file_name, content, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_corpus_file(tmp_path / file_name, content)


def test_member_over_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 5)
    with pytest.raises(UserError, match=r"a\.tar/b\.txt: an archive member must be at most 5 bytes, got 6"):
        read_corpus_file(tmp_path / "a.tar", TAR)


@pytest.mark.parametrize("file_name", ["a.zip", "a.tar.gz", "a.tgz"])
def test_format_check_of_task_files_rejects_archive(tmp_path, file_name):
    with pytest.raises(UserError, match="not supported"):
        check_supported_format(tmp_path / file_name)
