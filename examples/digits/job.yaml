# A CNN on handwritten digits. `python -m tasks.digits` prepares its data; `make demo` does that too.
name: digits
script: train.py
args: [--epochs, 12, --lr, 0.05]
nodes: 2
preload: [torch]
retries: 1
timeout: 30m
stall_timeout: 5m
