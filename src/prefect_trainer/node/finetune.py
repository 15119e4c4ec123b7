"""The name by which runtimes and job files call the fine-tuning recipe."""

from prefect_trainer.recipes.finetune.training import run

__all__ = ["run"]
