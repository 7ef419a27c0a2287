"""The finetune stage: one run for each seed, each of which keeps its best epoch."""

import shutil
from dataclasses import replace
from functools import partial

import torch

from bertmill.config.schema import Config
from bertmill.data.files.writers import write_rows
from bertmill.data.vocab.tokenizer import import_tokenizer
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.distributed.collectives import all_gather_objects, broadcast_object
from bertmill.distributed.device import DeviceSetup
from bertmill.finetune.inference import format_prediction
from bertmill.finetune.model_card import render_card
from bertmill.finetune.plan import FinetuningPlan
from bertmill.finetune.results import SCORES_FILE_NAME, write_results
from bertmill.finetune.task_model import FinetunedModel
from bertmill.finetune.workload import FinetuningWorkload, TaskDataset
from bertmill.hub.family import get_model_family
from bertmill.hub.serialization import load_pretrained
from bertmill.models.heads import TaskModel
from bertmill.models.init import init_module_weights, skip_init
from bertmill.runs.run import RESULTS_FILE_NAME, SUMMARY_FILE_NAME
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import discard_directory, write_json
from bertmill.tasks.base import Metrics
from bertmill.tasks.features import InputBuilder
from bertmill.training.arguments import TrainingArguments
from bertmill.training.checkpoints import Checkpoint, load_weights
from bertmill.training.session import TrainingSession, run_distributed

_WARMUP_FRACTION = 0.1
_MAX_WANDB_GROUP_LENGTH = 128


def finetune(plan: FinetuningPlan) -> None:
    """Train the seeds of `plan` that are not finished, on all ranks, and write the results."""
    config = plan.config
    run_distributed(
        config.train, config.strategy, plan.directory, partial(_finetune_rank, plan), allow_auto_compile=False
    )


def _finetune_rank(plan: FinetuningPlan, device_setup: DeviceSetup) -> None:
    # The broadcast also makes the other ranks wait until rank 0 has exported the encoder.
    if broadcast_object((plan.directory / RESULTS_FILE_NAME).exists()):
        return
    template = get_model_family(plan.encoder_source.encoder_config).input_template
    vocabulary = Vocabulary(import_tokenizer(plan.encoder_source.path, template), template)
    dataset = TaskDataset(plan.data, InputBuilder(vocabulary, int(plan.settings.max_length or 0)))
    plan.data.log_summary()
    if not dataset.train_targets:
        raise UserError(f"No training answer fits in task.max_length={plan.settings.max_length}. Increase it.")
    for seed in plan.seeds:
        if not broadcast_object((plan.get_run(seed).directory / SCORES_FILE_NAME).exists()):
            _train_seed(plan, seed, dataset, device_setup)
    if device_setup.context.is_global_zero:
        write_results(plan)


