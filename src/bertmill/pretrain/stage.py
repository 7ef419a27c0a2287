"""The pretrain stage."""

import logging
from functools import partial
from pathlib import Path

from pytorch_lightning import Callback

from bertmill.config.plan import compute_learning_rate, find_last_stable_step, list_phase_ends
from bertmill.config.resolution import resolve_step_count
from bertmill.config.schema import MAX_STEP_COUNT, Config
from bertmill.data.examples.budgets import (
    CorpusSizes,
    limit_step_count,
    validate_step_count,
)
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.data.examples.position import DataPosition
from bertmill.distributed.collectives import broadcast_object
from bertmill.distributed.device import DeviceSetup
from bertmill.hub.download import resolve_pretrained_directory
from bertmill.hub.identity import compute_model_fingerprint
from bertmill.hub.teacher import resolve_teacher_directory, validate_teacher_vocabulary
from bertmill.hub.trained_length import read_trained_length
from bertmill.pretrain.branching import import_parent_checkpoint, plan_branch, verify_parent_checkpoint
from bertmill.pretrain.budget_table import format_budget_table
from bertmill.pretrain.checkpoint_selection import get_loss_key, get_monitor_start
from bertmill.pretrain.embedding_extension import extend_embeddings
from bertmill.pretrain.eval_interval import resolve_eval_interval
from bertmill.pretrain.model_builders import (
    attach_teacher,
    build_model,
    load_checkpoint_model,
    load_final_model,
    load_pretrained_model,
    load_teacher,
)
from bertmill.pretrain.phase_callback import PhaseCallback
from bertmill.pretrain.planning import RunPlan, plan_run
from bertmill.pretrain.summary import predict_validation_samples, write_summary
from bertmill.pretrain.time_budget import StablePhaseTimerCallback, estimate_step_count, is_self_timed
from bertmill.pretrain.workload import PretrainingWorkload
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.training.arguments import TrainingArguments
from bertmill.training.checkpoints import Checkpoint
from bertmill.training.module import TrainingModule
from bertmill.training.session import TrainingSession, run_distributed

logger = logging.getLogger(__name__)

_LOGGED_EXAMPLE_COUNT = 16
_NSP_SAMPLE_SIZE = 1000
_MIN_NSP_LABELED_FRACTION = 0.25


def pretrain(config: Config, data_directories: dict[str, Path]) -> None:
    """Train or resume the run of `config` on all ranks."""
    run = Run.from_config(config)
    # train.compile=auto depends on the step count, so it is planned before the ranks start.
    plan = plan_run(config, CorpusSizes.from_directories(data_directories, config))
    run_rank = partial(_pretrain_rank, config, plan, data_directories)
    run_distributed(plan.config.train, config.strategy, run.directory, run_rank)


def summarize_finished_run(run: Run) -> None:
    write_summary(run, load_final_model(run), PretrainingDataset(run.data_directories, run.config))


def _pretrain_rank(
    requested_config: Config, plan: RunPlan, data_directories: dict[str, Path], device_setup: DeviceSetup
) -> None:
    run = Run.from_config(requested_config)
    is_global_zero = device_setup.context.is_global_zero
    # The ranks may have seen different checkpoints of a parent that is still training.
    plan, is_started = broadcast_object((plan, run.exists))
    if not is_started:
        _create_run(requested_config, plan, data_directories, device_setup)
    if is_global_zero:
        run.validate_same_experiment(requested_config)
        if run.branch_step:
            import_parent_checkpoint(run, resolve_step_count(plan.config, run.step_count))
    record = broadcast_object(run.record if is_global_zero else {})
    config = resolve_step_count(plan.config, record["steps"])
    dataset = PretrainingDataset(data_directories, config, start_position=DataPosition.from_dict(record.get("branch")))
    with TrainingSession(run, _build_training_arguments(dataset), device_setup) as session:
        if session.has_final_checkpoint:
            # Another job has just finished the run.
            return
        if session.resume_directory and run.is_from_release:
            _validate_rebuilt_data(run, dataset)
        _log_plan(dataset, plan.sizes)
        if config.objective.uses_sentence_pairs and not session.resume_directory:
            _warn_about_scarce_nsp_labels(dataset)
        callbacks: list[Callback] = [PhaseCallback(dataset.phases)]
        if is_self_timed(config):
            callbacks.append(StablePhaseTimerCallback(dataset, plan.sizes, partial(_revise_step_count, run, dataset)))
        session.fit(partial(_build_workload, dataset, device_setup), config, callbacks)
        if device_setup.context.is_global_zero:
            # ZeRO may have partitioned the model that was trained, so the summary uses the checkpoint.
            model = load_final_model(run)
            session.wandb_logger.log_gradient_flow(write_summary(run, model, dataset)["flow"])
            if config.wandb.log_text:
                rows = predict_validation_samples(model, dataset, _LOGGED_EXAMPLE_COUNT)
                session.wandb_logger.log_table("val/examples", ["input", "hidden", "guessed"], rows)


