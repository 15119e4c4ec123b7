"""Saves a checkpoint of so many megabytes. Given the output's address, it waits for the manifest to appear there."""

import os
import sys
import time

import botocore.exceptions
import botocore.session
import psutil

from prefect_trainer import node

megabytes, block = int(sys.argv[1]), os.urandom(10**6)
bucket, _, prefix = sys.argv[2].removeprefix("s3://").partition("/") if sys.argv[2:] else ("", "", "")
store = botocore.session.Session().create_client("s3")

began = time.perf_counter()
with node.checkpoint(1) as folder, (folder / "state").open("wb") as file:
    for _ in range(megabytes):
        file.write(block)
saved = time.perf_counter()
print(f"wait={saved - began};")
agent, peak = psutil.Process().parent(), 0
while bucket:
    time.sleep(0.05)
    peak = max(peak, agent.memory_info().rss)
    try:
        store.head_object(Bucket=bucket, Key=f"{prefix}/checkpoints/{folder.name}/.prefect-trainer/complete.json")
    except botocore.exceptions.ClientError:
        continue
    size = store.head_object(Bucket=bucket, Key=f"{prefix}/checkpoints/{folder.name}/state")["ContentLength"]
    print(f"upload={time.perf_counter() - saved}; memory={peak / 2**20}; size={size};")
    break
