import os

from prefect_trainer import node


def fit():
    attempt, rank = int(os.environ["TRAINER_ATTEMPT"]), int(os.environ["RANK"])
    print("attempt", attempt)
    if rank == 0:
        node.report(step=attempt, total=2, loss=1 / attempt)
        with node.checkpoint(attempt, writers=1) as folder:
            (folder / "state").write_text(str(attempt))
        if attempt == 1:
            raise ValueError("once")
    return rank
