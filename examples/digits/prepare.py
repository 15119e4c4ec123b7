"""Splits the digits into a training set and a held-out fifth, with the label first in each row."""

import gzip
import os
import random

from prefect_trainer import node

if __name__ == "__main__":
    with gzip.open(os.environ["TRAINER_INPUT_RAW"], "rt") as file:
        rows = [",".join([row[-1], *row[:-1]]) for row in (line.strip().split(",") for line in file)]
    random.Random(0).shuffle(rows)
    folder, held_out = node.output_dir() / "splits", len(rows) // 5
    folder.mkdir(exist_ok=True)
    (folder / "test.csv").write_text("\n".join(rows[:held_out]))
    (folder / "train.csv").write_text("\n".join(rows[held_out:]))
