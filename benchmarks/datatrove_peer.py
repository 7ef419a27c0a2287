"""Cleans JSON Lines files with datatrove's local executor. cleaning.py runs this in datatrove's own environment.

    python datatrove_peer.py LANGUAGE INPUT_DIRECTORY OUTPUT_DIRECTORY [--filters-only]

The documents that remain are written to OUTPUT_DIRECTORY/kept. Filtering and signatures share one pass over the text,
the cheapest rejections come first, and nothing is compressed.
"""

import os
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupFilter, MinhashDedupSignature
from datatrove.pipeline.dedup.minhash import MinhashConfig
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def build_filters(language: str) -> list:
    if language == "en":
        return [GopherQualityFilter(), GopherRepetitionFilter(), FineWebQualityFilter()]
    # These are the settings of FineWeb-2 for Mandarin.
    return [
        GopherQualityFilter(
            min_avg_word_length=1,
            max_avg_word_length=5,
            max_non_alpha_words_ratio=0.735,
            stop_words=list("的年在月是和日了於·為有被人中为他與後也而由"),
            language=language,
        ),
        GopherRepetitionFilter(
            dup_line_frac=0.287,
            dup_para_frac=0,
            dup_line_char_frac=0,
            dup_para_char_frac=0,
            top_n_grams=((2, 0.256), (3, 0.201), (4, 0.171)),
            dup_n_grams=((5, 0.198), (6, 0.182), (7, 0.167), (8, 0.154), (9, 0.14), (10, 0.127)),
            language=language,
        ),
        FineWebQualityFilter(
            line_punct_thr=0.106, short_line_thr=1, char_duplicates_ratio=0.1, new_line_ratio=0.178, language=language
        ),
    ]


def main() -> None:
    language, input_directory, output_directory, *flags = sys.argv[1:]
    language = {"en": "en", "zh": "cmn_Hani"}[language]
    worker_count = len(os.sched_getaffinity(0))
    filtered, signatures, buckets, removals, kept = (
        f"{output_directory}/{name}" for name in ("filtered", "signatures", "buckets", "removals", "kept")
    )

    def run_pipeline(name: str, task_count: int, *steps: object) -> None:
        logs = str(Path(output_directory, "logs", name))
        workers = min(worker_count, task_count)
        LocalPipelineExecutor(list(steps), task_count, workers, logs, start_method="fork").run()

    filter_steps = [JsonlReader(input_directory), *build_filters(language)]
    if flags:
        run_pipeline("filters", worker_count, *filter_steps, JsonlWriter(kept, compression=None))
        return
    signature_step = MinhashDedupSignature(signatures, language=language)
    run_pipeline("signatures", worker_count, *filter_steps, JsonlWriter(filtered, compression=None), signature_step)
    run_pipeline("buckets", MinhashConfig().num_buckets, MinhashDedupBuckets(signatures, buckets))
    run_pipeline("clusters", 1, MinhashDedupCluster(buckets, removals))
    removal_steps = [JsonlReader(filtered), MinhashDedupFilter(removals), JsonlWriter(kept, compression=None)]
    run_pipeline("removals", worker_count, *removal_steps)


if __name__ == "__main__":
    main()
