"""Checkpoints in object storage, on processes, against a local save and a plain parallel copy."""

import os
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from unittest.mock import patch

from benchmarks.bench import PROGRAMS, ROOT, Bench, WrongResult, expect, printed
from benchmarks.figures import interleaved, spread, table, verdict
from prefect_trainer import Client, Job

sys.path.append(str(ROOT / "tests"))
from support import stores

PART, THREADS = 8 << 20, 10  # the defaults of AWS's own command line


def run(bench: Bench) -> None:
    if not stores.WEED:
        raise WrongResult("SeaweedFS is not installed; run .ci/tools/server.sh")
    size, rounds = 20 if bench.small else 500, bench.rounds(5)
    (folder := bench.folder / "s3").mkdir()
    with stores.s3_server(folder) as (port, api), patch.dict(os.environ, stores.s3_variables(port)):
        source = bench.folder / "checkpoint"
        source.write_bytes(os.urandom(10**6) * size)
        contenders = {"local": lambda: _save(size, False), "store": lambda: _save(size, True)}
        found = interleaved(contenders | {"copy": lambda: {"upload": _plain_copy(api, source)}}, rounds)
        larger = _save(size * 4, True)["memory"]

    def of(contender: str, figure: str) -> list[float]:
        return [sample[figure] for sample in found[contender]]

    def row(what: str, ours: list[float], theirs: list[float], limit: float, is_upper: bool) -> tuple[str, ...]:
        ratio = median(ours) / median(theirs)
        target = f"at {'most' if is_upper else 'least'} {limit} x"
        return what, spread(ours), spread(theirs), f"{ratio:.2f}", target, verdict((ratio <= limit) == is_upper)

    rates = {name: [size / seconds for seconds in of(name, "upload")] for name in ("store", "copy")}
    table(
        f"A checkpoint of {size} MB in S3",
        rounds,
        ("measure", "ours", "against", "ratio", "target", "result"),
        [
            row(
                "seconds that training waits, against a local save", of("store", "wait"), of("local", "wait"), 1.2, True
            ),
            row("MB/s up to the manifest, against a plain copy", rates["store"], rates["copy"], 0.8, False),
            row("the agent's peak MiB with 4 x the size, against 1 x", [larger], of("store", "memory"), 1.25, True),
        ],
        f"The plain copy is botocore with {THREADS} threads and parts of {PART >> 20} MiB.",
    )


def _save(megabytes: int, in_store: bool) -> dict[str, float]:
    output = f"s3://{stores.BUCKET}/{uuid.uuid4().hex}" if in_store else None
    job = Job(script=PROGRAMS / "saves.py", args=[megabytes, *filter(None, [output])], runtime="plain", output=output)
    client = Client("process")
    job_id = client.run(job).id
    text = "\n".join(line.text for line in client.logs(job_id))
    client.delete(job_id, output=True)
    os.sync()
    expect("the size in the store", printed("size", text), [megabytes * 10**6] * in_store)
    return {name: value for name in ("wait", "upload", "memory") for value in printed(name, text)}


def _plain_copy(api, source) -> float:
    place, began = {"Bucket": stores.BUCKET, "Key": uuid.uuid4().hex}, time.perf_counter()
    upload = place | {"UploadId": api.create_multipart_upload(**place)["UploadId"]}

    def put(number: int) -> dict:
        with source.open("rb") as file:
            body = os.pread(file.fileno(), PART, number * PART)
        return {"PartNumber": number + 1, "ETag": api.upload_part(**upload, PartNumber=number + 1, Body=body)["ETag"]}

    with ThreadPoolExecutor(THREADS) as pool:
        parts = list(pool.map(put, range(-(-source.stat().st_size // PART))))
    api.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    seconds = time.perf_counter() - began
    expect("the size in the store", api.head_object(**place)["ContentLength"], source.stat().st_size)
    api.delete_object(**place)
    os.sync()
    return seconds
