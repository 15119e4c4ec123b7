import torch
import torch.distributed as dist


def add_ranks(scale: int) -> int:
    dist.init_process_group("gloo")
    total = torch.tensor(scale * (dist.get_rank() + 1))
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} sees {total}")
    return int(total)
