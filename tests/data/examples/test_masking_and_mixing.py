"""Tests of whole-word masking, span masking, the mask rate schedule and the data mix."""

import numpy as np
import pytest

from bertmill.data.examples import sampler
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.data.examples.word_boundaries import find_word_starts, read_dictionary
from bertmill.data.vocab.trainers import train_vocabulary
from bertmill.data.vocab.vocabulary import Vocabulary
from support.corpus_data import write_corpus, write_json_lines


def collate_train_examples(pipeline, example_count=6000, step=1):
    """Collate `example_count` examples, starting with those of `step`, and check their target count.

    Return the vocabulary, the batch, its target mask, and its token ids before masking.
    """
    dataset = pipeline.data.build_dataset()
    stream, step_indices = dataset.get_train_batch(step)
    example_indices = range(step_indices.start, step_indices.start + example_count)
    batch = stream.collate_examples(example_indices)
    is_target = batch.labels != IGNORE_INDEX
    assert stream.count_targets(example_indices).token_targets == is_target.sum()
    original_ids = np.where(is_target, batch.labels, batch.input_ids)
    return dataset.vocabulary, batch, is_target, original_ids


@pytest.mark.parametrize("masking", ["word", "span"])
@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_word_and_span_masking_mask_whole_words_at_configured_rate(make_continued_pipeline, masking, kind):
    pipeline = make_continued_pipeline(
        f"objective.masking={masking}", f"vocab={kind}", "vocab.size=170", "examples.seq_len=128"
    )
    vocabulary, batch, is_target, original_ids = collate_train_examples(pipeline)
    is_maskable = vocabulary.is_maskable[original_ids]
    continuation_indices = np.flatnonzero(~vocabulary.find_word_starts(original_ids) & is_maskable)
    continuation_indices = continuation_indices[is_maskable[continuation_indices - 1]]
    is_mask_token = batch.input_ids == vocabulary.mask_token_id
    assert len(continuation_indices) > 0.05 * len(original_ids)
    assert (is_target[continuation_indices] == is_target[continuation_indices - 1]).all()
    assert (is_mask_token[continuation_indices] == is_mask_token[continuation_indices - 1]).all()
    assert is_target.sum() / is_maskable.sum() == pytest.approx(0.15, abs=0.003)
    assert is_mask_token.sum() / is_target.sum() == pytest.approx(0.8, abs=0.01)
    example_offsets = np.cumsum(batch.lengths) - batch.lengths
    assert np.add.reduceat(is_target, example_offsets).min() >= 1
    span_count = (is_target[1:] & ~is_target[:-1]).sum()
    mean_span_length = is_target.sum() / span_count
    assert (mean_span_length > 3) == (masking == "span")


def test_find_word_starts_segments_chinese_and_applies_user_dictionary(tmp_path):
    text = "我们喜欢bertmill和青龙磨坊\n中国人民"
    vocabulary = Vocabulary(train_vocabulary("char", [text], 200, lowercase=True))
    shard = vocabulary.cached_tokenizer.encode([text])
    (tmp_path / "words.txt").write_text("青龙磨坊 3 n\r\n\r\n", "utf-8-sig")

    def segment_words(dictionary):
        word_offsets = np.flatnonzero(find_word_starts(shard, vocabulary, dictionary))
        words = np.split(shard.tokens, word_offsets[1:])
        return ["".join(vocabulary.tokens[token_id][-1] for token_id in word) for word in words]

    assert segment_words(()) == ["我们", "喜欢", "bertmill", "和", "青龙", "磨坊", "中国", "人民"]
    assert "青龙磨坊" in segment_words(read_dictionary(tmp_path / "words.txt"))


def test_word_masking_enables_segmentation_and_masks_whole_chinese_words(make_pipeline, tmp_path):
    corpus_path = write_json_lines(tmp_path / "zh.jsonl", [f"{index}我们喜欢面包。" * 9 for index in range(60)])
    assert "words" not in make_pipeline(f"corpus.path={corpus_path}").data.artifacts
    pipeline = make_pipeline(f"corpus.path={corpus_path}", "objective.masking=word")
    vocabulary, _, is_target, original_ids = collate_train_examples(pipeline, example_count=500)
    for word in ("我们", "喜欢", "面包"):
        is_first_character = original_ids[:-1] == vocabulary.tokens.index(word[0])
        word_offsets = np.flatnonzero(is_first_character & vocabulary.is_maskable[original_ids[1:]])
        assert (is_target[word_offsets] == is_target[word_offsets + 1]).all()
        assert 0.1 < is_target[word_offsets].mean() < 0.2


