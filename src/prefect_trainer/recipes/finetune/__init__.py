"""The built-in trainer, `llm-finetune`. `settings` and `checks` run before the launch, and the rest on the nodes."""

FUNCTION = "prefect_trainer.node.finetune:run"  # as runtimes and job files name it
