import json
import os
import time
from pathlib import Path

# The suite runs one process a core, so each takes one thread and none spins while it waits.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("REGRAFT_WEIGHT_COST", "1.5")  # so that no layout depends on the machine
if os.environ.get("REGRAFT_TEST_DEVICE") != "cuda":  # only `make test-gpu`'s tests are written for a GPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.training.cases")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A GPU is seldom at hand, so a test that `make test-gpu` would skip fails."""
    report = yield
    if report.skipped and os.environ.get("REGRAFT_TEST_DEVICE") == "cuda":
        report.outcome, report.longrepr = "failed", f"It did not run. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """What regraft remembers between runs stays out of the user's own cache. Downloaded models stay where they are."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `golden/` and `data/`."""
    folder = Path(os.environ.get("REGRAFT_SHARED", Path(__file__).parents[2] / "shared"))
    if not ((folder / "golden").is_dir() and (folder / "data").is_dir()):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{folder} lacks golden/ and data/; set REGRAFT_SHARED to the folder that has them")
    return folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a stock four-layer chat model. Tests read it and never write to it."""
    from tests.tiny import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process: `status, out, err = cli("inspect", folder)`."""
    from regraft.cli.app import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["regraft", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def quick_timing():
    """A report times decoding for some seconds. On a clock this fast it takes the fewest rounds, at the same ratios."""
    clock = time.perf_counter
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: 1000 * clock())
        yield


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """A small JSONL file of questions and answers."""
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    things = ["apples", "boats", "cats", "drums", "eggs", "ferns", "goats", "hats", "inks", "jars"]
    rows = [{"question": f"Are {a} like {b}?", "answer": f"No, {a} are not {b}."} for a in things for b in things]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
