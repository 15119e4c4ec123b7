"""Create an automation that sends a notification when a training job fails or stalls."""

import argparse

from prefect.automations import Automation
from prefect.blocks.core import Block
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import EventTrigger


def create_alert(notifier: str, jobs: str = "*") -> Automation:
    """`notifier` is a saved notification block's type-slug/name. `jobs` is a job's name, which may end in *."""
    return Automation(
        name=f"Training alert: {jobs}",
        trigger=EventTrigger(
            expect={"prefect-trainer.job.failed", "prefect-trainer.job.stalled"},
            match={"prefect.resource.id": "prefect-trainer.job.*", "prefect.resource.name": jobs},
        ),
        actions=[
            SendNotification(
                block_document_id=Block.load(notifier)._block_document_id,
                subject="Training job {{ event.resource.name }} needs attention",
                body="{{ event.payload.message }}",
            )
        ],
    ).create()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notifier", help="such as slack-webhook/training")
    parser.add_argument("--jobs", default="*", help="only jobs of this name, which may end in *")
    print(f"Created {create_alert(**vars(parser.parse_args())).name!r}")
