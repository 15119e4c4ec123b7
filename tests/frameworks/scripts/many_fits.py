"""Lightning resumes in a different way for each kind of limit, and each place in an epoch. An epoch is four batches.

The first attempt breaks off one fit for each. The second resumes them, and prints those that end with other weights.
"""

import contextlib
import itertools
import logging
import os
import sys
import warnings

import faults
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler


class BrokenOff(Exception):
    pass


class Model(lightning.LightningModule):
    def __init__(self, schedule, breaks_at):
        super().__init__()
        self.layers, self.schedule, self.breaks_at, self.batches = faults.network(), schedule, breaks_at, 0

    def training_step(self, row):
        self.batches += 1
        if self.batches == self.breaks_at:
            raise BrokenOff
        self.log("constant", 1.0, on_epoch=True, on_step=False)
        return (self.layers(row) - row.sum(dim=1, keepdim=True)).square().mean()

    def validation_step(self, row):
        torch.rand(1)

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters(), lr=0.1)
        schedule = {"scheduler": lr_scheduler.StepLR(adam, 1, 0.8), "interval": self.schedule}
        if self.schedule == "plateau":
            schedule = {"scheduler": lr_scheduler.ReduceLROnPlateau(adam, patience=0), "monitor": "constant"}
        return {"optimizer": adam, "lr_scheduler": schedule}


def fit(limit, validates, accumulates, schedule, breaks_at=None):
    torch.manual_seed(0)
    model, rows = Model(schedule, breaks_at), faults.rows(8)
    trainer = lightning.Trainer(
        **({"max_epochs": 4} if limit == "epochs" else {"max_steps": 14 // accumulates}),
        accumulate_grad_batches=accumulates,
        callbacks=[ModelCheckpoint("out", every_n_train_steps=3)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    order = {"sampler": DistributedSampler(rows, 1, 0)} if validates else {"shuffle": True}
    with contextlib.suppress(BrokenOff):
        trainer.fit(model, DataLoader(rows, 2, **order), DataLoader(rows, 8) if validates else None)
    return model.batches, [weight.tolist() for weight in model.parameters()]


warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
is_first = os.environ["TRAINER_ATTEMPT"] == "1"
kinds = list(itertools.product(("steps", "epochs"), (False, True), (1, 2), ("step", "epoch", "plateau")))
ends = {(kind, at): fit(*kind, at if is_first else None) for kind in kinds for at in (4, 5, 10)}
if is_first:
    sys.exit(1)
undisturbed = {kind: fit(*kind) for kind in kinds}
for (kind, at), (batches, weights) in ends.items():
    if weights != undisturbed[kind][1] or (at > 4 and batches == undisturbed[kind][0]):
        print("differs:", *kind, at, batches)
print("compared", len(ends))
