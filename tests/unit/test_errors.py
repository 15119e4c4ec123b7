"""An error reaches a caller in another process, as with a process pool, whole."""

import pickle

import pytest

from prefect_trainer.spec.errors import DamagedRecord, SetupError
from prefect_trainer.transports import kubernetes
from prefect_trainer.transports.containers import api


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (api.Refused(403, "docker: no"), "docker: no"),
        (kubernetes.Refused(403, "no"), "Kubernetes refused: no"),
        (kubernetes._Busy("later", 3), "later"),
        (SetupError("no index", transient=True), "no index"),
        (DamagedRecord("a"), "The record of job a is damaged. Remove it with `prefect-trainer delete a`."),
    ],
)
def test_an_error_with_fields_survives_pickling(error, text):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), text, vars(error))