def _validate_rebuilt_data(run: Run, dataset: PretrainingDataset) -> None:
    """Raise `UserError` unless the first steps of `dataset` have the token count that `run` logged.

    Some files are read differently since release 1a935a9, so its deleted data may be rebuilt with other contents.
    """
    for row in run.read_metrics()[:1]:
        batches = map(dataset.get_train_batch, range(1, int(row["step"]) + 1))
        if sum(stream.count_targets(example_indices).tokens for stream, example_indices in batches) != row["tokens"]:
            raise UserError(
                f"The data of {run.directory} was rebuilt, and differs from what the run was trained on. Delete the "
                "data directories that its run.json lists and rebuild them with `bertmill examples` of version 0.1.0, "
                "or choose another name=."
            )


def _create_run(
    requested_config: Config, plan: RunPlan, data_directories: dict[str, Path], device_setup: DeviceSetup
) -> None:
    """Record a new run. All ranks must call this together."""
    config = plan.config
    dataset = PretrainingDataset(data_directories, config)
    is_global_zero = device_setup.context.is_global_zero
    if config.objective.teacher:
        validate_teacher_vocabulary(resolve_teacher_directory(config), dataset.vocabulary.tokens)
    history = plan.sizes.history
    if history.step and is_global_zero:
        verify_parent_checkpoint(config, history.step)
    step_count = _fit_time_budget(dataset, plan.sizes, device_setup) if config.train.hours else config.train.steps
    validate_step_count(config, step_count)
    if step_count <= history.step:
        raise UserError(f"The branch starts after step {history.step:,}, but its budget ends at step {step_count:,}.")
    if config.train.max_epochs and step_count == limit_step_count(config, plan.sizes, MAX_STEP_COUNT):
        logger.info(f"pretrain: train.max_epochs={config.train.max_epochs:g} limits the run to {step_count:,} steps.")
    # A weighted source without examples is an error, which must not wait for its phase.
    for phase in {(phase.seq_len, phase.weights): phase for phase in dataset.phases}.values():
        dataset.get_train_batch(phase.steps.start)
    if not is_global_zero:
        return
    branch_record = None
    fingerprints = {}
    if config.objective.teacher:
        fingerprints["teacher_fingerprint"] = compute_model_fingerprint(resolve_teacher_directory(config))
    if history.step:
        position = plan_branch(resolve_step_count(config, step_count), history.step)
        branch_record = position.to_dict() | history.to_dict()
    elif config.model.pretrained:
        fingerprints["pretrained_fingerprint"] = compute_model_fingerprint(resolve_pretrained_directory(config))
    Run.from_config(config).create_record(
        requested_config, dataset.directories, step_count, fingerprints, config.phases, branch_record
    )


def _fit_time_budget(dataset: PretrainingDataset, sizes: CorpusSizes, device_setup: DeviceSetup) -> int:
    """Return the step count for train.hours. A run that times its own steps starts with the greatest possible one."""

    def build_module(dataset: PretrainingDataset) -> TrainingModule:
        workload = _build_workload(dataset, device_setup, checkpoint=None)
        return TrainingModule(workload, _build_training_arguments(dataset), device_setup)

    config = dataset.config
    if is_self_timed(config):
        return limit_step_count(config, sizes, MAX_STEP_COUNT)
    return limit_step_count(config, sizes, estimate_step_count(dataset, build_module, sizes.history.step))


