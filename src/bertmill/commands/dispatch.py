"""Dispatches each command. A command that is the name of a stage runs that stage after its dependencies."""

__lazy_modules__ = ["bertmill.predict.command"]

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bertmill.commands.clean import clean_workdir
from bertmill.commands.demo import run_demo
from bertmill.commands.request import CommandRequest
from bertmill.config.loading import format_yaml
from bertmill.config.overrides import escape_interpolations, get_override_keys
from bertmill.config.plugin_resolution import allow_run_targets
from bertmill.config.plugins import allow_only_targets, allow_targets
from bertmill.config.resolution import diff_settings, flatten_config, get_default_name
from bertmill.config.schema import VOCABULARY_KINDS, CompareConfig, Config
from bertmill.config.validation import validate_predict_config
from bertmill.pipeline.data_stages import DataStages
from bertmill.pipeline.graph import join_stage, run_stage
from bertmill.pipeline.pipeline import STAGE_NAMES, Pipeline
from bertmill.predict.command import run_prediction
from bertmill.report.inspection import print_inspection, print_vocabularies, select_sample_sentence
from bertmill.report.render import write_report
from bertmill.runs.active_commands import register_command
from bertmill.runs.inheritance import load_run_configs
from bertmill.runs.recorded_settings import CONFIG_FILE_NAME
from bertmill.runs.resume import load_config_snapshot
from bertmill.runs.run import Run
from bertmill.runtime.errors import TrainingInterrupted, UserError
from bertmill.runtime.ranks import DistributedContext
from bertmill.runtime.slurm_client import requeue_if_due
from bertmill.slurm.cancel import cancel_run
from bertmill.slurm.logs import print_logs
from bertmill.slurm.status import print_status
from bertmill.slurm.submit import submit
from bertmill.storage.executor import ArrayTask

logger = logging.getLogger(__name__)

OutputHandler = Callable[[Path], None]

# These commands end with the report that `compare.runs` requests.
_REPORTING_COMMANDS = ("run", "finetune")
# These commands manage runs, and take a run as a positional argument.
_RUN_COMMANDS = ("status", "logs", "cancel", "clean")


def run_command(request: CommandRequest, context: DistributedContext, on_output: OutputHandler) -> None:
    """Execute `request` as the rank that `context` describes. `on_output` gets each output path when it is complete."""
    command_names = sorted([*STAGE_NAMES, *_COMMAND_HANDLERS, "submit", "clean"])
    if request.command not in command_names:
        raise UserError(f"{request.command!r} is not a command. Choose from: {', '.join(command_names)}.")
    with allow_only_targets([]):
        _run_request(request, context, on_output)


def _run_request(request: CommandRequest, context: DistributedContext, on_output: OutputHandler) -> None:
    command = request.command
    configs = _load_command_configs(request)
    if len(configs) > 1:
        _log_sweep(configs)
    if request.cfg:
        print("---\n".join(map(format_yaml, configs)), end="")
    elif command == "clean":
        for config in configs:
            run = _get_named_run(config, command) if config.name != get_default_name(config) else None
            clean_workdir(Path(config.workdir), run, request.include, request.delete)
    else:
        # `bertmill clean` learns what a submitted job needs from SLURM.
        is_unlisted = request.frozen or request.dry_run or command in _RUN_COMMANDS or not context.is_global_zero
        with register_command([] if is_unlisted else configs):
            _dispatch_command(request, configs, context, on_output)


def _dispatch_command(
    request: CommandRequest, configs: list[Config], context: DistributedContext, on_output: OutputHandler
) -> None:
    command = request.command
    for config in configs:
        _validate_pretrained_target(config)
    if command == "submit":
        submit(configs, request.dry_run)
    elif request.share:
        _run_array_task(command, configs[0], pass_name=request.share)
    elif command == "compare" and (report_config := _resolve_report_config(configs)):
        on_output(write_report(report_config))
    elif context.is_global_zero:
        _run_on_rank_zero(command, configs, on_output)
        # A submitted job leaves the report to the separate job at the end of its chain.
        if command in _REPORTING_COMMANDS and configs[-1].compare.runs and not request.frozen:
            on_output(write_report(configs[-1]))
    else:
        _run_on_other_rank(command, configs)


