"""The exception is the cause, at once, whoever prints it."""

import pytest

from support import frameworks

THREAD = "import threading, time\nthreading.Thread(target=time.sleep, args=(600,)).start()\n"
FAIL = "def main():\n    raise ValueError('batch size must be even')\n"
SCRIPTS = {
    "rich": f"import rich.traceback\nrich.traceback.install()\n{FAIL}main()",
    "raised again": f"import rich.traceback\nrich.traceback.install()\n{FAIL}try: main()\nexcept Exception: raise",
    "typer": f"import typer\n{FAIL}typer.run(main)",
    "hydra": f"import hydra\n{FAIL}hydra.main(version_base=None)(lambda config: main())()",
}


def fail(site, script, **fields):
    return site.fail(script="train.py", files={"train.py": script}, code=False, timeout=100, **fields).failure


@pytest.mark.on("process")
@pytest.mark.parametrize("library", SCRIPTS)
def test_a_library_prints_it_while_a_thread_lives_on(site, library):
    failure = fail(site, THREAD + SCRIPTS[library], **frameworks.fields(site))
    assert (failure.kind, failure.exit_code, failure.message) == ("error", 1, "ValueError: batch size must be even")
    assert "raise ValueError" in failure.traceback


@pytest.mark.on("process")
def test_an_exit_code_is_kept_when_a_thread_lives_on(site):
    failure = fail(site, f"{THREAD}{FAIL}import sys\ntry:\n    main()\nexcept ValueError:\n    sys.exit(3)")
    assert failure.message == "exited with code 3: ValueError: batch size must be even"


@pytest.mark.on("process")
def test_a_script_prints_it_and_raises_system_exit(site):
    script = f"{FAIL}import traceback\ntry:\n    main()\nexcept ValueError:\n"
    script += "    traceback.print_exc()\n    raise SystemExit(1)"
    assert fail(site, script).message == "ValueError: batch size must be even"


@pytest.mark.on("process")
def test_an_exit_that_is_caught_fails_nothing(site):
    script = f"""
import sys, threading, time
{FAIL}
def finish():
    threading.main_thread().join()
    time.sleep(1)
    print("finished")
threading.Thread(target=finish).start()
try:
    try:
        main()
    except ValueError as error:
        sys.last_value = error
        sys.exit(2)
except SystemExit:
    pass
"""
    result = site.run(script="train.py", files={"train.py": script}, code=False)
    assert site.lines(result.id) == ["finished"]