def _revise_step_count(run: Run, dataset: PretrainingDataset, module: TrainingModule, step_count: int) -> None:
    if module.device_setup.context.is_global_zero:
        run.update_step_count(step_count)
    config = resolve_step_count(dataset.config, step_count)
    module.arguments = _build_training_arguments(PretrainingDataset(dataset.directories, config))


def _log_plan(dataset: PretrainingDataset, sizes: CorpusSizes) -> None:
    config = dataset.config
    if is_self_timed(config):
        logger.info(f"pretrain: the step count follows train.hours={config.train.hours:g} until the decay begins.")
        return
    logger.info(f"pretrain: {config.train.steps:,} steps\n{format_budget_table(config, sizes)}")
    if config.has_stable_start and (config.optim.warmup_steps or 0) > (find_last_stable_step(dataset.phases) or 1):
        logger.warning(
            f"pretrain: the warmup of {config.optim.warmup_steps:,} steps leaves no stable phase, so the learning rate "
            "never reaches optim.lr. Lower optim.warmup_steps."
        )


def _build_training_arguments(dataset: PretrainingDataset) -> TrainingArguments:
    config = dataset.config
    train = config.train
    return TrainingArguments(
        title="pretrain",
        output_directory=config.run_directory,
        seed=config.seed,
        step_count=train.steps,
        optim=config.optim,
        gradient_checkpointing=train.activation_checkpointing,
        log_every=train.log_every,
        eval_every=resolve_eval_interval(dataset, train.steps),
        checkpoint_every=train.checkpoint_every,
        checkpoint_minutes=train.checkpoint_minutes,
        keep_checkpoints=train.keep_checkpoints,
        divergence_hint=f"Try a lower optim.lr (now {config.optim.lr:g}) or more optim.warmup_steps.",
        monitor=get_loss_key(config),
        monitor_mode="min",
        monitor_after_step=get_monitor_start(config),
        lr_schedule=partial(compute_learning_rate, dataset.phases),
        # These are the checkpoints from which a branch extends the run, or replaces a phase.
        kept_steps={*list_phase_ends(config), find_last_stable_step(dataset.phases)} - {train.steps},
        keep_every=train.keep_every,
        task_eval_every=config.task.eval_every,
        evaluates_step_zero=bool(config.model.pretrained),
        is_step_count_final=not is_self_timed(config),
    )


def _build_workload(
    dataset: PretrainingDataset, device_setup: DeviceSetup, checkpoint: Checkpoint | None
) -> PretrainingWorkload:
    config = dataset.config
    teacher = load_teacher(config)
    pretrained_max_length = None
    if checkpoint:
        model = load_checkpoint_model(checkpoint, config.objective, config.model.dropout)
        pretrained_max_length = checkpoint.state.get("pretrained_max_length")
    elif config.model.pretrained:
        directory = resolve_pretrained_directory(config)
        model, _ = load_pretrained_model(config, directory)
        if config.vocab.extend:
            model = extend_embeddings(model, directory, dataset.vocabulary)
        pretrained_max_length = read_trained_length(directory)
    else:
        model = build_model(config, dataset, teacher)
    if teacher:
        attach_teacher(model, teacher, device_setup.device)
    return PretrainingWorkload(model, dataset, device_setup, pretrained_max_length)


def _warn_about_scarce_nsp_labels(dataset: PretrainingDataset) -> None:
    stream, _ = dataset.get_train_batch(1)
    example_indices = range(min(stream.example_count, _NSP_SAMPLE_SIZE))
    labeled_fraction = stream.count_targets(example_indices).nsp_targets / len(example_indices)
    if labeled_fraction < _MIN_NSP_LABELED_FRACTION:
        logger.warning(
            f"pretrain: only {labeled_fraction:.0%} of the examples have an NSP label, because the corpus is small or "
            "its documents are single sentences. Consider objective=mlm."
        )
