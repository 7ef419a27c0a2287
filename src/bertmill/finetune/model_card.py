"""The model card of one seed of a fine-tuning."""

from bertmill.config.resolution import flatten_config, get_experiment_settings
from bertmill.config.schema import TaskConfig
from bertmill.config.stored_settings import Settings
from bertmill.finetune.plan import FinetuningPlan
from bertmill.hub.lineage import RunModel, list_lineage
from bertmill.hub.markdown import format_code
from bertmill.hub.model_card import ModelCard
from bertmill.hub.provenance import describe_dataset, describe_source
from bertmill.hub.reproduction import Reproduction
from bertmill.models.config import EncoderConfig
from bertmill.tasks.base import Metrics

# With task.init=random, the keys of these sections determine the vocabulary and the architecture.
_ARCHITECTURE_SECTIONS = ("corpus.", "vocab.", "model.")


def render_card(plan: FinetuningPlan, encoder_config: EncoderConfig, seed: int, metrics: dict[str, Metrics]) -> str:
    """Return the card of the model that was trained with `seed`. `metrics` has its scores by split name."""
    splits = plan.data.splits
    is_pretrained = plan.settings.init == "pretrained"
    base_model = _get_base_model(plan)
    lineage = list_lineage(RunModel.from_source(base_model)) if is_pretrained else []
    reproduction = Reproduction()
    settings = _get_encoder_settings(plan, reproduction.add_pretraining(lineage) or base_model)
    # A user's class is imported only if the command names it.
    settings["model._target_"] = (lineage[-1].config if lineage else plan.config).model._target_
    settings |= flatten_config(plan.settings, "task.") | plan.experiment
    settings |= {"task.eval_every": None, "train.precision": plan.config.train.precision}
    reproduction.add_command("finetune", plan.config, settings)

    facts = {"Task": format_code(plan.settings.name), "Task data": _describe_task_data(plan.settings)}
    facts["Task data size"] = ", ".join(f"{len(split.examples):,} {name} examples" for name, split in splits.items())
    if base_model:
        facts["Base model" if is_pretrained else "Architecture and vocabulary"] = describe_source(base_model)
    facts["Initialization"] = _describe_initialization(plan.settings)
    facts["Seed"] = str(seed)
    overlap_notes = [
        f"Of the {len(split.examples):,} {name} texts, {split.counters['texts_also_in_train']:,} are also in train."
        for name, split in splits.items()
        if name in metrics
    ]
    return ModelCard(
        encoder_config,
        plan.data.task.head_type,
        summary=f"fine-tuned it on {len(splits['train'].examples):,} examples",
        lineage=lineage,
        metrics={f"{split} {name}": f"{value:.4f}" for split in metrics for name, value in metrics[split].items()},
        metrics_note=" ".join(["The dev scores also selected the epoch.", *overlap_notes]),
        settings=plan.experiment,
        reproduction=reproduction,
        finetuning_facts=facts,
        finetuning_base_model=base_model if is_pretrained else None,
        finetuning_dataset=plan.settings.dataset,
    ).render()


def _get_base_model(plan: FinetuningPlan) -> str | None:
    """Return the Hub name or the path of the encoder, or None if the config alone describes its architecture."""
    config = plan.config
    if config.model.pretrained and not config.has_pretraining:
        return config.model.pretrained
    is_run_export = plan.encoder_source.path == config.run_directory / "export"
    return str(plan.encoder_source.path) if is_run_export else None


def _get_encoder_settings(plan: FinetuningPlan, base_model: str | None) -> Settings:
    if base_model:
        return {"model.pretrained": base_model}
    settings = get_experiment_settings(plan.config)
    return {key: value for key, value in settings.items() if key.startswith(_ARCHITECTURE_SECTIONS)}


def _describe_task_data(task: TaskConfig) -> str:
    sources = {"train": task.train, "dev": task.dev, "test": task.test}
    if task.dataset:
        split_names = {f"{name} split": source for name, source in sources.items()}
        return describe_dataset(task.dataset, {"config": task.dataset_config, **split_names})
    parts = [f"{name} {describe_source(source)}" for name, source in sources.items() if source]
    if not task.dev:
        parts.append("dev held out from train")
    return ", ".join(parts)


def _describe_initialization(task: TaskConfig) -> str:
    encoder = "the weights of the base model, with a new head" if task.init == "pretrained" else "random weights"
    return f"{encoder}; the encoder stayed frozen" if task.freeze else encoder