def test_masking_follows_rate_schedule_and_replacement_fractions(make_pipeline):
    pipeline = make_pipeline(
        "objective.mask_rate=0.4",
        "objective.final_mask_rate=0.2",
        "objective.masked_share=0.5",
        "objective.replaced_share=0",
        "train.steps=3",
        "train.batch_size=2000",
    )
    for step, expected_rate in enumerate([0.4, 0.3, 0.2], start=1):
        vocabulary, batch, is_target, original_ids = collate_train_examples(pipeline, example_count=2000, step=step)
        mask_rate = is_target.sum() / vocabulary.is_maskable[original_ids].sum()
        assert mask_rate == pytest.approx(expected_rate, abs=0.003)
        changed_count = (batch.input_ids != original_ids).sum()
        assert changed_count == (batch.input_ids == vocabulary.mask_token_id).sum()
        assert changed_count / is_target.sum() == pytest.approx(0.5, abs=0.015)


@pytest.fixture
def bilingual_corpus_override(tmp_path):
    english_path = write_corpus(tmp_path / "en.jsonl", count=600, chinese_fraction=0)
    chinese_path = write_corpus(tmp_path / "中文.jsonl", count=200, chinese_fraction=1)
    return f"corpus.path=[{english_path},{chinese_path}]"


def detect_chinese_examples(dataset, stream, example_indices):
    # The remainder of a sentence that was split across windows may be only its period.
    is_chinese_token = dataset.vocabulary.match_tokens("[一-鿿。]")
    is_chinese = []
    for example in stream.collate_examples(example_indices).iter_examples():
        labels = np.array(example["labels"])
        original_ids = np.where(labels == IGNORE_INDEX, example["input_ids"], labels)
        is_chinese.append(is_chinese_token[original_ids].any())
    return np.array(is_chinese)


def test_source_weights_hold_in_every_batch(make_pipeline, bilingual_corpus_override):
    pipeline = make_pipeline(bilingual_corpus_override, "corpus.weights=[1,3]", "train.batch_size=40")
    dataset = pipeline.data.build_dataset()
    assert dataset.directories == make_pipeline(bilingual_corpus_override).data.build_dataset().directories
    for step in (1, 2, 10**6):
        stream, example_indices = dataset.get_train_batch(step)
        assert detect_chinese_examples(dataset, stream, example_indices).sum() == 30
        batched_examples = list(stream.collate_examples(example_indices).iter_examples())
        single_batches = [stream.collate_examples(range(index, index + 1)) for index in example_indices]
        assert batched_examples == [next(batch.iter_examples()) for batch in single_batches]


def test_shuffling_mixes_sorted_corpus_in_every_batch(make_pipeline, bilingual_corpus_override, monkeypatch):
    monkeypatch.setattr(sampler, "SHUFFLE_BUFFER_SIZE", 512)
    dataset = make_pipeline(bilingual_corpus_override, "train.batch_size=100").data.build_dataset()
    fractions = [detect_chinese_examples(dataset, *dataset.get_train_batch(step)).mean() for step in range(1, 30)]
    assert min(fractions) > 0.15
    assert max(fractions) < 0.5


def test_validation_loss_is_reported_per_source(make_pipeline, bilingual_corpus_override):
    pipeline = make_pipeline(bilingual_corpus_override, "corpus.weights=[1,0]", "train.steps=60")
    model_card = (pipeline.export() / "README.md").read_text()
    final_metrics = pipeline.run.read_metrics()[-1]
    assert final_metrics["val/mlm_loss/en"] < final_metrics["val/mlm_loss/中文"] - 0.5
    assert "`en` (local), weight 1; `中文` (local), weight 0" in model_card
