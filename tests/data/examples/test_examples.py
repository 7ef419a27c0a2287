"""Tests of windows, shuffling, sentence pairs and token-level masking."""

import re
from collections import Counter
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers

from bertmill.data.examples import sampler
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX, IS_NEXT, NOT_NEXT
from bertmill.data.examples.store import memory_map_array
from bertmill.data.examples.windows import find_windows
from bertmill.data.vocab.template import BERT_TEMPLATE
from bertmill.data.vocab.tokenizer import build_bert_tokenizer
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.errors import UserError
from support.corpus_data import generate_documents, write_corpus, write_json_lines

TINY_TOKENS = [*BERT_TEMPLATE.special_tokens, "a", "##b", "."]
TINY_VOCABULARY = Vocabulary(build_bert_tokenizer(TINY_TOKENS, normalizers.BertNormalizer()))
SENTENCES = st.lists(st.sampled_from(["a", "abb", ".", "z"]), min_size=1, max_size=30).map(" ".join)
DOCUMENTS = st.lists(SENTENCES, min_size=1, max_size=6).map("\n".join)


def restore_token_ids(example):
    """Return the token ids of `example` before masking."""
    inputs_and_labels = zip(example["input_ids"], example["labels"], strict=True)
    return [input_id if label == IGNORE_INDEX else label for input_id, label in inputs_and_labels]


def split_segments(example):
    """Return the unmasked token ids of segments A and B of `example`, without special tokens."""
    token_ids = restore_token_ids(example)
    segment_b_start = example["token_type_ids"].count(0)
    return token_ids[1 : segment_b_start - 1], token_ids[segment_b_start:-1]


def list_examples(stream, example_indices):
    return list(stream.collate_examples(example_indices).iter_examples())


def list_epoch_examples(dataset, epoch=0):
    stream, _ = dataset.get_train_batch(1)
    start = epoch * stream.example_count
    return list_examples(stream, range(start, start + stream.example_count))


@pytest.fixture
def dataset(make_pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "SHUFFLE_BUFFER_SIZE", 1500)
    corpus_path = write_corpus(tmp_path / "large.jsonl", count=900)
    return make_pipeline(f"corpus.path={corpus_path}", "vocab.size=3000", "examples.seq_len=64").data.build_dataset()


@given(st.lists(DOCUMENTS, min_size=1, max_size=4), st.integers(8, 40), st.booleans(), st.integers(0, 9))
def test_find_windows_partitions_documents(documents, seq_len, uses_sentence_pairs, seed):
    shard = TINY_VOCABULARY.cached_tokenizer.encode(documents)
    windows = find_windows(shard, TINY_VOCABULARY, seq_len, uses_sentence_pairs, short_seq_probability=0.3, seed=seed)
    starts = windows["start"]
    segment_a_lengths, segment_b_lengths = windows["length"].T
    text_lengths = segment_a_lengths + segment_b_lengths
    is_pair = segment_b_lengths > 0
    assert [*starts, len(shard.tokens)] == [0, *(starts + text_lengths)]
    assert set(shard.documents[:-1]) <= set(starts)
    assert (segment_a_lengths > 0).all()
    assert (text_lengths + np.where(is_pair, 3, 2) <= seq_len).all()
    assert set((starts + segment_a_lengths)[is_pair]) <= set(shard.sentences)
    assert uses_sentence_pairs or not is_pair.any()
    assert TINY_VOCABULARY.tokens.index("##b") not in shard.tokens[starts]
    assert windows["ordinary"].sum() == (shard.tokens != TINY_VOCABULARY.unk_token_id).sum()


@given(st.integers(1, 400_000), st.integers(0, 99))
def test_shuffle_buffers_contain_every_window_once(window_count, seed):
    buffers = sampler.ShuffleBuffers(window_count)
    position = 0
    window_indices = []
    for buffer_index in range(buffers.buffer_count):
        block_starts, block_stops = buffers.sample_blocks(buffer_index, seed)
        buffer_size = (block_stops - block_starts).sum()
        assert buffers.locate_example(position) == (buffer_index, 0)
        assert buffers.locate_example(position + buffer_size - 1) == (buffer_index, buffer_size - 1)
        position += buffer_size
        window_indices += map(np.arange, block_starts, block_stops)
    assert np.array_equal(np.sort(np.concatenate(window_indices)), np.arange(window_count))


