"""A synthetic token store of many shards, whose contents do not depend on the corpus and vocabulary stages."""

import numpy as np
import pytest
from tokenizers import normalizers

from bertmill.config.loading import load_configs
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.data.examples.windows import find_windows
from bertmill.data.vocab.cached_tokenizer import TokenizedShard
from bertmill.data.vocab.template import BERT_TEMPLATE
from bertmill.data.vocab.tokenizer import build_bert_tokenizer, save_tokenizer
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.hashing import sample_integers, sample_uniform
from bertmill.storage.atomic import MANIFEST, write_json

SEQ_LEN = 24
TEXT_TOKENS = [*"abcdefgh", "##x", "##y", "##z", "中", "."]
# The source and the token count of each shard. Sources 0 and 1 each exceed one shuffle buffer, source 2 has fewer
# examples than a batch, and one shard is empty.
SHARDS = {
    "train": [*[(0, 60_001)] * 20, (0, 0), (0, 35), *[(1, 110_003)] * 10, (2, 300)],
    "validation": [(0, 3000), (1, 2000)],
}


def generate_shard(vocabulary, token_count, seed):
    positions = np.arange(token_count)
    token_ids = np.append(vocabulary.maskable_token_ids, vocabulary.unk_token_id).astype(np.uint16)
    random_values = sample_uniform(seed, 1, positions) * (positions > 0)
    return TokenizedShard(
        tokens=token_ids[sample_integers(len(token_ids), seed, 0, positions)],
        sentences=np.append(positions[random_values < 1 / 6], token_count),
        documents=np.append(positions[random_values < 1 / 100], token_count),
    )


@pytest.fixture(scope="session")
def synthetic_directories(tmp_path_factory):
    """Return the data directories, with an index of sentence pairs as `examples` and one without as `unpaired`."""
    directories = {name: tmp_path_factory.mktemp(name) for name in ("vocab", "tokens", "words", "examples", "unpaired")}
    tokenizer = build_bert_tokenizer([*BERT_TEMPLATE.special_tokens, *TEXT_TOKENS], normalizers.BertNormalizer())
    save_tokenizer(tokenizer, directories["vocab"])
    vocabulary = Vocabulary(tokenizer)
    counts = {"examples": {}, "unpaired": {}}
    for split_name, shards in SHARDS.items():
        for index_counts in counts.values():
            index_counts[split_name] = {"shard_sources": [source for source, _ in shards], "examples_by_shard": []}
        for shard_index, (_, token_count) in enumerate(shards):
            shard = generate_shard(vocabulary, token_count, seed=shard_index)
            arrays = {
                ("tokens", "tokens"): shard.tokens,
                ("words", "word_starts"): np.packbits(vocabulary.find_word_starts(shard.tokens)),
            }
            for index_name, index_counts in counts.items():
                windows = find_windows(shard, vocabulary, SEQ_LEN, index_name == "examples", 0.1, seed=shard_index)
                arrays[index_name, "windows"] = windows
                index_counts[split_name]["examples_by_shard"].append(len(windows))
            for (name, array_name), array in arrays.items():
                (directories[name] / split_name).mkdir(exist_ok=True)
                np.save(directories[name] / split_name / f"{shard_index:06d}.{array_name}.npy", array)
    for index_name, index_counts in counts.items():
        write_json(directories[index_name] / MANIFEST, {"settings": {"seq_len": SEQ_LEN}, "counts": index_counts})
    return directories


@pytest.fixture
def make_synthetic_dataset(synthetic_directories):
    """Return a function that opens the synthetic store with the given overrides."""

    def open_dataset(*overrides):
        base_overrides = ["corpus.path=[/a,/b,/c]", "seed=0", "train.steps=1000", "train.batch_size=256"]
        base_overrides += ["train.eval_examples=300", "examples.long_share=0"]
        [config] = load_configs([*base_overrides, *overrides])
        directories = dict(synthetic_directories)
        if not config.objective.uses_sentence_pairs:
            directories["examples"] = directories["unpaired"]
        if config.objective.masking == "token":
            del directories["words"]
        return PretrainingDataset(directories, config)

    return open_dataset
