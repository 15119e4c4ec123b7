"""What the adapter does beyond Kubeflow's Docker backend, and what it refuses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from prefect_trainer import Client
from prefect_trainer import kubeflow as sdk
from prefect_trainer.kubeflow.configs import catalog_of
from prefect_trainer.kubeflow.torchtune import finetune_kwargs
from prefect_trainer.recipes.finetune import FUNCTION
from prefect_trainer.recipes.finetune.settings import FinetuneSettings
from prefect_trainer.state import records
from support import docs, frameworks, gpus, stores
from support.waiting import missing, until

ENGINES = ("process", "docker", "podman")


def client_of(site, *runtimes):
    if site.name == "process":
        return sdk.TrainerClient(sdk.LocalProcessBackendConfig())
    plain = {"name": "plain", "launcher": "plain", "image": site.image("python")}
    Path("runtimes.json").write_text(json.dumps([plain, *runtimes]))
    source = sdk.TrainingRuntimeSource(sources=[os.path.abspath("runtimes.json")])
    engine = {"container_runtime": site.backend.engine, "container_host": site.api.address}
    return sdk.TrainerClient(sdk.ContainerBackendConfig(runtime_source=source, **engine))


def finished_logs(client, name):
    client.wait_for_job_status(name)
    return "\n".join(client.get_job_logs(name))


def nothing():
    pass


def hang():
    import time

    time.sleep(600)


def show_files(folder):
    from pathlib import Path

    print({path.name: path.read_text() for path in Path(folder).iterdir()})


@pytest.mark.on("process")
@pytest.mark.long
def test_the_example_in_the_docs_runs(site):
    Path("example.py").write_text(docs.blocks("migrating.md", "python")[0])
    assert subprocess.check_output([sys.executable, "example.py"], text=True) == "Complete\ntraining at 0.1\n"


LEAVES_AT_ONCE = """
from prefect_trainer.kubeflow import *

def fit(signal):
    import os, time
    while os.environ["RANK"] == "0" or not os.path.exists(signal):
        time.sleep(0.1)
    raise ValueError("bad batch")

