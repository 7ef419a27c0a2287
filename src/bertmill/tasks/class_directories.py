"""Task data with one text in each file and a directory for each class, as in IMDb and 20 Newsgroups."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from bertmill.config.schema import TaskConfig
from bertmill.data.files.dialects import detect_dialect
from bertmill.data.files.discovery import get_content_suffix
from bertmill.data.files.formats import ARROW_SUFFIXES, TABLE_SUFFIXES, FileSample, check_supported_format
from bertmill.data.files.header import ColumnHints
from bertmill.data.files.records import Records
from bertmill.data.files.text import TextFile
from bertmill.runtime.errors import UserError
from bertmill.tasks.inline_labels import detect_line_parser
from bertmill.tasks.table import Table

DOCUMENT_UNIT = "file"
# IMDb has its unlabeled reviews in "unsup", beside the classes.
_UNLABELED_DIRECTORY_NAMES = ("unsup", "unlabeled", "unlabelled")
_PROBED_FILE_COUNT = 20
# Fewer lines of prose may have equally many commas by chance.
_MIN_TABLE_ROW_COUNT = 5


def open_document_table(
    source: str,
    paths: Sequence[Path],
    task_config: TaskConfig,
    candidate_column_names: Collection[str],
    counters: Counter[str],
    expects_documents: bool,
) -> Table | None:
    """Return a record for each of `paths`, which `source` matches, or None if they are not texts in class directories.

    If `expects_documents` is True, the files may also be in a single directory, and are then unlabeled.
    """
    class_paths = [path for path in paths if path.parent != Path(source)]
    directories = sorted({path.parent for path in class_paths})
    has_classes = len(directories) > 1
    if not has_classes and (not expects_documents or Path(source).is_file()):
        return None
    document_paths = class_paths if has_classes else list(paths)
    probed_paths = document_paths[:: max(len(document_paths) // _PROBED_FILE_COUNT, 1)]
    text_count = sum(_is_document(path, task_config.encoding, candidate_column_names) for path in probed_paths)
    if 2 * text_count <= len(probed_paths):
        return None

    if has_classes:
        _validate_directories(source, directories, len(document_paths), expects_documents)
    counters["files_outside_class_directories_left_out"] += len(paths) - len(document_paths)
    records = _read_documents(document_paths, task_config.encoding, has_classes)
    return Table(source, DOCUMENT_UNIT, records, text_column="text", label_column="label")


def _is_document(path: Path, encoding: str | None, candidate_column_names: Collection[str]) -> bool:
    """Return True if the file at `path` has no records, columns or inline labels."""
    if get_content_suffix(path) in (".parquet", *ARROW_SUFFIXES, *TABLE_SUFFIXES):
        return False
    check_supported_format(path)
    file = TextFile.open(path, encoding, "task.encoding")
    with file.add_line_context():
        sample = FileSample.from_file(file)
        if sample.json_format or sample.has_columns(min_row_count=2) or detect_line_parser(sample):
            return False
        if sum(bool(line.strip()) for line in sample.lines) < _MIN_TABLE_ROW_COUNT:
            return True
        hints = ColumnHints(candidate_column_names, (), "task.text", is_labeled=True)
        return detect_dialect(sample.lines, not sample.is_complete, hints).column_count == 1


def _validate_directories(source: str, directories: list[Path], file_count: int, expects_documents: bool) -> None:
    for directory in directories:
        if directory.parent != directories[0].parent:
            raise UserError(
                f"{source}: class directories must have the same parent, got {directories[0]} and {directory}. "
                "Specify the directory that contains the classes of one split."
            )
    if file_count == len(directories) and not expects_documents:
        raise UserError(
            f"{source}: each class directory has one file, and a file is one text. "
            "Write a file for each text, or one table with a text column and a label column."
        )


def _read_documents(paths: Sequence[Path], encoding: str | None, has_classes: bool) -> Records:
    for file_number, path in enumerate(paths, 1):
        check_supported_format(path)
        text = "".join(TextFile.open(path, encoding, "task.encoding").iter_chunks())
        class_name = path.parent.name
        is_labeled = has_classes and class_name.lower() not in _UNLABELED_DIRECTORY_NAMES
        document_id = f"{class_name}/{path.name}" if has_classes else path.name
        yield file_number, {"id": document_id, "text": text, "label": class_name if is_labeled else None}