def _train_seed(plan: FinetuningPlan, seed: int, dataset: TaskDataset, device_setup: DeviceSetup) -> None:
    run = plan.get_run(seed)
    config = _get_seed_config(plan, seed)
    arguments = _build_training_arguments(plan, seed, dataset)
    is_global_zero = device_setup.context.is_global_zero
    if is_global_zero and not run.exists:
        run.create_record(config, {}, arguments.step_count)
    with TrainingSession(run, arguments, device_setup) as session:
        workload = session.fit(partial(_build_workload, plan, seed, dataset, device_setup), config)
        session.raise_if_interrupted()
        best_step = broadcast_object(int(run.find_best_row(str(arguments.monitor))["step"]) if is_global_zero else 0)
        if session.resume_directory:
            # An epoch before the interruption may have been as good, and the first best epoch counts.
            workload.best_dev_result = None
        metrics = _finalize_run(plan, workload, seed, best_step)
        session.wandb_logger.log({f"test/{name}": value for name, value in metrics.get("test", {}).items()})
        if is_global_zero:
            flow = workload.measure_gradient_flow()
            session.wandb_logger.log_gradient_flow(flow)
            summary = {"parameters": workload.model.count_parameters(), "flow": flow}
            write_json(run.directory / SUMMARY_FILE_NAME, summary, indent=None)
    if is_global_zero:
        write_json(
            run.directory / SCORES_FILE_NAME, {"seed": seed, "best_epoch": best_step // arguments.eval_every} | metrics
        )
        discard_directory(run.directory / "checkpoints")


def _get_seed_config(plan: FinetuningPlan, seed: int) -> Config:
    """Return the config that identifies one seed's run, in run.json and in W&B, where the seeds form a group."""
    config = plan.config
    group = f"{config.name}/{plan.directory.name}"
    wandb = replace(config.wandb, group=config.wandb.group or group[-_MAX_WANDB_GROUP_LENGTH:])
    return replace(config, name=f"{group}/seed-{seed}", seed=seed, task=plan.settings, wandb=wandb)


def _build_training_arguments(plan: FinetuningPlan, seed: int, dataset: TaskDataset) -> TrainingArguments:
    settings = plan.settings
    train = plan.config.train
    assert settings.batch_size  # It is resolved with the config.
    steps_per_epoch = dataset.count_steps_per_epoch(settings.batch_size)
    warmup_steps = int(_WARMUP_FRACTION * settings.epochs * steps_per_epoch)
    return TrainingArguments(
        title=f"finetune, seed {seed}",
        output_directory=plan.get_run(seed).directory,
        seed=seed,
        step_count=settings.epochs * steps_per_epoch,
        optim=replace(plan.config.optim, name="adamw", lr=settings.lr, warmup_steps=warmup_steps),
        gradient_checkpointing=train.activation_checkpointing and not settings.freeze,
        log_every=train.log_every,
        eval_every=steps_per_epoch,
        checkpoint_every=train.checkpoint_every,
        checkpoint_minutes=train.checkpoint_minutes,
        keep_checkpoints=train.keep_checkpoints,
        divergence_hint=f"Try a lower task.lr (now {settings.lr:g}).",
        monitor=f"val/{settings.metric}",
    )


def _build_workload(
    plan: FinetuningPlan, seed: int, dataset: TaskDataset, device_setup: DeviceSetup, checkpoint: Checkpoint | None
) -> FinetuningWorkload:
    task = plan.data.task
    settings = plan.settings
    dropout = 0.0 if settings.freeze else settings.dropout or 0.0
    encoder_config = plan.encoder_source.resolve_encoder_config(len(dataset.input_builder.vocabulary), dropout)
    with skip_init():
        model = TaskModel(encoder_config, len(task.labels), task.is_pooled)
    torch.manual_seed(seed)
    if checkpoint:
        model.load_state_dict(checkpoint.weights)
    elif settings.init == "random":
        init_module_weights(model)
    else:
        load_pretrained(model, plan.encoder_source.path)
    if settings.freeze:
        model.freeze_encoder()
    return FinetuningWorkload(model, dataset, settings, plan.config.train, seed, device_setup)


def _finalize_run(plan: FinetuningPlan, workload: FinetuningWorkload, seed: int, best_step: int) -> dict[str, Metrics]:
    """Write the predictions and the model of the checkpoint at `best_step`, and return its metrics for each split."""
    run = plan.get_run(seed)
    task = plan.data.task
    is_global_zero = workload.device_setup.context.is_global_zero
    # ZeRO may have partitioned the model that was trained, so a new one is built.
    with skip_init():
        model = TaskModel(workload.model.encoder.config, len(task.labels), task.is_pooled)
    model.load_state_dict(load_weights(run.get_checkpoint_directory(best_step)))
    workload.model = model.to(workload.device_setup.device).eval()
    metrics = {}
    for split_name, split in plan.data.splits.items():
        if split_name == "train":
            continue
        if split_name == "dev" and workload.best_dev_result:
            predictions = workload.best_dev_result.predictions
        else:
            predictions = workload.predict(split_name)
        pairs = list(zip(split.examples, predictions, strict=True))
        labeled_examples = [example for example, _ in pairs if example.label is not None]
        labeled_predictions = [prediction for example, prediction in pairs if example.label is not None]
        if labeled_examples:
            metrics[split_name] = task.compute_metrics(labeled_predictions, labeled_examples)
        if is_global_zero:
            rows = (format_prediction(example, prediction) | {"label": example.label} for example, prediction in pairs)
            write_rows(run.directory / f"{split_name}.jsonl", rows)
    if is_global_zero:
        shutil.rmtree(run.directory / "model", ignore_errors=True)
        finetuned = FinetunedModel(task, model, workload.dataset.input_builder, plan.data.splits["train"].is_paired)
        finetuned.save(run.directory / "model", render_card(plan, model.encoder.config, seed, metrics))
    # This is a barrier: no rank may exit, or delete a checkpoint, while another is still reading.
    all_gather_objects([])
    return metrics
