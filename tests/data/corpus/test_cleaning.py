"""Tests cleaning through the prepare stage."""

import json
import random

import pytest

from bertmill.cli.main import main
from bertmill.data.corpus import deduplication
from bertmill.data.corpus.cleaning import cleaner
from bertmill.data.corpus.cleaning.funnel import read_funnels
from bertmill.data.corpus.shards import SPLITS, list_shard_paths
from bertmill.pipeline.data_stages import DataStages, PrepareStage
from bertmill.runtime.errors import UserError
from bertmill.storage.executor import SPLIT_PASS, ArrayTask
from support.corpus_data import read_shard, write_json_lines
from support.web_data import generate_line, generate_pages, write_wet_file

PAGES = generate_pages(20)
FOOTER = "This site uses cookies, and all of its rights are reserved."
MENU = "Home\nLog in\nContact"


def read_documents(directory):
    return sorted(text for split in SPLITS for path in list_shard_paths(directory, split) for text in read_shard(path))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def edit_page(page):
    return page[:40] + page[50:]


@pytest.fixture
def prepare_texts(make_pipeline, tmp_path):
    def write_and_prepare(texts, *overrides):
        path = write_json_lines(tmp_path / "texts.jsonl", texts)
        return make_pipeline(f"corpus.path={path}", *overrides).data.build_shards()

    return write_and_prepare


@pytest.fixture
def crawl_override(tmp_path):
    pages = [f"{page}\n{FOOTER}" for page in generate_pages(30) + generate_pages(30, is_chinese=True)]
    texts = [*pages, MENU, *pages[:5], *map(edit_page, pages[25:35])]
    random.Random(0).shuffle(texts)
    return f"corpus.path={write_wet_file(tmp_path / 'crawl.wet', texts)}"


@pytest.mark.parametrize("is_chinese", [False, True])
def test_minhash_keeps_first_copy_only_if_requested(prepare_texts, is_chinese):
    pages = generate_pages(40, is_chinese=is_chinese)
    texts = [*pages, *map(edit_page, pages), pages[0]]
    directory = prepare_texts(texts, "corpus.deduplication=minhash")
    assert read_documents(directory) == sorted(pages)
    assert read_funnels(directory)[0].dropped_counts == {"duplicate_documents": 1, "near_duplicate_documents": 40}
    assert len(read_documents(prepare_texts(texts))) == 80


def test_minhash_keeps_pages_that_share_only_a_template(prepare_texts):
    """Their similarity is about 0.45, so most of them share a band with some other."""
    rng = random.Random(0)
    template = " ".join(generate_line(rng)[:-1] for _ in range(2))
    texts = [f"{template} {generate_line(rng)}" for _ in range(300)]
    unverified = prepare_texts(texts, "corpus.deduplication=minhash", "corpus.thresholds=min_similarity=0")
    assert read_funnels(unverified)[0].kept_count < 250
    assert read_funnels(prepare_texts(texts, "corpus.deduplication=minhash"))[0].kept_count > 295


def test_default_cleans_web_pages_and_prefers_curated_copies(make_pipeline, tmp_path):
    curated_texts = [*PAGES[:10], edit_page(PAGES[0]), "Index\nSearch"]
    curated_path = write_json_lines(tmp_path / "curated.jsonl", curated_texts)
    web_path = write_wet_file(tmp_path / "crawl.wet", [MENU, PAGES[1], edit_page(PAGES[2]), *PAGES[10:]])
    directory = make_pipeline(f"corpus.path=[{web_path},{curated_path}]").data.build_shards()
    web_funnel, curated_funnel = read_funnels(directory)
    assert (web_funnel.kept_count, curated_funnel.kept_count) == (10, 12)
    assert (
        web_funnel.dropped_counts["duplicate_documents"] == web_funnel.dropped_counts["near_duplicate_documents"] == 1
    )
    assert {*PAGES[1:], "Index\nSearch"} <= set(read_documents(directory))


def test_default_cleans_only_web_files_of_one_read_task(make_pipeline, tmp_path):
    (tmp_path / "mixed").mkdir()
    write_json_lines(tmp_path / "mixed/a.jsonl", [*PAGES[:5], "First note."])
    write_wet_file(tmp_path / "mixed/b.wet", [MENU, *PAGES[5:], "Last page."])
    write_json_lines(tmp_path / "mixed/c.jsonl", ["Second note."])
    directory = make_pipeline(f"corpus.path={tmp_path}/mixed").data.build_shards()
    assert read_documents(directory) == sorted([*PAGES, "First note.", "Second note."])


def test_curated_option_cleans_nothing(make_pipeline, crawl_override):
    directory = make_pipeline(crawl_override, "corpus=curated").data.build_shards()
    assert MENU in read_documents(directory)
    assert not read_funnels(directory)


def test_repeated_lines_are_counted_once_per_distinct_document(prepare_texts):
    texts = [f"{page}\n{FOOTER}\n“Yes.”" for page in PAGES[:7]]
    texts += [f"{page}\nSix times.\nSix times." for page in PAGES[7:13]]
    texts += [f"{PAGES[13]}\nCopy {index}." for index in range(9)] + [FOOTER, PAGES[14], f"{FOOTER}\n{PAGES[14]}"]
    directory = prepare_texts(texts, "corpus.filters=repeated_lines", "corpus.deduplication=minhash")
    text = "\n".join(read_documents(directory))
    assert FOOTER not in text
    assert all(page in text for page in [*PAGES[:15], "“Yes.”", "Six times."])
    [funnel] = read_funnels(directory)
    assert funnel.kept_count == len(read_documents(directory)) == 15
    assert funnel.dropped_counts["documents_of_only_repeated_lines"] == 1


