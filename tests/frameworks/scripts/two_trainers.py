"""Trains one model twice with Hugging Face's Trainer, into one folder."""

import os
import signal

import faults
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = faults.network()

    def forward(self, row):
        return {"loss": (self.layers(row) - row.sum(dim=1, keepdim=True)).square().mean()}


class Own(transformers.TrainerCallback):
    def __init__(self, stage):
        self.stage = stage

    def on_step_begin(self, args, state, control, **_):
        faults.befall(self.stage, state.global_step + 1)

    def on_save(self, args, state, control, **_):
        if faults.is_due("tear", self.stage, state.global_step) and state.is_world_process_zero:
            os.truncate(f"out/checkpoint-{state.global_step}/trainer_state.json", 10)
            os.kill(os.getpid(), signal.SIGKILL)


transformers.set_seed(0)
model = Model()
for stage in (1, 2):
    if "SKIP_FINISHED" in os.environ and os.path.exists(f"done-{stage}"):
        continue
    args = transformers.TrainingArguments(
        "out", max_steps=10, save_steps=5, logging_steps=1, learning_rate=0.1 / stage, per_device_train_batch_size=2
    )
    data = [{"row": row} for row in faults.rows(16)]
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[Own(stage)])
    is_own = "OWN_RESUME" in os.environ and stage == 1 and os.path.isdir("out")
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if is_own else None)
    open(f"done-{stage}", "w").close()
faults.print_weights(model)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
