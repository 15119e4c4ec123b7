"""Loads a data set, and brings it into one of the shapes that TRL trains on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import datasets

from prefect_trainer.recipes.finetune.files import data_files

# In the order in which they are looked for.
_SHAPES = (("messages",), ("prompt", "completion"), ("instruction", "output"), ("text",))

Row = dict[str, Any]


def load(settings: dict[str, Any], chat: bool, cache: str) -> tuple[Any, Any]:
    """Load the examples to train on, and those held out, if any. `chat`: the tokenizer has a chat template."""

    def examples(kind: str, files: list[str]) -> Any:
        return _shaped(_read(kind, files, cache), settings["columns"], chat)

    files = data_files(Path(settings["dataset"]))
    train = examples(files.format, files.train)
    if settings["eval_dataset"]:
        other = data_files(Path(settings["eval_dataset"]))
        return train, examples(other.format, other.held_out or other.train)
    if files.held_out:
        return train, examples(files.format, files.held_out)
    if not settings["eval_fraction"] or len(train) < 2:
        return train, None
    held_out = max(1, int(len(train) * settings["eval_fraction"]))
    parts = train.train_test_split(test_size=held_out, seed=settings["seed"])
    return parts["train"], parts["test"]


def _read(kind: str, files: list[str], cache: str) -> Any:
    try:
        if kind != "csv":
            return getattr(datasets.Dataset, f"from_{kind}")(files, cache_dir=cache)
        # Text stays text: left to guess, the reader turns 007 into 7, and NA into nothing.
        names = datasets.Dataset.from_csv(files[0], cache_dir=cache, nrows=1).column_names
        features = datasets.Features({name: datasets.Value("string") for name in names})
        return datasets.Dataset.from_csv(files, features=features, cache_dir=cache, keep_default_na=False)
    except (datasets.exceptions.DatasetGenerationError, StopIteration) as error:
        cause = str(error.__cause__ or error) or "it is empty"
        raise ValueError(f"dataset: {', '.join(files[:3])} cannot be read as {kind}: {cause}") from None


def _shaped(data: Any, columns: dict[str, str], chat: bool) -> Any:
    present = data.column_names
    for ours, theirs in columns.items():
        if theirs not in present:
            raise ValueError(f"kwargs.columns.{ours}: the data set has no {theirs!r}, but {', '.join(present)}")
    source = {name: name for name in present} | columns
    if "instruction" not in source and "input" in source:  # as in torchtune's data sets
        source["instruction"] = source.pop("input")
    possible = [shape for shape in _SHAPES if all(name in source for name in shape)]
    if not possible:
        raise ValueError(
            f"dataset: its columns are {', '.join(present)}. Expected text, or messages, or prompt and completion, or "
            "instruction and output. Name yours in kwargs.columns, as in {text: body}."
        )
    shape = next((shape for shape in possible if columns.keys() & set(shape)), possible[0])

    def convert(row: Row, index: int) -> Row:
        example = {name: row[source[name]] for name in shape}
        if absent := [source[name] for name, value in example.items() if value is None]:
            raise ValueError(f"dataset: row {index + 1} has no {absent[0]}")
        if isinstance(example.get("messages"), str):
            example["messages"] = json.loads(example["messages"])
        if "instruction" in example:
            return _from_instruction(example, row.get(source.get("input", "")), chat)
        if not chat and any(isinstance(value, list) for value in example.values()):
            raise ValueError("dataset: it holds chats, but the model has no chat template. Set kwargs.chat_template.")
        return example

    return data.map(convert, with_indices=True, remove_columns=present)


def _from_instruction(example: Row, context: str | None, chat: bool) -> Row:
    question, answer = "\n\n".join(filter(None, (example["instruction"], context))), str(example["output"])
    if not chat:
        return {"prompt": f"{question}\n", "completion": answer}
    return {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
