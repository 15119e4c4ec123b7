name: 1.50
script: train.py
args: [--seed, 007, no]
runtime: torch-direct
image: example.org/train:3.10
processes_per_node: 2
resources: {gpus: [0, 1], cpus: 500m, memory: 4g, shm: 512Mi}
retries: 2
timeout: 90m
env: {VERSION: 3.10}
copy_env: NCCL_*
secrets: {TOKEN: my-token}
packages: [rich==14.0]
index_urls: [https://example.org/simple]
code: .
git_ref: main
files: {notes.txt: "a\nb"}
inputs: {model: hf://owner/name, data: data}
mounts: ["./data:/data:ro", "type=tmpfs,dst=/fast"]
output: out
resume: true
roles:
  worker: {nodes: 2, function: "pkg.fit:run", kwargs: {lr: 1e-3, word: no}}
  store: {command: [serve], service: true}
  chief: {module: pkg.chief}
start_timeout: 600
stall_timeout: 5 min
grace_period: 1m
interruption_retries: 9
retry_delay: 10s
no_retry_exit_codes: [42]
keep_checkpoints: all
keep_nodes: on_failure
labels: {team: vision}
wrapper: [nsys, profile]
