"""Kubeflow's `kubeflow.trainer.constants`."""
