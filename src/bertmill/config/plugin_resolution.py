"""Checks the `_target_` classes of a config, and derives `model.kind` and `objective.name` from their base classes.

All other code reads the traits of those two registry entries, and so imports a target only to build a model.
"""

import inspect
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from bertmill.config.plugins import allow_targets, import_target, normalize_target
from bertmill.config.registry import (
    CUSTOM_CAUSAL_KIND,
    CUSTOM_KIND,
    CUSTOM_OBJECTIVE,
    ENCODERS,
    MLM_OBJECTIVE,
    OBJECTIVES,
)
from bertmill.config.resolution import resolve_run_path
from bertmill.config.schema import Config, ModelConfig, ObjectiveConfig
from bertmill.config.user_yaml import read_settings_file
from bertmill.runtime.errors import UserError
from bertmill.runtime.resources import get_resource_directory

_SECTIONS = ("model", "objective")


def resolve_plugins(config: Config, inherited_keys: Collection[str]) -> Config:
    """Allow and check the targets of `config`, and return it with the settings that follow from them.

    `inherited_keys` have stored values, which the user did not type. Such a target is allowed only if it is that of the
    named run, or of a parent in the same working directory.
    """
    allow_targets(
        getattr(config, section)._target_ for section in _SECTIONS if f"{section}._target_" not in inherited_keys
    )
    if config.name:
        allow_run_targets(config.run_directory.expanduser())
    if checkpoint := resolve_run_path(config.train.branch_from, config.workdir):
        runs_directory = config.run_directory.expanduser().parent.resolve()
        for directory in (Path(checkpoint), *Path(checkpoint).parents):
            if directory.parent.resolve() == runs_directory:
                allow_run_targets(directory)
    return replace(config, model=_resolve_model(config.model), objective=_resolve_objective(config.objective))


def allow_run_targets(run_directory: Path) -> None:
    """Allow the targets in the settings of the user's own run in `run_directory`, if it exists."""
    path = run_directory / "config.yaml"
    # The commands that need the settings of an unreadable run report that themselves.
    with suppress(OSError, ValueError, UserError):
        settings = read_settings_file(path)
        allow_targets(settings.get(section, {}).get("_target_") for section in _SECTIONS)


def _resolve_model(model: ModelConfig) -> ModelConfig:
    if not model._target_:
        _reject_orphaned_settings("model", model.params, model.kind in (CUSTOM_KIND, CUSTOM_CAUSAL_KIND))
        return model
    target = normalize_target(model._target_)
    encoder_class = import_target("model", target)
    model = replace(model, _target_=target)
    if model.pretrained:
        if model.params:
            raise UserError("model.pretrained determines the architecture. Remove model.params.")
        return model
    _validate_params("model", encoder_class, model.params)
    base_kinds = [kind for kind, spec in ENCODERS.items() if _is_derived_from(encoder_class, spec.encoder)]
    if model.kind not in base_kinds:
        custom_kind = CUSTOM_CAUSAL_KIND if encoder_class.is_causal else CUSTOM_KIND
        model = replace(model, kind=base_kinds[0] if base_kinds else custom_kind)
    # The name labels the run in reports, where that of a bundled model would be wrong.
    if (get_resource_directory("conf") / "model" / f"{model.name}.yaml").exists():
        model = replace(model, name=encoder_class.__name__)
    return model


def _resolve_objective(objective: ObjectiveConfig) -> ObjectiveConfig:
    if not objective._target_:
        _reject_orphaned_settings("objective", objective.params, objective.name == CUSTOM_OBJECTIVE)
        return objective
    target = normalize_target(objective._target_)
    objective_class = import_target("objective", target)
    _validate_params("objective", objective_class, objective.params)
    base_names = (name for name, spec in OBJECTIVES.items() if _is_derived_from(objective_class, spec.objective))
    name = next(base_names, CUSTOM_OBJECTIVE)
    if objective_class.collator_class:
        if name not in (MLM_OBJECTIVE, CUSTOM_OBJECTIVE):
            raise UserError(
                f"objective._target_={target} sets collator_class, but its base class needs the collator of "
                f"objective={name}. Derive it from Objective or MaskedLMObjective."
            )
        name = CUSTOM_OBJECTIVE
    return replace(objective, name=name, _target_=target)


def _is_derived_from(target_class: type, implementation_path: str) -> bool:
    """Return whether `target_class` extends the class of a registry entry, rather than only the interface."""
    implementation = resolve_name(implementation_path)
    is_interface = implementation_path in (ENCODERS[CUSTOM_KIND].encoder, OBJECTIVES[CUSTOM_OBJECTIVE].objective)
    return not is_interface and issubclass(target_class, implementation)


def _reject_orphaned_settings(section: str, params: dict[str, Any], is_custom: bool) -> None:
    if params:
        raise UserError(
            f"{section}.params are the arguments of your own class. Set {section}._target_, or remove them."
        )
    if is_custom:
        raise UserError(f"A custom {section} needs a class. Set {section}._target_ to its import path.")


def _validate_params(section: str, target_class: type, params: dict[str, Any]) -> None:
    try:
        is_storable = json.loads(json.dumps(params, allow_nan=False)) == params
    except (TypeError, ValueError):
        is_storable = False
    if not is_storable:
        raise UserError(
            f"{section}.params is stored as JSON, so it needs string keys and finite numbers, got {params}."
        )
    signature = inspect.signature(target_class)
    try:
        # Both interfaces have two positional parameters.
        signature.bind(None, None, **params)
    except TypeError as error:
        raise UserError(f"{section}.params does not fit {target_class.__name__}{signature}: {error}.") from None
