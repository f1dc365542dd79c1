"""Real processes on loopback. They are forked from one server, so torch is imported once for them all."""

import multiprocessing
import os
import signal
import tempfile
from multiprocessing.connection import wait
from pkgutil import resolve_name

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["regraft.pipeline.distill", "torch._dynamo", "transformers.tokenization_utils_tokenizers", "tests.training.cases"]
)


def launch(ranks, work, *arguments):
    """Run `work(*arguments)` on each rank and return the first exit code that is not zero, or zero.

    As under torchrun, when one rank fails the others are killed.
    """
    with tempfile.TemporaryDirectory() as scratch:
        settings = ranks, scratch, dict(os.environ), work, arguments
        processes = [_context.Process(target=_as_rank, args=(rank, *settings)) for rank in range(ranks)]
        for process in processes:
            process.start()
        try:
            running = {process.sentinel: process for process in processes}
            while running:
                ended = wait(list(running), timeout=900)
                assert ended, "the ranks are waiting for each other"
                for process in [running.pop(sentinel) for sentinel in ended]:
                    process.join()
                    if process.exitcode:
                        return process.exitcode
            return 0
        finally:
            for process in processes:
                process.kill()
                process.join()


def _as_rank(rank, ranks, scratch, environment, work, arguments):
    import torch.distributed as dist

    # The server has the environment of whichever test came first, and that would decide this one's dtype.
    os.environ.clear()
    os.environ.update(environment)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="")
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
        dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=ranks)
    work(*arguments)


def run_all(runs):
    from regraft import distill

    for run in runs:
        distill(**run)


def run_until_killed(run, owner, function, call):
    """SIGKILL this process as `owner.function` is entered for the `call`-th time."""
    original, calls = getattr(resolve_name(owner), function), 0

    def fatal(*args, **kwargs):
        nonlocal calls
        calls += 1
        if calls == call and os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(resolve_name(owner), function, fatal)
    run_all([run])
