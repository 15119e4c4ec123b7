"""A slip in a job file is understood or refused by name. It never gives another job than was meant."""

from pathlib import Path

import pytest
import yaml

from prefect_trainer import Client, InvalidJob

SAVES_ONCE = """
import json, pathlib, sys
if sys.argv[1:]:
    sys.exit(print("resumed from", pathlib.Path(sys.argv[1].removeprefix("--resume=")).name))
pathlib.Path("ckpt-1.json").write_text("{}")
sys.exit(1)
"""


def dry_run_of(tmp_path, trainer):
    spec = {"runtimeRef": {"name": "plain"}, "trainer": {"command": ["true"]} | trainer}
    manifest = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "metadata": {"name": "typed"}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(manifest | {"spec": spec}))
    return Client("process").dry_run(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("trainer", "named"),
    [
        ({"resourcesPerNode": {"limit": {"nvidia.com/gpu": 8}}}, r"limit: unknown field\. Did you mean limits"),
        ({"resourcesPerNode": {"nvidia.com/gpu": 8}}, "Put it under `limits`"),
        ({"resourcesPerNode": {"limits": {"nvidia.com/gpus": 8}}}, "nvidia.com/gpus"),
        ({"resourcesPerNode": {"limits": {"gpu": 8}}}, "ask for GPUs as nvidia.com/gpu"),
        ({"resourcePerNode": {"limits": {"nvidia.com/gpu": 8}}}, "Did you mean resourcesPerNode"),
        ({"numnodes": 4}, "Did you mean numNodes"),
    ],
)
def test_a_manifests_misspelt_field_is_refused(tmp_path, trainer, named):
    with pytest.raises(InvalidJob, match=named):
        dry_run_of(tmp_path, trainer)


def test_a_manifest_whose_variables_double_is_refused(tmp_path):
    env = [{"name": f"V{number}", "value": f"$(V{number - 1})" * 2 if number else "x"} for number in range(60)]
    with pytest.raises(InvalidJob, match=r"\$\(V\d+\) makes the variables and arguments grow"):
        dry_run_of(tmp_path, {"env": env})


@pytest.mark.on("process")
def test_the_checkpoints_variable_needs_no_braces(site):
    fields = {"checkpoint_glob": "$TRAINER_OUTPUT_DIR/work/ckpt-*", "resume_args": ["--resume=$TRAINER_CHECKPOINT"]}
    result = site.run(script="fit.py", files={"fit.py": SAVES_ONCE}, retries=1, retry_delay=0, **fields)
    assert site.lines(result.id) == ["resumed from ckpt-1.json"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"checkpoint_glob": "ckpt-*.{pt,json}"}, r"checkpoint_glob: \{pt,json\}"),
        ({"checkpoint_glob": "$OUT/ckpt-*"}, r"checkpoint_glob: \$OUT"),
        ({"resume_args": ["$(TRAINER_CHECKPOINT)"]}, r"resume_args: \$\(TRAINER_CHECKPOINT\)"),
        ({"resume_args": ["${TRAINER_CHECKPONT}"]}, "resume_args: .*TRAINER_CHECKPONT"),
        ({"resume_args": ["$CHECKPOINT"]}, r"resume_args: \$CHECKPOINT"),
    ],
)
@pytest.mark.on("process")
def test_what_would_start_a_script_over_in_silence_is_refused(site, fields, named):
    with pytest.raises(InvalidJob, match=named):
        site.run(script="fit.py", files={"fit.py": SAVES_ONCE}, **{"checkpoint_glob": "ckpt-*"} | fields)
    assert list(Path().iterdir()) == site.own_jobs() == []
