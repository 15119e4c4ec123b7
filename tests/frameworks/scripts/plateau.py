"""Lightning with `max_steps` and a plateau scheduler: `plateau.py STEPS [own|number]`. An epoch is two steps."""

import sys

import faults
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = faults.network()

    def training_step(self, row):
        self.log("constant", 1.0, on_epoch=True, on_step=False)
        if "number" in sys.argv:
            self.trainer.callback_metrics["number"] = 0.5
        return self.layers(row).square().mean()

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters(), lr=1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(adam, factor=0.5, patience=0)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": scheduler, "monitor": "constant"}}


def fit(steps, **options):
    trainer = lightning.Trainer(max_steps=steps, logger=False, callbacks=[ModelCheckpoint("out", "own")])
    trainer.fit(Model(), torch.utils.data.DataLoader(faults.rows(2 * trainer.world_size)), **options)
    print("ended at", trainer.global_step, trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"])


fit(int(sys.argv[1]))
if "own" in sys.argv:
    fit(6, ckpt_path="out/own.ckpt")
