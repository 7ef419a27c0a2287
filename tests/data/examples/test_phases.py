import pytest

from support.corpus_data import write_corpus


@pytest.fixture
def list_examples(make_pipeline, corpus, tmp_path):
    """Return a function that lists the unmasked examples of every step, for a corpus of two sources."""
    other_corpus = write_corpus(tmp_path / "other.jsonl", seed=1)

    def list_run_examples(*overrides):
        dataset = make_pipeline(f"corpus.path=[{corpus},{other_corpus}]", *overrides).data.build_dataset()
        batches = map(dataset.get_train_batch, range(1, dataset.config.train.steps + 1))
        return [
            tuple(stream.get_unmasked_tokens(range(index, index + 1)))
            for stream, indices in batches
            for index in indices
        ]

    return list_run_examples


def test_long_share_equals_two_phases(make_pipeline):
    datasets = [
        make_pipeline("objective.final_mask_rate=0.4", *overrides).data.build_dataset()
        for overrides in (
            ["examples.long_share=0.3", "examples.long_seq_len=64"],
            ["phases=[{},{share:0.3,seq_len:64}]"],
        )
    ]
    for step in range(1, 13):
        batches = (dataset.get_train_batch(step) for dataset in datasets)
        first, second = (list(stream.collate_examples(indices).iter_examples()) for stream, indices in batches)
        assert first == second


def test_batch_size_does_not_change_example_order(list_examples):
    examples = list_examples("corpus.weights=[1,2]", "phases=[{steps:8,initial_batch_share:0.2},{batch_size:5}]")
    assert len(examples) == 2 + 3 + 3 + 4 + 5 + 6 + 7 + 8 + 4 * 5
    assert examples == list_examples("corpus.weights=[1,2]")[: len(examples)]


def test_source_continues_across_mixes_and_lengths(list_examples):
    first_source_examples = list_examples("corpus.weights=[1,0]")
    entries = "{steps:2,weights:[1,0]},{steps:2,weights:[1,1]},{steps:2,weights:[0,1]},{steps:1,seq_len:64}"
    examples = list_examples(f"phases=[{entries},{{seq_len:48,weights:[1,0]}}]")
    assert len(set(examples)) == len(examples)
    assert [example for example in examples if example in first_source_examples] == first_source_examples[: 16 + 8 + 40]


def test_phase_changes_masking(make_pipeline):
    dataset = make_pipeline(
        "phases=[{steps:6},{masking:span,mask_rate:0.5}]", "train.batch_size=32"
    ).data.build_dataset()
    mask_rates = []
    for step in (6, 7):
        stream, example_indices = dataset.get_train_batch(step)
        counts = stream.count_targets(example_indices)
        mask_rates.append(counts.token_targets / counts.tokens)
    assert mask_rates == pytest.approx([0.14, 0.46], abs=0.04)
