"""The commands and options, from which the parser, the help texts and the completion scripts are built."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

COMPLETION_COMMAND = "completion"
SHELLS = ("bash", "zsh")


@dataclass(frozen=True)
class Command:
    summary: str
    details: str
    settings: dict[str, str]  # Maps a usage, such as "train.steps=N", to its description.
    examples: tuple[str, ...]  # Each omits the program and the command.
    operands: str = "[KEY=VALUE ...]"


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]
    description: str
    argparse_options: dict[str, Any] = field(default_factory=dict)
    command: str | None = None  # The only command that accepts the option. None stands for all that take settings.

    @property
    def takes_value(self) -> bool:
        return self.argparse_options.get("action") != "store_true"

    def applies_to(self, command: str) -> bool:
        if command == COMPLETION_COMMAND:
            return self is CONFIG_DIRECTORY_OPTION
        return self.command in (None, command)


CONFIG_DIRECTORY_OPTION = Option(
    ("-cd", "--config-dir"), "extra configs, as DIR/GROUP/NAME.yaml", {"type": Path, "metavar": "DIR"}
)
OPTIONS = (
    Option(("--dry-run",), "print the scripts, and queue nothing", {"action": "store_true"}, "submit"),
    Option(("--delete",), "delete the directories that it marks", {"action": "store_true"}, "clean"),
    Option(
        ("--include",),
        "also mark these directories of finished runs; may be repeated",
        {"action": "append", "default": [], "choices": ["data", "checkpoints", "exports"]},
        "clean",
    ),
    Option(("-m", "--multirun"), "sweep over values given as KEY=A,B", {"action": "store_true"}),
    Option(("-c", "--cfg"), "print the resolved settings, and run nothing", {"choices": ["job"]}),
    CONFIG_DIRECTORY_OPTION,
    Option(("--config",), "start from the settings in a run's config.yaml", {"type": Path, "metavar": "FILE"}),
    Option(("--frozen",), "read all settings from a submission's config.json", {"type": Path, "metavar": "FILE"}),
)

_WORKDIR = {"workdir=PATH": "holds data/ and runs/; the default is ./work"}
_LOCATION = {"name=NAME": "the run's directory is WORKDIR/runs/NAME"} | _WORKDIR
_CORPUS = {"corpus.path=PATH": "a file, directory or glob, or a list: [PATH,PATH]"}
_WEB_CORPUS = {"corpus=web": "filter by language and quality, and remove near-duplicates"}
_MODEL = {"model=NAME": "bert_tiny, bert_mini, bert_base, modern_mini, bilstm, lstm, ..."}
_PRETRAINED = {"model.pretrained=NAME": "a Hub BERT, ModernBERT, RoBERTa, XLM-R or DistilBERT, or a directory"}
_EXTENSION = {"vocab.extend=N": "add N tokens from the corpus to the vocabulary of model.pretrained"}
_BUDGET = {
    "train.steps=N": "or train.tokens, train.epochs or train.hours",
    "train.batch_size=N": "examples per step, over all devices",
    "optim.lr=RATE": "the peak learning rate",
    "train.devices=N": "processes or GPUs per node",
}
_TASK = {
    "task=KIND": "classify, multilabel, regress, tag or qa",
    "task.train=FILE": "the labeled examples; also task.dev and task.test",
}
_RECIPE = {"pipeline=NAME": "a complete recipe, such as fast, adapt, bert_base or bert_vs_lstm"}
COMMON_SETTINGS = _CORPUS | _WEB_CORPUS | _MODEL | _PRETRAINED | _BUDGET | _TASK | _RECIPE | _LOCATION

COMMANDS = {
    "demo": Command(
        "run every stage on a small corpus that needs no download",
        "It pretrains and fine-tunes a tiny model, shows its predictions, and suggests what to try next.",
        {"train.steps=N": "pretraining steps"} | _WORKDIR,
        ("",),
    ),
    "run": Command(
        "run every pending stage",
        "It pretrains and exports a model if a corpus is set, and fine-tunes it if a task is set. Repeat the command "
        "to resume, or give name=RUN alone.",
        COMMON_SETTINGS | _EXTENSION,
        (
            "corpus.path=~/wiki model=bert_mini train.steps=2000",
            "pipeline=adapt model.pretrained=FacebookAI/roberta-base corpus.path=~/notes task.train=reviews.csv",
        ),
    ),
    "submit": Command(
        "queue every pending stage as a SLURM job",
        "It takes the settings of `bertmill run`. Each job waits for those that it depends on, and training is "
        "requeued at the time limit.",
        {
            "cluster=NAME": "gpu, cpu, or your own from --config-dir",
            "cluster.account=NAME": "the SLURM account; also cluster.partition",
            "cluster.time=HH:MM:SS": "the time limit of a training job",
            "cluster.gpus=N": "GPUs per node",
            "train.nodes=N": "nodes of a training job",
        }
        | _LOCATION,
        ("corpus.path=~/wiki model=bert_base train.nodes=2 cluster.gpus=4 --dry-run",),
    ),
    "status": Command(
        "show the state of each stage of each run, or of one",
        "RUN is the name or the directory of a run.",
        _WORKDIR,
        ("", "my-run"),
        "[RUN] [KEY=VALUE ...]",
    ),
    "logs": Command(
        "show the log of the current or failed job of a run",
        "RUN is the name or the directory of a submitted run.",
        _WORKDIR,
        ("my-run",),
        "RUN [KEY=VALUE ...]",
    ),
    "cancel": Command(
        "cancel the queued and running jobs of a run",
        "RUN is the name or the directory of a submitted run. `bertmill submit name=RUN` resumes it.",
        _WORKDIR,
        ("my-run",),
        "RUN [KEY=VALUE ...]",
    ),
    "clean": Command(
        "list the size and the users of each directory, and delete unused ones",
        "It deletes nothing without --delete.",
        _WORKDIR,
        ("", "my-run --include checkpoints --delete"),
        "[RUN] [KEY=VALUE ...]",
    ),
    "prepare": Command(
        "convert raw files to deduplicated, sentence-split shards",
        "It detects the format and the encoding of each file, and holds out the validation text.",
        _CORPUS
        | _WEB_CORPUS
        | {
            "corpus.dataset=NAME": "a Hub dataset to stream; also corpus.dataset_config",
            "corpus.text_column=NAME": "the column or the nested field that has the text",
            "corpus.decontaminate=FILE": "drop the documents that contain this task's text",
            "corpus.validation_path=PATH": "your own validation text",
            "workers=N": "worker processes",
        }
        | _WORKDIR,
        ("corpus.path=~/crawl corpus=web",),
    ),
    "vocab": Command(
        "train or import a vocabulary",
        "It prepares the corpus first, if that is pending.",
        _CORPUS
        | {
            "vocab=KIND": "wordpiece, bpe, word or char",
            "vocab.size=N": "the maximum number of tokens",
            "vocab.lowercase=BOOL": "false keeps the case",
            "vocab.pretrained=NAME": "import a Hub model's vocabulary, a tokenizer.json or a vocab.txt",
        }
        | _EXTENSION,
        ("corpus.path=~/wiki vocab=bpe vocab.size=16000",),
    ),
    "examples": Command(
        "tokenize the corpus and index its examples",
        "It runs prepare and vocab first, if they are pending.",
        _CORPUS
        | {
            "examples.seq_len=N": "the maximum tokens per example",
            "objective=NAME": "mlm_nsp indexes sentence pairs; mlm, rtd and causal do not",
            "workers=N": "worker processes",
        },
        ("corpus.path=~/wiki examples.seq_len=256",),
    ),
    "pretrain": Command(
        "train the model, or resume from the latest checkpoint",
        "It runs the data stages first, if they are pending. name=RUN alone resumes a run with its recorded settings.",
        _CORPUS
        | _MODEL
        | _PRETRAINED
        | _EXTENSION
        | {"objective=NAME": "mlm_nsp, mlm, rtd or causal", "examples.seq_len=N": "the maximum tokens per example"}
        | _BUDGET
        | {"train.branch_from=RUN": "continue a run or one of its checkpoints with other settings"}
        | _LOCATION,
        ("corpus.path=~/wiki model=modern_mini train.hours=2",),
    ),
    "export": Command(
        "write the model as a directory that transformers loads",
        "The directory has the weights, the tokenizer and a model card. This command never resumes pretraining.",
        {"export.step=N": "export the checkpoint of this step, also while the run trains"} | _LOCATION,
        ("name=my-run", "name=my-run export.step=5000"),
    ),
    "finetune": Command(
        "train and evaluate a task model",
        "The encoder is model.pretrained, or that of the run name=RUN. Each seed keeps its best epoch on the dev set.",
        _PRETRAINED
        | _TASK
        | {
            "task.dataset=NAME": "a Hub dataset instead of files; also task.dataset_config",
            "task.text=COLUMN": "detected by default; also task.text_pair and task.label",
            "task.epochs=N": "also task.lr, task.batch_size and task.max_length",
            "task.seeds=N": "repeat with N seeds",
            "task.freeze=BOOL": "true trains only the head",
        }
        | _LOCATION,
        (
            "model.pretrained=google-bert/bert-base-uncased task.train=reviews.csv",
            "name=my-run task=multilabel task.train=emotions.csv task.seeds=3",
        ),
    ),
    "predict": Command(
        "fill masks, classify a sentence pair, apply a task model, or write sentence embeddings",
        "The model is model.pretrained, or that of the run name=RUN.",
        _PRETRAINED
        | {
            "predict.text=TEXT": "one input; also predict.text_pair",
            "predict.input=FILE": "one input per line or row",
            "predict.output=FILE": ".jsonl, .csv, .tsv, or .npy for embeddings; the default is stdout",
            "predict.mode=MODE": "fill, pair or vectors, for a model without a task head",
        }
        | _LOCATION,
        (
            "name=my-run 'predict.text=Paris is the [MASK] of France.'",
            "name=my-run predict.input=lines.txt predict.output=vectors.npy",
        ),
    ),
    "inspect": Command(
        "show the corpus statistics and the first training examples",
        "It runs the data stages first, if they are pending, and also shows what cleaning dropped.",
        _CORPUS
        | _WEB_CORPUS
        | {"inspect.count=N": "the number of examples", "inspect.json=BOOL": "true prints them as JSON Lines"},
        ("corpus.path=~/wiki inspect.count=10",),
    ),
    "compare": Command(
        "write a report that compares runs or, given only a corpus, compare four vocabulary types",
        "RUN is the name or the directory of a run, or a glob. The default is every run in the working directory.",
        _WORKDIR | _CORPUS | {"inspect.text=TEXT": "the sentence that each vocabulary tokenizes"},
        ("my-run other-run", "corpus.path=~/wiki"),
        "[RUN ...] [KEY=VALUE ...]",
    ),
    "evaluate": Command(
        "evaluate an encoder on a corpus, a task model on task.dev, or the checkpoints of a run",
        "It prints the metrics as JSON.",
        _PRETRAINED
        | {
            "corpus.path=PATH": "score the held-out part of this corpus",
            "corpus.validation_path=PATH": "score all of this text",
            "task.dev=FILE": "score a task model on these examples",
            "task.eval_every=N": "fine-tune on task.train at every Nth step of the run",
        }
        | _LOCATION,
        ("model.pretrained=FacebookAI/roberta-base corpus.validation_path=~/notes",),
    ),
    COMPLETION_COMMAND: Command(
        "print a completion script for bash or zsh",
        "The script completes commands, options, keys, values and paths without starting bertmill. Source it "
        "from ~/.bashrc, or from ~/.zshrc after compinit, and write it again after an upgrade.",
        {},
        ("bash > ~/.bertmill.bash", "zsh > ~/.bertmill.zsh"),
        "|".join(SHELLS),
    ),
}
