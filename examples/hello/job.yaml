# Two nodes add up their ranks. Run it with: prefect-trainer run examples/hello/job.yaml
name: hello
function: hello.py:add_ranks
kwargs:
  scale: 10
nodes: 2
timeout: 5m
