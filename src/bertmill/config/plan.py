"""The plan of a pretraining run: the settings of each step, as a list of phases. Every run has at least one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bertmill.config.schedules import LearningRateSchedule, MaskRateSchedule
from bertmill.config.schema import Config, PhaseConfig

# A batch ramp has this many batch sizes, because each size needs its own CUDA graphs.
_RAMP_STAGE_COUNT = 8


@dataclass(frozen=True)
class Phase:
    """Consecutive steps with one sequence length, data mix and batch size. The stages of a batch ramp share a name."""

    name: str
    steps: range
    seq_len: int
    rope_theta: float | None  # The RoPE base of the global attention layers, or None for that of the model.
    weights: tuple[float, ...]  # It is empty if the sources are sampled by size.
    masking: str
    mask_schedule: MaskRateSchedule
    batch_size: int
    lr_schedule: LearningRateSchedule

    def count_steps_after(self, step: int) -> int:
        return len(range(max(self.steps.start, step + 1), self.steps.stop))


def build_phases(config: Config) -> list[Phase]:
    """Return the nonempty phases of `config`. They follow `train.steps`, and the `steps` that its phases have."""
    phase_configs = _list_phase_configs(config)
    phase = _build_single_phase(config)
    phases: list[Phase] = []
    first_step = 1
    for phase_config, step_count in zip(phase_configs, _count_steps(phase_configs, config), strict=True):
        steps = range(first_step, first_step + step_count)
        first_step = steps.stop
        previous_phase = phase
        phase = replace(
            _apply_settings(previous_phase, phase_config, steps),
            mask_schedule=_build_mask_schedule(previous_phase.mask_schedule, phase_config, steps),
            lr_schedule=_build_lr_schedule(previous_phase.lr_schedule, phase_config, steps),
        )
        phases += _iter_ramp_stages(phase, phase_config.initial_batch_share)
    return [phase for phase in phases if phase.steps]


def get_phase(phases: Sequence[Phase], step: int) -> Phase:
    """Return the phase of `step`. The last phase continues after the end of the run."""
    return next((phase for phase in phases if step < phase.steps.stop), phases[-1])


def compute_learning_rate(phases: Sequence[Phase], step: int) -> float:
    return get_phase(phases, step).lr_schedule.compute_learning_rate(step)


def find_last_stable_step(phases: Sequence[Phase]) -> int:
    """Return the last step before the final decay of the learning rate, or 0 if that decay spans the whole run."""
    return phases[-1].lr_schedule.last_stable_step


def list_phase_ends(config: Config) -> list[int]:
    """Return the last step of each entry of `phases` except the last one."""
    last_steps = {phase.name: phase.steps[-1] for phase in build_phases(config)} if config.phases else {}
    return list(last_steps.values())[:-1]


def _list_phase_configs(config: Config) -> list[PhaseConfig]:
    examples = config.examples
    if examples.long_share:
        return [PhaseConfig("short"), PhaseConfig("long", share=examples.long_share, seq_len=examples.long_seq_len)]
    return config.phase_configs or [PhaseConfig("all")]


def _count_steps(phase_configs: list[PhaseConfig], config: Config) -> list[int]:
    total_step_count = config.train.steps
    # The phase of examples.long_share may be empty.
    min_step_count = 1 if config.phases else 0
    step_counts = [
        max(round(phase.share * total_step_count), min_step_count) if phase.share else phase.steps or 0
        for phase in phase_configs
    ]
    remainder = max(total_step_count - sum(step_counts), 0)
    return [count if phase.has_budget else remainder for phase, count in zip(phase_configs, step_counts, strict=True)]


def _build_single_phase(config: Config) -> Phase:
    """Return the phase that spans the whole run, with the settings outside `phases`."""
    objective = config.objective
    optim = config.optim
    steps = range(1, config.train.steps + 1)
    return Phase(
        name="",
        steps=steps,
        seq_len=config.examples.seq_len,
        rope_theta=None,
        weights=tuple(config.corpus.weights),
        masking=objective.masking,
        mask_schedule=MaskRateSchedule(objective.mask_rate, objective.final_mask_rate or objective.mask_rate, steps),
        batch_size=config.train.batch_size,
        lr_schedule=LearningRateSchedule(
            optim.schedule, optim.lr or 0.0, steps, optim.warmup_steps or 0, optim.decay_fraction
        ),
    )


def _apply_settings(previous_phase: Phase, phase_config: PhaseConfig, steps: range) -> Phase:
    return replace(
        previous_phase,
        name=phase_config.name,
        steps=steps,
        seq_len=phase_config.seq_len or previous_phase.seq_len,
        rope_theta=phase_config.rope_theta or previous_phase.rope_theta,
        weights=previous_phase.weights if phase_config.weights is None else tuple(phase_config.weights),
        masking=phase_config.masking or previous_phase.masking,
        batch_size=phase_config.batch_size or previous_phase.batch_size,
    )


def _build_mask_schedule(previous: MaskRateSchedule, phase_config: PhaseConfig, steps: range) -> MaskRateSchedule:
    """A phase that sets no rate continues the `previous` schedule, which stays at its final rate after its end."""
    if not phase_config.mask_rate and not phase_config.final_mask_rate:
        return previous
    initial_rate = phase_config.mask_rate or previous.compute_mask_rate(steps.start)
    return MaskRateSchedule(initial_rate, phase_config.final_mask_rate or initial_rate, steps)


def _build_lr_schedule(previous: LearningRateSchedule, phase_config: PhaseConfig, steps: range) -> LearningRateSchedule:
    """`optim.schedule` spans the run. From the first phase that sets a schedule, each phase has its own."""
    has_own_schedule = phase_config.schedule or previous.steps.stop == steps.start
    return replace(
        previous,
        name=phase_config.schedule or previous.name,
        peak_lr=previous.peak_lr if phase_config.lr is None else phase_config.lr,
        steps=steps if has_own_schedule else previous.steps,
        decay_fraction=phase_config.decay_fraction or previous.decay_fraction,
    )


def _iter_ramp_stages(phase: Phase, initial_batch_share: float | None) -> Iterator[Phase]:
    """Divide `phase` into stages of equal length, whose batch sizes rise linearly towards `phase.batch_size`."""
    if not initial_batch_share:
        yield phase
        return
    for index in range(_RAMP_STAGE_COUNT):
        start, stop = (len(phase.steps) * boundary // _RAMP_STAGE_COUNT for boundary in (index, index + 1))
        share = initial_batch_share + (1 - initial_batch_share) * index / (_RAMP_STAGE_COUNT - 1)
        yield replace(phase, steps=phase.steps[start:stop], batch_size=max(round(share * phase.batch_size), 1))