def test_documents_that_become_equal_are_counted_as_duplicates(prepare_texts):
    texts = [PAGES[0], *(f"{page}\n{FOOTER}" for page in PAGES)]
    directory = prepare_texts(texts, "corpus.filters=repeated_lines")
    assert read_documents(directory) == sorted(PAGES)
    assert read_funnels(directory)[0].dropped_counts["duplicate_documents"] == 1


def test_decontamination_skips_training_files_and_follows_edits(prepare_texts, tmp_path):
    task_directory = tmp_path / "task"
    task_directory.mkdir()
    (task_directory / "train.txt").write_text(PAGES[0])
    for page_index in (1, 2):
        (task_directory / "dev.txt").write_text(PAGES[page_index].split("\n")[3])
        directory = prepare_texts(PAGES, f"corpus.decontaminate={task_directory}")
        assert set(PAGES) - set(read_documents(directory)) == {PAGES[page_index]}


def test_source_without_remaining_text_is_error_that_names_reason(prepare_texts):
    with pytest.raises(UserError, match=r"left 0 of the 20 documents of texts.*20 documents_below_min_words"):
        prepare_texts(PAGES, "corpus=web", "corpus.thresholds=[min_words=1000]")


def test_manifest_accounts_for_every_document(make_pipeline, crawl_override):
    counts = json.loads((make_pipeline(crawl_override).data.build_shards() / "manifest.json").read_text())["counts"]
    assert counts["train"]["documents"] + counts["validation"]["documents"] == 60
    dropped_count = sum(count for reason, count in counts["dropped"].items() if not reason.startswith("lines"))
    assert counts["documents_read"] == 60 + dropped_count == 76
    assert counts["dropped"]["lines_repeated_across_documents"] == 60


@pytest.mark.parametrize("has_cleaning_arrays", [True, False])
def test_job_arrays_and_buckets_do_not_change_output(
    make_pipeline, crawl_override, tmp_path, monkeypatch, has_cleaning_arrays
):
    expected_files = read_files(make_pipeline(crawl_override).data.build_shards())
    monkeypatch.setattr(cleaner, "_MAX_JOB_DOCUMENTS", 20)
    monkeypatch.setattr(deduplication, "_BUCKET_BYTES", 2000)
    config = make_pipeline(crawl_override, f"workdir={tmp_path}/other").config
    pass_names = PrepareStage(DataStages(config)).array_passes
    assert pass_names == ("reading", "filtering", "trimming", "splitting")
    for pass_name in pass_names if has_cleaning_arrays else [SPLIT_PASS]:
        for task_index in (1, 0):
            DataStages(config, ArrayTask(pass_name, task_index, 2)).run_array_task("prepare")
    assert read_files(DataStages(config).build_shards()) == expected_files


def test_inspect_shows_funnel_with_samples_as_plain_text(tiny_overrides, tmp_path, capsys):
    path = write_json_lines(tmp_path / "pages.jsonl", [*PAGES, "[red]Log\x1b[2J in[/red]\nHome", PAGES[0]])
    main(["inspect", *tiny_overrides, f"corpus.path={path}", "corpus.filters=gopher_quality"])
    output = capsys.readouterr().out
    assert "Cleaning kept 20 of 22 documents of pages" in output
    assert "1 documents below min_words (4.5%), 21 remain" in output
    assert "[4 < 50] [red]Log [2J in[/red] ⏎ Home" in output
    assert "1 duplicate documents (4.5%), 20 remain" in output


def test_threshold_of_disabled_step_is_error(prepare_texts):
    with pytest.raises(UserError, match="min_words belongs to a step that does not apply"):
        prepare_texts(PAGES, "corpus.filters=repeated_lines", "corpus.thresholds=min_words=20")


def test_saved_website_is_cleaned_without_its_assets_whatever_the_layout(make_pipeline, tmp_path):
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    (site_directory / "app.min.js").write_text("function add(a, b) { return a + b; }")
    (site_directory / "style.css").write_text("body { margin: 0; }")
    write_wet_file(site_directory / "crawl.wet", [MENU, *PAGES[1:]])
    (site_directory / "index.html").write_text("<p>" + PAGES[0].replace("\n", "</p><p>") + "</p>")
    directory = make_pipeline(f"corpus.path={site_directory}", "corpus.layout=wrapped").data.build_shards()
    assert read_documents(directory) == sorted(PAGES)


def test_decontamination_warns_if_most_texts_are_too_short(prepare_texts, tmp_path, caplog):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/strain_test.csv").write_text(f'title,label\nGood.,1\nBad.,0\n"{PAGES[0]}",1\n')
    directory = prepare_texts(PAGES, f"corpus.decontaminate={tmp_path}/task")
    assert read_documents(directory) == sorted(PAGES[1:])
    assert any("1 of 3 records" in record.message and record.levelname == "WARNING" for record in caplog.records)
