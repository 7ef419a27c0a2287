"""Selects the checkpoint to export: the final one, unless the validation loss has clearly risen from its minimum."""

from bertmill.config.plan import list_phase_ends
from bertmill.config.schema import Config
from bertmill.runs.run import MetricsRow, Run
from bertmill.training.checkpoints import find_best_step

# This is in nats, and is about 5% in perplexity. Below it, the final checkpoint is preferred, because it has completed
# the learning rate decay and any long-sequence phase.
LOSS_MARGIN = 0.05
# An RTD loss above this fraction of the loss of a constant prediction means that the encoder has learned nothing.
_MAX_PRIOR_LOSS_FRACTION = 0.99


def get_loss_key(config: Config) -> str:
    return f"val/{config.objective.metric_prefix}_loss"


def get_monitor_start(config: Config) -> int:
    """Return the step after which a checkpoint can be the best. The last phase may raise the loss by design."""
    return max(list_phase_ends(config), default=0)


def select_export_step(run: Run) -> int:
    """Return the step to export, among those of the finished `run` that still have a checkpoint.

    Release 1a935a9 did not keep the best checkpoint, so its runs export their final one.
    """
    loss_key = get_loss_key(run.config)
    best_step = find_best_step(run, loss_key, "min", get_monitor_start(run.config))
    if best_step is None or run.is_from_release:
        return run.step_count
    rows = run.read_metrics(after_step=best_step - 1)
    final_loss = rows[-1].get(loss_key, rows[0][loss_key])
    return best_step if final_loss > rows[0][loss_key] + LOSS_MARGIN else run.step_count


def list_export_warnings(run: Run, exported_row: MetricsRow) -> list[str]:
    """Return what a user must know about the checkpoint whose metrics are `exported_row`, as publishable sentences."""
    loss_key = get_loss_key(run.config)
    if loss_key not in exported_row:
        return []
    loss = exported_row[loss_key]
    rows = [row for row in run.read_metrics(get_monitor_start(run.config)) if loss_key in row] or [exported_row]
    best_row = min(rows, key=lambda row: row[loss_key])
    messages = []
    if exported_row["step"] != run.step_count:
        messages.append(
            f"This is the best checkpoint, from step {exported_row['step']:,} of {run.step_count:,}, after "
            f"{exported_row['tokens']:,} tokens. The validation loss was {loss:.3f} there, and rose to "
            f"{rows[-1][loss_key]:.3f} by the last step."
        )
    if loss > best_row[loss_key] + LOSS_MARGIN:
        messages.append(
            f"The validation loss of this model is {loss:.3f}. It was {best_row[loss_key]:.3f} at step "
            f"{best_row['step']:,}, whose checkpoint is no longer available."
        )
    unigram_loss = exported_row.get("val/unigram_loss")
    if unigram_loss is not None and loss >= unigram_loss:
        subject = "This model's generator" if "val/rtd_loss" in exported_row else "This model"
        messages.append(
            f"{subject} is no better than token frequencies alone: its validation loss of {loss:.3f} is not below "
            f"the unigram baseline of {unigram_loss:.3f}. It needs more text, more steps or another learning rate."
        )
    if exported_row.get("val/rtd_loss", 0) > _MAX_PRIOR_LOSS_FRACTION * exported_row.get("val/rtd_prior_loss", 0):
        messages.append(
            "This model has not learned to detect replaced tokens: its validation loss is about that of a constant "
            "prediction. It needs more steps, a longer warmup or a lower learning rate."
        )
    return messages
