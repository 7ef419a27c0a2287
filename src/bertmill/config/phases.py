"""The entries of `phases`: their keys, their command-line overrides and their validation."""

__lazy_modules__ = ["pydantic"]

from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

import pydantic

from bertmill.config.registry import ENCODERS, OBJECTIVES
from bertmill.config.schema import DEFAULT_STEP_COUNT, Config, PhaseConfig
from bertmill.runtime.errors import UserError

PHASE_KEYS = tuple(field.name for field in fields(PhaseConfig))
_BUDGET_KEYS = ("steps", "tokens", "epochs", "share")
_MASKING_KEYS = ("masking", "mask_rate", "final_mask_rate")


def normalize_phases(entries: list[Any]) -> list[dict[str, Any]]:
    """Return `entries` with a name each, with values of the right types, and without the keys that are null."""
    phases = []
    for number, entry in enumerate(entries, start=1):
        if not isinstance(entry, dict):
            raise UserError(f"phases: expected a mapping such as {{steps: 1000, seq_len: 512}}, got “{entry}”.")
        name = str(entry.get("name") or number)
        if unknown_keys := entry.keys() - set(PHASE_KEYS):
            raise UserError(f"phases.{name}: unknown key “{min(map(str, unknown_keys))}”. Use {', '.join(PHASE_KEYS)}.")
        values = {key: value for key, value in entry.items() if value is not None} | {"name": name}
        try:
            phase = pydantic.TypeAdapter(PhaseConfig).validate_python(values)
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            reason = details["msg"].removeprefix("Value error, ")
            raise UserError(f"phases.{name}.{details['loc'][0]}={details['input']} is invalid: {reason}.") from None
        phases.append({key: value for key, value in asdict(phase).items() if value is not None})
    return phases


def override_phase(phases: list[dict[str, Any]], key: str, value: Any) -> list[dict[str, Any]]:
    """Return the normalized `phases` with `value` at `key`, which is `phases.NAME.KEY`. A phase keeps one budget."""
    name, _, phase_key = key.removeprefix("phases.").rpartition(".")
    names = [phase["name"] for phase in phases]
    if name not in names:
        raise UserError(f"{key}: there is no phase “{name}”. The phases are: {', '.join(names) or 'none'}.")
    changes = dict.fromkeys(_BUDGET_KEYS) if phase_key in _BUDGET_KEYS else {}
    changes[phase_key] = value
    return normalize_phases([phase | changes if phase["name"] == name else phase for phase in phases])


def find_phase_errors(config: Config) -> Iterator[str]:
    """Yield a message for each conflict within the phases of `config`, or between them and its other settings."""
    if not config.phases:
        return
    if config.examples.long_share:
        yield "examples.long_share defines two phases, so it cannot be combined with phases. Set it to 0."
    names = [phase["name"] for phase in config.phases]
    if len(set(names)) < len(names):
        yield f"phases: each name must be unique, got {', '.join(names)}."
    for phase in config.phases:
        yield from (f"phases.{phase['name']}: {message}" for message in _find_entry_errors(config, phase))
    yield from _find_budget_errors(config)


def _find_entry_errors(config: Config, phase: dict[str, Any]) -> Iterator[str]:
    if len(budget_keys := [key for key in _BUDGET_KEYS if key in phase]) > 1:
        yield f"expected one budget, got {' and '.join(budget_keys)}."
    if not OBJECTIVES[config.objective.name].uses_masking and phase.keys() & set(_MASKING_KEYS):
        yield f"objective={config.objective.name} does not mask tokens. Remove the masking keys."
    if "rope_theta" in phase and not config.model.pretrained and not ENCODERS[config.model.kind].uses_rope:
        yield f"a {config.model.kind} model has no RoPE. Remove rope_theta."


def _find_budget_errors(config: Config) -> Iterator[str]:
    train = config.train
    phases = config.phase_configs
    open_names = [phase.name for phase in phases if not phase.has_budget]
    if len(open_names) > 1:
        yield (
            f"phases: only one phase can take the rest of the run's budget, but {' and '.join(open_names)} have none. "
            f"Set one of {', '.join(_BUDGET_KEYS)}."
        )
    elif open_names and sum(phase.share or 0 for phase in phases) >= 1:
        yield f"phases: the shares must sum to less than 1, because phases.{open_names[0]} takes the rest."
    elif not open_names and any(phase.share for phase in phases):
        yield "phases: with shares, one phase must have no budget. It takes the rest of the run's steps."
    elif not open_names:
        has_other_step_count = train.steps != (config.phase_step_count or DEFAULT_STEP_COUNT)
        if has_other_step_count or train.hours or train.tokens or train.epochs or train.max_epochs:
            yield (
                "Every phase has a budget, so their sum is the length of the run. Remove the train.* budget, and "
                f"change that of a phase instead, as in phases.{phases[0].name}.steps=1000."
            )
