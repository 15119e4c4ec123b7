"""Jobs that succeed, fail and hang, and every way to ask about them."""

import contextlib
import io
import re
import uuid

from common import IMAGE, new_client, options, raised, say, sdk, summary


def greet(shape, names):
    import os

    print("said", repr(shape), names[1], os.environ["WORD"], os.getcwd())


def fail():
    raise ValueError("bad batch")


def hang():
    import time

    time.sleep(600)


client, started = new_client(), []


def train(function, **settings):
    name = options.Name(f"same-{uuid.uuid4().hex[:10]}")
    started.append(client.train("small", trainer=sdk.CustomTrainer(func=function, **settings), options=[name]))
    say(f"{function.__name__} has its name", started[-1] == name.name)
    return name.name


def listed(runtime=None):
    return [name in [job.name for job in new_client().list_jobs(runtime)] for name in started]


def said(name, **settings):
    return re.findall("^said .*\n", "".join(client.get_job_logs(name, **settings)), re.MULTILINE)


try:
    runtime = client.get_runtime("small")
    say("runtime", repr(runtime))
    say("first runtimes", [repr(runtime) for runtime in client.list_runtimes()[:2]])
    say("unknown runtime", [raised(lambda: client.get_runtime("none")), raised(lambda: client.train("none"))])
    say("bad config", raised(lambda: sdk.TrainerClient("docker")))
    say("bad deadline", [raised(lambda value=value: options.ActiveDeadlineSeconds(value)) for value in (0, 1.5, True)])
    say("bad uri", raised(lambda: sdk.S3ModelInitializer("hf://a/b")))
    for option in (options.Annotations({"a": "b"}), options.TrainerCommand(["true"]), options.TrainerArgs(["x"])):
        trainer = sdk.CustomTrainer(fail, image=IMAGE)
        say(type(option).__name__, raised(lambda: client.train(trainer=trainer, options=[option])))  # noqa: B023
    for method in (client.get_job, client.delete_job, client.wait_for_job_status):
        say(f"{method.__name__} of none", raised(lambda method=method: method("none")))
    say("logs of none", raised(lambda: list(client.get_job_logs("none"))))

    good = train(greet, func_args={"shape": (2, 3), "names": {1: "one"}}, env={"WORD": "$HOME 'x'"})
    bad, slow = train(fail), train(hang)

    seen = []
    job = client.wait_for_job_status(good, polling_interval=1, callbacks=[seen.append])
    say("complete", summary(job))
    say("callback", [seen[-1] == job, {each.name for each in seen} == {good}])
    say("logs", [said(good), said(good, follow=True), len(list(client.get_job_logs(good)))])
    say("logs of no step", list(client.get_job_logs(good, step="node-7")))

    say("waiting on a failure", raised(lambda: client.wait_for_job_status(bad, polling_interval=1)))
    say("failed", summary(client.wait_for_job_status(bad, status={"Complete", "Failed"})))
    say("its error", "ValueError: bad batch" in "".join(client.get_job_logs(bad)))

    say("running", summary(client.wait_for_job_status(slow, status={"Running"}, polling_interval=1)))
    for timeout, interval in ((2, 1), (0, 1), (5, 0), (2, 2)):
        wait = lambda: client.wait_for_job_status(slow, timeout=timeout, polling_interval=interval)  # noqa: B023, E731
        say(f"timeout {timeout}, interval {interval}", raised(wait))
    say("listed", [listed(), listed(runtime), listed(client.get_runtime("torch-distributed"))])

    with contextlib.redirect_stdout(io.StringIO()) as text:
        returned = client.get_runtime_packages(runtime)
    patterns = (r"Python: (\d+\.\d+\.\d+)", r"(?m)^pip +(\S+)")
    say("packages", [returned, *(re.search(pattern, text.getvalue())[1] for pattern in patterns)])
finally:
    for name in started:
        client.delete_job(name)
say("deleted", [listed(), raised(lambda: client.get_job(good))])
