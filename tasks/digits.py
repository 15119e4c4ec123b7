"""Before and after training: the data, and the score."""

import os
from pathlib import Path
from tempfile import NamedTemporaryFile

from prefect import task
from prefect.cache_policies import NO_CACHE

EXAMPLE = Path(__file__).parents[1] / "examples" / "digits"


@task(cache_policy=NO_CACHE)
def prepare_digits() -> Path:
    """Split scikit-learn's bundled digits (Alpaydin and Kaynak, UCI, CC BY 4.0). Gives the held-out file."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    rows = [",".join(str(int(n)) for n in (label, *row)) for label, row in zip(digits.target, digits.data, strict=True)]
    parts = train_test_split(rows, test_size=0.2, random_state=0, stratify=digits.target)
    folder = EXAMPLE / "data"
    folder.mkdir(exist_ok=True)
    for name, part in zip(("train.csv", "test.csv"), parts, strict=True):
        # Renamed into place, because another run may be shipping the folder just now.
        with NamedTemporaryFile("w", dir=folder, suffix=".partial", delete=False) as file:
            file.write("\n".join(part))
        os.chmod(file.name, 0o644)
        os.replace(file.name, folder / name)
    return folder / "test.csv"


@task(cache_policy=NO_CACHE)
def evaluate(output: str, held_out: Path) -> float:
    """The accuracy of the weights that a job has left in its output folder."""
    import torch

    from examples.digits.model import build_model, read_digits

    model = build_model()
    model.load_state_dict(torch.load(Path(output, "model.pt"), weights_only=True))
    images, labels = read_digits(held_out)
    with torch.no_grad():
        return float((model(images).argmax(dim=1) == labels).double().mean())


if __name__ == "__main__":
    print(f"Prepared {prepare_digits.fn().parent}")
