"""The helper that serves one SSH connection on a plain machine. It ends with that connection; nodes outlive it."""
