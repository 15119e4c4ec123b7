"""Whichever prefect-trainer is first on the path. Each line of input is a job."""

import json
import sys
import time

from prefect_trainer import Client

print(json.dumps("ready"), flush=True)
for line in sys.stdin:
    backend, job = json.loads(line)
    began = time.perf_counter()
    result = Client(backend).run(job)
    seconds = time.perf_counter() - began
    print(json.dumps([seconds, "\n".join(line.text for line in Client().logs(result.id))]), flush=True)