def _load_command_configs(request: CommandRequest) -> list[Config]:
    """Return the config of each run that `request` describes."""
    if request.dry_run and request.command != "submit":
        raise UserError("--dry-run applies only to submit. To print the settings and run nothing, use --cfg job.")
    if (request.delete or request.include) and request.command != "clean":
        raise UserError("--delete and --include apply only to clean.")
    if request.frozen:
        if request.overrides or request.config:
            raise UserError("--frozen provides every setting. Remove the overrides and --config.")
        config = load_config_snapshot(request.frozen)
        allow_targets([config.model._target_, config.objective._target_])
        allow_run_targets(config.run_directory)
        return [config]

    overrides = ["pipeline=demo"] if request.command == "demo" else []
    compared_runs = []
    run_arguments = []
    for argument in request.overrides:
        # compare also takes run names and paths, and a path may contain "=".
        if request.command == "compare" and ("=" not in argument or Path(argument).exists()):
            compared_runs.append(argument)
        elif request.command in _RUN_COMMANDS and ("=" not in argument or Path(argument).is_dir()):
            run_arguments.append(argument)
        else:
            overrides.append(argument)
    overrides += _build_name_overrides(request.command, run_arguments, overrides)
    config_file, config_directory = _resolve_config_paths(request)
    *configs, last_config = load_run_configs(
        overrides, config_directory, request.multirun, config_file, request.command
    )
    compare = CompareConfig(runs=[*last_config.compare.runs, *compared_runs])
    return [*configs, replace(last_config, compare=compare)]


def _validate_pretrained_target(config: Config) -> None:
    """Raise a UserError if `model._target_` would be ignored, because `model.pretrained` has another class."""
    target = config.model._target_
    # A run that has started no longer needs model.pretrained.
    if not target or not config.model.pretrained or Run.from_config(config).exists:
        return
    stored_target = Pipeline(config).planned_encoder_config.target
    if target != stored_target:
        raise UserError(
            f"model.pretrained determines the class, which is {stored_target or 'a bundled encoder'}, got "
            f"model._target_={target}."
        )


def _build_name_overrides(command: str, run_arguments: list[str], overrides: list[str]) -> list[str]:
    """Return the overrides that select the run in `run_arguments`, which is a name or the path of its directory."""
    if not run_arguments:
        return []
    if len(run_arguments) > 1 or "name" in get_override_keys(overrides):
        raise UserError(f"{command} takes one run, as RUN or as name=RUN. Other settings have the form KEY=VALUE.")
    values = {"name": run_arguments[0]}
    if "/" in run_arguments[0]:
        directory = Path(run_arguments[0]).expanduser().absolute()
        if directory.parent.name != "runs":
            raise UserError(f"{directory} is not a run directory. Expected WORKDIR/runs/NAME, or the name alone.")
        values = {"workdir": str(directory.parents[1]), "name": directory.name}
    return [f"{key}='{escape_interpolations(value)}'" for key, value in values.items()]


def _get_named_run(config: Config, command: str) -> Run:
    run = Run.from_config(config)
    if run.directory.is_dir():
        return run
    names = ", ".join(sorted(path.name for path in run.directory.parent.glob("*/"))) or "none"
    if config.name == get_default_name(config) and not config.corpus.is_configured:
        raise UserError(f"Name the run, as in `bertmill {command} RUN`. The runs in {config.workdir} are: {names}.")
    raise UserError(f"There is no run {config.name} in {config.workdir}. If it is elsewhere, set workdir=.")


def _resolve_config_paths(request: CommandRequest) -> tuple[Path | None, Path | None]:
    """Return the file of --config and the directory of --config-dir."""
    config_directory = request.config_dir.expanduser() if request.config_dir else None
    if not request.config:
        return None, config_directory
    path = request.config.expanduser()
    config_file = path / CONFIG_FILE_NAME if path.is_dir() else path
    if config_file.is_file():
        return config_file, config_directory
    # With a directory of config groups, --config is an abbreviation of --config-dir.
    if not config_directory and any(path.glob("*/*.yaml")):
        return None, path
    raise UserError(f"--config: {config_file} does not exist. Expected the config.yaml of a run, or its directory.")


