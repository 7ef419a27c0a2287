"""Opens the files of `task.train`, `task.dev` or `task.test`, as tables or as a directory for each class."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from bertmill.config.schema import TaskConfig
from bertmill.data.files.discovery import find_files
from bertmill.tasks.class_directories import DOCUMENT_UNIT, open_document_table
from bertmill.tasks.readers import labels_entire_texts, open_table
from bertmill.tasks.table import Table


def open_split_tables(
    task_config: TaskConfig,
    split_name: str,
    workdir: Path,
    candidate_column_names: Collection[str],
    counters: Counter[str],
    reference_table: Table | None,
) -> list[Table]:
    """Return the tables of the split `split_name`. `reference_table` is from an earlier split, such as train.

    Its format decides whether a file without labels is one text, one text per line, or a table.
    """
    source = str(getattr(task_config, split_name))
    paths = [file.path for file in find_files(f"task.{split_name}", source, workdir)[0]]
    expects_documents = reference_table is not None and reference_table.unit == DOCUMENT_UNIT
    if labels_entire_texts(task_config.name):
        table = open_document_table(source, paths, task_config, candidate_column_names, counters, expects_documents)
        if table:
            return [table]
    return [
        open_table(
            path,
            task_config,
            candidate_column_names,
            counters,
            is_labeled=True,
            needs_label=split_name != "test",
            expects_lines=expects_documents or (reference_table is not None and reference_table.has_inline_labels),
        )
        for path in paths
    ]