def test_examples_follow_bert_input_template(dataset):
    vocabulary = dataset.vocabulary
    examples = list_epoch_examples(dataset)
    for example in examples:
        segment_a, segment_b = split_segments(example)
        expected = [vocabulary.cls_token_id, *segment_a, vocabulary.sep_token_id]
        if segment_b:
            expected += [*segment_b, vocabulary.sep_token_id]
        assert restore_token_ids(example) == expected
        assert example["token_type_ids"] == sorted(example["token_type_ids"])
        assert vocabulary.sep_token_id not in segment_a + segment_b
        assert segment_b or example["next_sentence_label"] == IGNORE_INDEX
    assert max(len(example["input_ids"]) for example in examples) == 64
    assert any(not split_segments(example)[1] for example in examples)


def test_epochs_contain_every_token_once_with_different_masks(dataset):
    expected_frequencies = Counter(memory_map_array(dataset.directories["tokens"], "train", 0, "tokens").tolist())
    labels_by_epoch = []
    for epoch in (0, 1):
        frequencies = Counter()
        labels_by_segment = {}
        for example in list_epoch_examples(dataset, epoch):
            segment_a, segment_b = split_segments(example)
            frequencies.update(segment_a + segment_b)
            labels_by_segment[tuple(segment_a)] = example["labels"][:20]
        assert frequencies == expected_frequencies
        labels_by_epoch.append(labels_by_segment)
    first_labels, second_labels = labels_by_epoch
    assert np.mean([first_labels[segment] == second_labels[segment] for segment in first_labels]) < 0.05


def test_next_sentence_labels_are_correct_and_balanced(dataset):
    def parse_sentence_ids(token_ids):
        """Return the document index and the sentence index that each generated sentence contains."""
        text = " ".join(dataset.vocabulary.tokens[token_id] for token_id in token_ids).replace(" ##", "")
        matches = re.findall(r"(?:doc|文) (\d+) (?:line|句) (\d+)", text)
        return [(int(document_index), int(sentence_index)) for document_index, sentence_index in matches]

    label_counts = Counter()
    for example in list_epoch_examples(dataset):
        segment_a_sentences, segment_b_sentences = map(parse_sentence_ids, split_segments(example))
        if not segment_a_sentences or not segment_b_sentences:
            continue
        label_counts[example["next_sentence_label"]] += 1
        document_index, sentence_index = segment_a_sentences[-1]
        if example["next_sentence_label"] == NOT_NEXT:
            assert segment_b_sentences[0][0] != document_index
        else:
            assert segment_b_sentences[0] == (document_index, sentence_index + 1)
    assert label_counts[NOT_NEXT] == pytest.approx(label_counts[IS_NEXT], rel=0.02)
    assert label_counts[IGNORE_INDEX] < 0.1 * label_counts.total()


def test_token_masking_matches_bert_rates_and_batch_counts(dataset):
    stream, _ = dataset.get_train_batch(1)
    vocabulary = dataset.vocabulary
    batch = stream.collate_examples(range(20_000))
    is_target = batch.labels != IGNORE_INDEX
    target_labels = batch.labels[is_target]
    target_inputs = batch.input_ids[is_target]
    is_maskable = vocabulary.is_maskable[np.where(is_target, batch.labels, batch.input_ids)]
    assert is_target.sum() / is_maskable.sum() == pytest.approx(0.15, abs=0.001)
    assert (target_inputs == vocabulary.mask_token_id).mean() == pytest.approx(0.8, abs=0.005)
    assert (target_inputs == target_labels).mean() == pytest.approx(0.1, abs=0.005)
    assert vocabulary.is_maskable[target_labels].all()
    assert vocabulary.is_maskable[target_inputs[target_inputs != vocabulary.mask_token_id]].all()
    example_offsets = np.cumsum(batch.lengths) - batch.lengths
    assert np.add.reduceat(is_target, example_offsets).min() >= 1

    counts = stream.count_targets(range(20_000))
    assert counts.tokens == len(is_target)
    assert counts.token_targets == is_target.sum()
    assert counts.nsp_targets == (batch.next_sentence_labels != IGNORE_INDEX).sum()


