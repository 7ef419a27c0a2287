"""The finetune stage, and task models."""
