"""Reading a record of format 1, which lay in the output folder beside its locks.

Nothing is written here: a watcher of that release may still be driving the job.
"""

from __future__ import annotations

from typing import Any

from prefect_trainer._remote.common.workdir import OUR_FOLDER

Json = dict[str, Any]


def migrate(record: Json) -> Json:
    """Convert a record to format 2. Fields that are no longer known are left for the model to drop."""
    plan, memo, watch = record["plan"], record["memo"], record["watch"]
    volumes = {"filling": "empty", "filled": "fetched" if memo.get("collected") else "filled"}.get(memo.get("volumes"))
    sharing = {"lent_to": memo.get("other_users", {}), "volumes": volumes, "carrier_image": memo.get("image", "")}
    attempt = len(record["attempts"])
    containers = {node: f"{plan['id']}-a{attempt}-{node}" for node in watch["nodes"]}
    handle = {"job": plan["id"], "attempt": attempt, "ids": containers if "image" in memo else {}}
    return record | {
        "format": 2,
        "place": {"output": plan["output"], "root": plan["local_output"], "sharing": sharing},
        "control": f"{plan['local_output']}/{OUR_FOLDER}/{plan['id']}",
        "handle": handle if record["launched"] else None,
        "image_ids": memo.get("pinned", {}),
        "watch": watch | {"nodes": {name: _progress(node) for name, node in watch["nodes"].items()}},
    }


def exit_report(frame: Json) -> Json:
    """Convert a node's last frame, of either format, to the current one."""
    return {"transient": frame.get("passing", False)} | frame


def _progress(node: Json) -> Json:
    end = node["end"] and node["end"] | {"exit_report": node["end"]["said"] and exit_report(node["end"]["said"])}
    return node | {"later_lines": node["strays"], "last_unframed": node["last_strays"], "end": end}
