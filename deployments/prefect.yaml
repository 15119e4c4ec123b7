# From the project's root:
#   prefect work-pool create training --type process
#   prefect deploy --all --prefect-file deployments/prefect.yaml
#   prefect worker start --pool training
# Or, with no worker and no server of your own: python -m deployments.serve
name: prefect-trainer

# With none, workers run in the folder that you deployed from. For workers elsewhere, add a git_clone step.
pull: null

definitions:
  pool: &pool
    name: training
  # A run that is due while the last one still goes on is cancelled.
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: nightly
    description: Retrain the digits model each night. Its job file sets `retries`.
    entrypoint: flows/digits.py:digits
    work_pool: *pool
    concurrency_limit: *one_at_a_time
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC

  - name: on-demand
    description: Run any job. Choose Run, then Custom run, and fill in the form.
    entrypoint: prefect_trainer.flows:train
    work_pool: *pool
    parameters:
      job:
        name: hello
        function: examples/hello/hello.py:add_ranks
        kwargs:
          scale: 10
        nodes: 2
        retries: 2
      backend: process

  - name: learning-rates
    description: Train the digits model at several learning rates, and promote the best.
    entrypoint: flows/sweep.py:sweep
    work_pool: *pool
    concurrency_limit: *one_at_a_time

  - name: llm-finetune
    description: Fine-tune a language model with no training code.
    entrypoint: flows/finetune.py:finetune
    work_pool: *pool

  - name: clean-up
    description: Remove the nodes of runs that were killed or have crashed.
    entrypoint: prefect_trainer.flows:prune_jobs
    work_pool: *pool
    concurrency_limit: *one_at_a_time
    schedules:
      - cron: "17 * * * *"
        timezone: UTC
