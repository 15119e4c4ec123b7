"""One all-reduce job on 2 nodes, launched on the login node: `on_login_node.py submitit|RUNTIME FOLDER`."""

import json
import sys
import time
from pathlib import Path

launcher, folder = sys.argv[1:]
program = Path(folder, "code/all_reduce.py")


def task():
    import runpy

    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    runpy.run_path(str(program))["main"](exits=False)


if launcher == "submitit":
    import submitit

    began = time.perf_counter()
    executor = submitit.SlurmExecutor(Path(folder, "submitit"))
    executor.update_parameters(nodes=2, ntasks_per_node=1, time=5)
    (job := executor.submit(task)).results()
    print(json.dumps([time.perf_counter() - began, job.stdout()]))
else:
    from prefect_trainer import Client, Job
    from prefect_trainer.engines.slurm.settings import SlurmSettings

    client = Client(SlurmSettings(output_root=f"{folder}/runs"))
    began = time.perf_counter()
    result = client.run(Job(script=program, nodes=2, runtime=launcher))
    print(json.dumps([time.perf_counter() - began, "\n".join(line.text for line in client.logs(result.id))]))
