"""Kubeflow's `kubeflow.trainer.types`."""