trainer = CustomTrainer(fit, {{"signal": "go"}}, num_nodes=2)
TrainerClient({config!r}).train("plain", trainer=trainer, options=[Name("left")])
"""


@pytest.mark.on(*ENGINES)
@pytest.mark.slow_on("docker")
def test_a_job_stops_as_a_gang_after_its_program_has_exited(site):
    client = client_of(site)
    Path("program.py").write_text(LEAVES_AT_ONCE.format(config=client._config))
    subprocess.run([sys.executable, "program.py"], check=True)
    (record,) = records.all_records()
    assert not record.ended
    (record.place.root / "work" / "go").touch()
    until(lambda: records.load(record.id).cleaned)
    assert not site.leftovers(record.id)
    with pytest.raises(RuntimeError, match="node 1, rank 1: ValueError: bad batch"):
        client.wait_for_job_status("left")
    assert [step.status for step in client.get_job("left").steps] == ["Failed", "Failed"]
    events = client.get_job_events("left")
    assert [event.reason for event in events] == ["Prepared", "Started", "Failed"]
    assert {(event.involved_object_kind, event.involved_object_name) for event in events} == {("TrainJob", "left")}
    with pytest.raises(RuntimeError, match="left exists"):
        client.train("plain", trainer=sdk.CustomTrainer(nothing), options=[sdk.Name("left")])
    client.delete_job("left")
    assert client.list_jobs() == []
    assert (record.place.root / "work" / "go").exists()


@pytest.mark.on("process")
def test_a_deadline_fails_the_job_and_other_jobs_are_not_listed(site):
    client = client_of(site)
    name = client.train("plain", trainer=sdk.CustomTrainer(hang), options=[sdk.ActiveDeadlineSeconds(1)])
    site.run(nothing)
    with pytest.raises(RuntimeError, match="timeout"):
        client.wait_for_job_status(name)
    assert [job.name for job in client.list_jobs()] == [name]


@pytest.mark.on("docker", "podman")
@pytest.mark.slow
def test_a_container_runs_its_own_program_or_the_one_given(site):
    image = site.build('ENTRYPOINT ["echo", "own"]\nCMD ["words"]')
    client, trainer = client_of(site), sdk.CustomTrainerContainer(image, env={"WORD": "given"})
    options = {
        "own words\n": [],
        "own $WORD\n": [sdk.TrainerArgs(["$WORD"])],
        "given\n": [sdk.TrainerCommand(["printenv"]), sdk.TrainerArgs(["WORD"])],
        "0 given $(WORD) $(X)\n": [sdk.TrainerCommand(["echo", "$(PET_NODE_RANK)", "$(WORD)", "$$(WORD)", "$(X)"])],
    }
    names = {said: client.train("plain", trainer=trainer, options=chosen) for said, chosen in options.items()}
    assert [finished_logs(client, name) for name in names.values()] == list(options)


@pytest.mark.on("docker")
@pytest.mark.xdist_group("gpus")
def test_gpus_limits_and_labels_reach_the_container(site):
    def look():
        import os
        import subprocess
        import time

        print(os.environ["WORLD_SIZE"], subprocess.getoutput("nvidia-smi -L").count("GPU-"), flush=True)
        time.sleep(600)

    gpus.of_engine(site)
    client, trainer = client_of(site), sdk.CustomTrainer(look, resources_per_node={"gpu": 2, "memory": "1Gi"})
    name = client.train("plain", trainer=trainer, options=[sdk.Labels({"team": "vision"})])
    assert next(client.get_job_logs(name, follow=True)) == "2 2\n"
    (step,) = client.get_job(name).steps
    assert (step.device, step.device_count) == ("gpu", "2")
    container = site.api.find(f"/containers/{step.pod_name}/json")
    assert (container["Config"]["Labels"]["team"], container["HostConfig"]["Memory"]) == ("vision", 2**30)
    client.delete_job(name)


def stored_anywhere(secret, folder):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.on("docker")
@pytest.mark.slow
def test_a_private_data_set_is_fetched_and_its_token_is_not_stored(site, tmp_path, monkeypatch):
    with stores.Hub({"a.csv": "1,2", "big.bin": "no"}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.variables["HF_ENDPOINT"])
        dataset = sdk.HuggingFaceDatasetInitializer("hf://team/data/a.csv", ["*.bin"], access_token=hub.TOKEN)
        client, trainer = client_of(site), sdk.CustomTrainer(show_files, {"folder": sdk.DATASET_PATH})
        name = client.train("plain", sdk.Initializer(dataset=dataset), trainer)
        assert finished_logs(client, name) == "{'a.csv': '1,2'}\n"
    assert not stored_anywhere(hub.TOKEN, tmp_path)


@pytest.mark.slow
@pytest.mark.on("docker")
@pytest.mark.xdist_group("s3")
def test_a_model_comes_from_s3_without_its_other_formats(site, tmp_path, tmp_path_factory, monkeypatch):
    if not stores.WEED:
        missing("no S3 server is installed; run .ci/tools/server.sh")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with stores.s3_server(tmp_path_factory.mktemp("s3")) as (port, store):
        for file in ("model.safetensors", "model.bin"):
            store.put_object(Bucket=stores.BUCKET, Key=f"tiny/{file}", Body=b"weights")
        login = {"access_key_id": stores.KEY, "secret_access_key": stores.SECRET, "region": "us-east-1"}
        model = sdk.S3ModelInitializer(f"s3://{stores.BUCKET}/tiny", endpoint=f"http://127.0.0.1:{port}", **login)
        client, trainer = client_of(site), sdk.CustomTrainer(show_files, {"folder": sdk.MODEL_PATH})
        name = client.train("plain", sdk.Initializer(model=model), trainer)
        assert finished_logs(client, name) == "{'model.safetensors': 'weights'}\n"
    assert not stored_anywhere(stores.SECRET, tmp_path)


TINY_LLAMA = """
import tokenizers, transformers
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "<unk>": 1, "wind": 2, "north": 3}, "<unk>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", unk_token="<unk>")
tokenizer.save_pretrained("tiny")
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
config = transformers.LlamaConfig(vocab_size=4, bos_token_id=0, eos_token_id=0, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained("tiny")
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.on("docker")
def test_the_builtin_trainer_fine_tunes_a_torchtune_runtimes_model(site, monkeypatch):
    installed = frameworks.fields(site)
    env = os.environ | {"PYTHONPATH": str(frameworks.PACKAGES)}
    subprocess.run([sys.executable, "-c", TINY_LLAMA], env=env, check=True)
    finetune = {"name": "llm-finetune", "function": FUNCTION, "defaults": installed}
    torchtune = {"name": "torchtune-tiny", "image": "unused", "command": ["tune", "run"]}
    client = client_of(site, finetune, torchtune | {"defaults": {"inputs": {"model": os.path.abspath("tiny")}}})
    config = sdk.TorchTuneConfig(
        dtype=sdk.DataType.FP32,
        batch_size=4,
        epochs=2,
        peft_config=sdk.LoraConfig(lora_rank=2, apply_lora_to_mlp=True),
        dataset_preprocess_config=sdk.TorchTuneInstructDataset(column_map={"input": "q", "output": "a"}),
    )
    with stores.Hub({"data/train.csv": "q,a\n" + "wind,north\n" * 20}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.variables["HF_ENDPOINT"])
        dataset = sdk.HuggingFaceDatasetInitializer("hf://team/data/data", access_token=hub.TOKEN)
        name = client.train("torchtune-tiny", sdk.Initializer(dataset), sdk.BuiltinTrainer(config))
        job = client.wait_for_job_status(name, timeout=800)
    assert (job.runtime.name, job.runtime.trainer.trainer_type) == ("torchtune-tiny", sdk.TrainerType.BUILTIN_TRAINER)
    (result,) = Client().list()
    assert result.value["steps"] == 10
    adapter = json.loads(Path(result.output, "adapter/adapter_config.json").read_text())
    assert adapter["r"] == 2
    assert set(adapter["target_modules"]) == {"q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def test_torchtunes_settings_become_those_of_llm_finetune():
    lora = sdk.LoraConfig(False, True, ["k_proj"], lora_rank=4, lora_alpha=5, lora_dropout=0.1, use_dora=True)
    dataset = sdk.TorchTuneInstructDataset(sdk.DataFormat.PARQUET, "train", True, column_map={"input": "question"})
    config = sdk.TorchTuneConfig(sdk.DataType.BF16, peft_config=lora, dataset_preprocess_config=dataset)
    assert FinetuneSettings(**finetune_kwargs(config)).model_dump(exclude_defaults=True) == {
        "dtype": "bf16",
        "method": "lora",
        "lora_modules": ["k_proj", "lm_head"],
        "lora_rank": 4,
        "lora_alpha": 5,
        "lora_dropout": 0.1,
        "lora_dora": True,
        "train_on_prompt": True,
        "columns": {"instruction": "question"},
    }


def test_no_runtime_is_fetched_unless_a_source_is_given():
    assert catalog_of(sdk.ContainerBackendConfig()).sources == []
    source = sdk.TrainingRuntimeSource(sources=["github://kubeflow/trainer"])
    assert catalog_of(sdk.ContainerBackendConfig(runtime_source=source)).sources == source.sources


def tuned(**settings):
    return {"trainer": sdk.BuiltinTrainer(sdk.TorchTuneConfig(**settings))}


def reading(**settings):
    return tuned(dataset_preprocess_config=sdk.TorchTuneInstructDataset(**settings))


REFUSED = {
    "google.com/tpu": {"trainer": sdk.CustomTrainer(nothing, resources_per_node={"google.com/tpu": 4})},
    "nodes": {"trainer": sdk.CustomTrainer(nothing, num_nodes=0)},
    "func": {"trainer": sdk.CustomTrainer("train.py")},
    "trainer: function": {"trainer": nothing},
    "options: dict": {"options": [{"name": "x"}]},
    "TrainerCommand: needed": {"trainer": sdk.CustomTrainerContainer("an-image")},
    "expected a list": {"trainer": None, "options": [sdk.TrainerCommand("python train.py")]},
    "role_arn": {"initializer": sdk.Initializer(sdk.S3DatasetInitializer("s3://a/b", role_arn="arn"))},
    "access_token": {
        "initializer": sdk.Initializer(
            sdk.HuggingFaceDatasetInitializer("hf://a/b", access_token="one"),
            sdk.HuggingFaceModelInitializer("hf://a/c", access_token="another"),
        )
    },
    "does not run a BuiltinTrainer": tuned() | {"runtime": "plain"},
    "does not run a CustomTrainer": {"runtime": "llm-finetune"},
    "inputs.model": tuned(),
    "quantize_base": tuned(peft_config=sdk.LoraConfig(quantize_base=True)),
    "new_system_prompt": reading(new_system_prompt="Be brief."),
    "split": reading(split="train[:10]"),
    "xml": reading(source=sdk.DataFormat.XML),
}


@pytest.mark.on("process")
@pytest.mark.parametrize("named", REFUSED)
def test_what_has_no_counterpart_is_refused_by_name_before_anything_starts(site, named):
    with pytest.raises(ValueError, match=named):
        client_of(site).train(**{"trainer": sdk.CustomTrainer(nothing)} | REFUSED[named])
    assert records.all_records() == []


@pytest.mark.parametrize(
    ("config", "field"),
    [
        (sdk.KubernetesBackendConfig, "client_configuration"),
        (sdk.ContainerBackendConfig, "model_initializer_image"),
        (sdk.ContainerBackendConfig, "pull_policy"),
        (sdk.ContainerBackendConfig, "misspelt"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(config, field):
    with pytest.raises(ValueError, match=field):
        sdk.TrainerClient(config(**{field: "something"}))


def test_an_engine_that_is_away_is_a_runtime_error(tmp_path):
    with pytest.raises(RuntimeError, match="No container engine answers"):
        sdk.TrainerClient(sdk.ContainerBackendConfig(container_host=f"unix://{tmp_path}/none.sock"))