def test_example_depends_only_on_its_index(dataset):
    stream, _ = dataset.get_train_batch(1)
    for start in (0, stream.example_count - 20, 10**12):
        example_indices = range(start, start + 40)
        batched_examples = list_examples(stream, example_indices)
        single_examples = [list_examples(stream, range(index, index + 1))[0] for index in reversed(example_indices)]
        assert batched_examples[::-1] == single_examples


def test_seed_changes_training_examples_but_not_validation_examples(make_pipeline):
    default_dataset = make_pipeline().data.build_dataset()
    reseeded_dataset = make_pipeline("seed=1").data.build_dataset()
    assert default_dataset.directories == reseeded_dataset.directories
    default_validation_examples = list_examples(*default_dataset.get_validation_batch())
    assert default_validation_examples == list_examples(*reseeded_dataset.get_validation_batch())
    assert list_examples(*default_dataset.get_train_batch(1)) != list_examples(*reseeded_dataset.get_train_batch(1))


def test_short_share_reduces_mean_example_length(make_pipeline):
    def compute_mean_length(short_seq_probability):
        dataset = make_pipeline(f"examples.short_share={short_seq_probability}").data.build_dataset()
        return np.mean([len(example["labels"]) for example in list_epoch_examples(dataset)])

    assert compute_mean_length(1) < 0.9 * compute_mean_length(0)


def test_long_share_applies_long_seq_len_to_final_steps(make_pipeline):
    pipeline = make_pipeline("train.steps=10", "examples.long_share=0.2", "examples.long_seq_len=64")
    dataset = pipeline.data.build_dataset()
    assert [dataset.get_train_batch(step)[0].seq_len for step in range(1, 11)] == [48] * 8 + [64] * 2


def test_single_document_corpus_yields_both_next_sentence_labels(make_pipeline, tmp_path):
    document = " ".join(chain.from_iterable(generate_documents()))
    corpus_path = write_json_lines(tmp_path / "one.jsonl", [document])
    dataset = make_pipeline(f"corpus.path={corpus_path}").data.build_dataset()
    label_counts = Counter(example["next_sentence_label"] for example in list_epoch_examples(dataset))
    assert min(label_counts[NOT_NEXT], label_counts[IS_NEXT]) > 0.3 * label_counts.total()


def test_corpus_without_sentence_pairs_requires_mlm_objective(make_pipeline, tmp_path):
    documents = [sentences[0] for sentences in generate_documents()]
    corpus_path = write_json_lines(tmp_path / "single_sentences.jsonl", documents)
    with pytest.raises(UserError, match="objective=mlm"):
        make_pipeline(f"corpus.path={corpus_path}").data.build_examples()
    dataset = make_pipeline(f"corpus.path={corpus_path}", "objective=mlm").data.build_dataset()
    assert len(list_epoch_examples(dataset)) > 100


def test_next_sentence_label_is_not_predictable_from_surface_features(make_continued_pipeline, real_data):
    from sklearn.ensemble import HistGradientBoostingClassifier

    sources = ",".join(f"{real_data}/corpora/{language}-wikipedia/wiki_0*" for language in ("en", "zh"))
    pipeline = make_continued_pipeline(f"corpus.path=[{sources}]", "examples.seq_len=128", "corpus.validation_share=0")
    dataset = pipeline.data.build_dataset()
    is_han = dataset.vocabulary.match_tokens("[一-鿿]")
    is_final_punctuation = dataset.vocabulary.match_tokens('[.!?。！？”"]')

    def extract_features(example):
        values = []
        for segment in split_segments(example):
            values += [len(segment), is_han[segment].mean() > 0.5, is_final_punctuation[segment[-1]]]
        return values

    examples = [example for example in list_epoch_examples(dataset) if example["next_sentence_label"] != IGNORE_INDEX]
    features = [extract_features(example) for example in examples]
    labels = [example["next_sentence_label"] for example in examples]
    assert len(examples) > 40_000
    classifier = HistGradientBoostingClassifier(random_state=0).fit(features[20_000:], labels[20_000:])
    accuracy = classifier.score(features[:20_000], labels[:20_000])
    print(f"gradient boosting accuracy: {accuracy:.4f}")
    assert accuracy < 0.53
