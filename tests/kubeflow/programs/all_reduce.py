"""Two nodes on the default runtime."""

import re

from common import new_client, say, sdk, summary


def add(scale):
    import os

    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor([scale * (dist.get_rank() + 1)])
    dist.all_reduce(total)
    print(f"<rank {dist.get_rank()} of {dist.get_world_size()}: {total.item()}>", flush=True)
    dist.destroy_process_group()
    os._exit(0)


client = new_client()
name = client.train(**sdk.TrainJobTemplate(sdk.CustomTrainer(add, {"scale": 10}, num_nodes=2)))
try:
    say("name", bool(re.fullmatch("[a-z][0-9a-f]{11}", name)))
    say("job", summary(client.wait_for_job_status(name, timeout=300)))
    for step in ("node-0", "node-1"):
        say(step, [re.findall("<rank.*>", text) for text in client.get_job_logs(name, step)])
finally:
    client.delete_job(name)
