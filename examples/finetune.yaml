# Teaches a small language model the style of a shipping forecast, with no code:
#   prefect-trainer run examples/finetune.yaml
name: forecasts
runtime: llm-finetune
nodes: 2
inputs:
  model: hf://distilbert/distilgpt2
  dataset: data/forecasts.jsonl
kwargs:
  method: lora
  learning_rate: 2e-3
  max_steps: 12
  batch_size: 2
  max_length: 32
  eval_fraction: 0.1
  save_steps: 4
  log_steps: 2