def _log_sweep(configs: list[Config]) -> None:
    """Log the name of each run, with the settings that distinguish it from the others."""
    settings = [flatten_config(config) | {"name": None, "compare.runs": None} for config in configs]
    for config, differences in zip(configs, diff_settings(settings), strict=True):
        logger.info(f"{config.name}: {differences}")


def _run_array_task(command: str, config: Config, pass_name: str) -> None:
    if command not in STAGE_NAMES:
        raise UserError(f"{command} cannot run as a job array. Remove --share.")
    task_index = int(os.environ["SLURM_ARRAY_TASK_ID"])
    task_count = int(os.environ["SLURM_ARRAY_TASK_COUNT"])
    pipeline = Pipeline(config, ArrayTask(pass_name, task_index, task_count))
    pipeline.build_stage(command).run_array_task()


def _resolve_report_config(configs: list[Config]) -> Config | None:
    """Return a config whose `compare.runs` selects the runs, or None to compare the vocabularies of a corpus."""
    last_config = configs[-1]
    if last_config.compare.runs:
        return last_config
    if len(configs) > 1 or last_config.name != get_default_name(last_config):
        run_names = list(dict.fromkeys(config.name for config in configs))
        return replace(last_config, compare=CompareConfig(runs=run_names))
    return None if last_config.corpus.is_configured else last_config


def _run_on_rank_zero(command: str, configs: list[Config], on_output: OutputHandler) -> None:
    for config in configs:
        pipeline = Pipeline(config)
        try:
            if command in STAGE_NAMES:
                output_path: Path | None = _run_stage_command(pipeline, command, is_last_run=config is configs[-1])
            else:
                output_path = _COMMAND_HANDLERS[command](pipeline)
        except TrainingInterrupted as interruption:
            requeue_if_due(interruption)
            raise
        if output_path:
            on_output(output_path)


def _run_stage_command(pipeline: Pipeline, stage_name: str, is_last_run: bool) -> Path:
    stage = pipeline.build_stage(stage_name)
    try:
        return run_stage(stage)
    except TrainingInterrupted:
        # A signal during the final step of the last run leaves nothing to interrupt.
        if is_last_run and stage.is_distributed and stage.is_complete():
            return stage.output_directory
        raise


def _run_on_other_rank(command: str, configs: list[Config]) -> None:
    """Take part in the distributed stages of `command`. Everything else is left to rank 0."""
    for pipeline in map(Pipeline, configs):
        if command in STAGE_NAMES:
            join_stage(pipeline.build_stage(command))
        elif command == "run":
            pipeline.run_all()


def _predict(pipeline: Pipeline) -> Path | None:
    validate_predict_config(pipeline.config.predict)
    # Resolve the model first, so that a missing one is reported before torch is imported.
    model_directory = pipeline.get_model_directory()
    return run_prediction(pipeline.config, model_directory)


def _compare_vocabularies(pipeline: Pipeline) -> None:
    config = pipeline.config
    if config.model.pretrained or config.vocab.pretrained:
        raise UserError("compare trains its vocabularies. To see a pretrained one, use `bertmill inspect`.")
    vocab_directories = {
        kind: DataStages(replace(config, vocab=replace(config.vocab, kind=kind))).build_vocab()
        for kind in VOCABULARY_KINDS
    }
    sample_text = config.inspect.text or select_sample_sentence(pipeline.data.build_shards())
    print_vocabularies(vocab_directories, sample_text)


# The commands that are not stages. A handler returns its output path, or None if it prints its result.
_COMMAND_HANDLERS: dict[str, Callable[[Pipeline], Path | None]] = {
    "demo": run_demo,
    "run": Pipeline.run_all,
    "predict": _predict,
    "evaluate": lambda pipeline: print(json.dumps(pipeline.evaluate()), flush=True),
    "inspect": lambda pipeline: print_inspection(pipeline.data.build_dataset()),
    "compare": _compare_vocabularies,
    "status": lambda pipeline: print_status(pipeline.config),
    "logs": lambda pipeline: print_logs(_get_named_run(pipeline.config, "logs")),
    "cancel": lambda pipeline: cancel_run(_get_named_run(pipeline.config, "cancel")),
}
