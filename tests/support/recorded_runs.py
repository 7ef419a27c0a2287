"""Creates run records without training, for tests of the data that later runs derive from them."""

from support.corpus_samples import read_documents


def record_run(pipeline):
    """Build the data of `pipeline`, write its run.json and an empty checkpoint, and return `pipeline`."""
    pipeline.run.create_record(pipeline.config, pipeline.data.build_dataset().directories, pipeline.config.train.steps)
    pipeline.run.get_checkpoint_directory(1).mkdir(parents=True)
    return pipeline


def read_sentences(pipeline, split):
    return set("\n".join(read_documents(pipeline.data.build_shards(), [split])).split("\n"))


def read_files(directory):
    """Return the contents of each file under `directory`, by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
