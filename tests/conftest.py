"""One behaviour suite, run against every engine: a test that takes `site` runs once for each."""

import logging
import os
import shutil
import tempfile

import pytest

# Before Prefect is imported, so that no test reads or writes the developer's own settings.
for name in [name for name in os.environ if name.startswith("PREFECT_") and name != "PREFECT_TRAINER_TEST_RUN"]:
    del os.environ[name]
OWNS_RUN = "PREFECT_TRAINER_TEST_RUN" not in os.environ
RUN = os.environ.setdefault("PREFECT_TRAINER_TEST_RUN", tempfile.mkdtemp(prefix="trainer-tests-") if OWNS_RUN else "")
os.environ.update(
    PREFECT_HOME=f"{RUN}/prefect",
    PREFECT_TRAINER_HOME=f"{RUN}/home",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLIENT_MAX_RETRIES="8",  # SQLite answers 503 now and then under load
    DO_NOT_TRACK="1",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from support import servers, sites  # noqa: E402

ALWAYS = ("process", "docker")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="every test on every engine, the slow ones too")
    parser.addoption("--engines", default=",".join((*sites.NAMES, sites.DIRECT)), help="only these engines")


def pytest_generate_tests(metafunc):
    if "site" in metafunc.fixturenames:
        test = metafunc.definition
        only = test.get_closest_marker("on")
        names = only.args if only else sites.NAMES
        if metafunc.config.getoption("--all"):
            names = [*names, sites.DIRECT] if "process" in names and "behaviour" in test.path.parts else names
        elif test.get_closest_marker("everywhere"):
            names = [name for name in names if name not in sites.ONLY_WHEN_NAMED or only]
        else:
            names = [name for name in names if name in ALWAYS] or names[:1]
        metafunc.parametrize("site", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    engines = config.getoption("--engines").split(",")

    def wanted(item):
        site = getattr(item, "callspec", None) and item.callspec.params.get("site")
        is_slow = item.get_closest_marker("slow") or any(site in mark.args for mark in item.iter_markers("slow_on"))
        is_long = item.get_closest_marker("long") and not os.environ.get("CI")
        return (not site or site in engines) and (config.getoption("--all") or not (is_slow or is_long))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_unconfigure():
    if OWNS_RUN:
        servers.stop_shared(RUN)
        shutil.rmtree(RUN, ignore_errors=True)


@pytest.fixture
def site(request, tmp_path, monkeypatch):
    """An engine to run jobs on, from an empty folder. Afterwards, nothing of those jobs may be left on it."""
    monkeypatch.setenv("PREFECT_TRAINER_HOME", str(tmp_path / "home"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    site = sites.open_site(request.param)
    yield site
    site.close(may_leave_jobs=bool(request.node.get_closest_marker("leaves_jobs")))


@pytest.fixture
def cli(capsys):
    """The command line in this process, which is quicker. Gives the exit status, standard output and standard error."""
    from prefect_trainer.cli import execute

    logger = logging.getLogger("prefect_trainer")
    before = logger.handlers, logger.propagate, logger.level

    def call(*argv):
        capsys.readouterr()
        return execute(argv), *capsys.readouterr()

    yield call
    logger.handlers, logger.propagate = before[:2]
    logger.setLevel(before[2])


@pytest.fixture
def prefect_server(monkeypatch):
    """The API address of a real Prefect server, which all tests share. Subprocesses use it too."""
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    url = servers.shared(RUN)
    monkeypatch.setenv("PREFECT_API_URL", url)
    with temporary_settings({PREFECT_API_URL: url}):
        yield url
    APILogWorker.drain_all()
