"""Trains one model twice with Lightning, whose Trainer is told nothing of the nodes. An epoch is four steps."""

import faults
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.stage = faults.network(), 1

    def training_step(self, row):
        faults.befall(self.stage, self.global_step + 1)
        return (self.layers(row) - row.sum(dim=1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1 / self.stage)


lightning.seed_everything(0)
model = Model()
for model.stage in (1, 2):
    own = ModelCheckpoint("out", every_n_train_steps=3 if model.stage == 1 else 5)
    trainer = lightning.Trainer(max_steps=10, log_every_n_steps=1, logger=False, callbacks=[own])
    trainer.fit(model, torch.utils.data.DataLoader(faults.rows(16), batch_size=2, shuffle=True))
faults.print_weights(model)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
