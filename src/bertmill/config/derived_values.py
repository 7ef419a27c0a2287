"""Finds the values of a resolved config that were derived, so that they can be derived again after an override."""

from dataclasses import replace

from bertmill.config.resolution import flatten_config, resolve_config, resolve_step_count
from bertmill.config.schema import AUTO_STEP_COUNT, DEFAULT_STEP_COUNT, Config


def find_derived_keys(config: Config) -> set[str]:
    """Return the keys of the resolved `config` that have the value that resolution gives them if they are unset.

    The warmup is compared with the default for `train.steps`, so that must be the step count of the started run.
    """
    unset_task = replace(config.task, lr=None, batch_size=None, dropout=None)
    unset_optim = replace(config.optim, lr=None, warmup_steps=None)
    derived_config = replace(
        config,
        task=resolve_config(replace(config, task=unset_task)).task,
        optim=resolve_step_count(resolve_config(replace(config, optim=unset_optim)), config.train.steps).optim,
    )
    settings = flatten_config(config)
    derived_settings = flatten_config(derived_config)
    keys = {"task.lr", "task.batch_size", "task.dropout", "optim.lr", "optim.warmup_steps"}
    if config.task.lr is not None and not config.corpus.is_configured:
        # The task inherits `optim.lr` only if that is set.
        keys.remove("optim.lr")
    derived_keys = {key for key in keys if settings[key] == derived_settings[key]}
    if config.objective.teacher and config.vocab.pretrained == config.objective.teacher:
        derived_keys.add("vocab.pretrained")
    return derived_keys


def find_derived_budget_keys(config: Config) -> set[str]:
    """Return the keys of the budget of `config` that were derived. `train.steps` must be the requested step count."""
    train = config.train
    if train.hours or train.tokens or train.epochs or config.has_phase_budgets:
        return {"train.steps"}
    unset_train = replace(train, steps=AUTO_STEP_COUNT, max_epochs=None)
    if train == resolve_config(replace(config, train=unset_train)).train:
        return {"train.steps", "train.max_epochs"}
    return {"train.steps"} if train.max_epochs and train.steps == DEFAULT_STEP_COUNT else set()
