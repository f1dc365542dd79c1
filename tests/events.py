"""Events of a run that can be seen from outside it, to count them or to stop the run at one.

    with counted(update) as updates:
        regraft.distill(...)
    with stopped_at(message("2-align"), 1):
        regraft.distill(...)

An event is a function that takes a callback and returns a context manager, within which the callback is called just
before each occurrence. No event knows a name inside regraft, so tests that use them outlive its refactorings.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook


def update(callback):
    """An optimiser step. An alignment takes one for each new mixer in each of its steps."""
    return register_optimizer_step_pre_hook(lambda *_: callback())


def rename(pattern="*"):
    """A file or folder that matches `pattern` appears under its name. That is how all work is saved."""

    @contextmanager
    def event(callback):
        def watched(original):
            def move(source, target, **keywords):
                if Path(target).match(pattern):
                    callback()
                return original(source, target, **keywords)

            return move

        with patch("os.rename", watched(os.rename)), patch("os.replace", watched(os.replace)):
            yield

    return event


def message(text):
    """`text` is written to standard error."""

    def event(callback):
        return patch("sys.stderr", _WatchedStream(sys.stderr, text, callback))

    return event


class _WatchedStream:
    def __init__(self, stream, text, callback):
        self._stream, self._text, self._callback = stream, text, callback

    def write(self, text):
        if self._text in text:
            self._callback()
        return self._stream.write(text)

    def __getattr__(self, name):
        return getattr(self._stream, name)


class Counter:
    count = 0

    def add_one(self):
        self.count += 1


@contextmanager
def counted(event):
    """Gives an object whose `count` is the number of occurrences so far."""
    counter = Counter()
    with event(counter.add_one):
        yield counter


@contextmanager
def interrupting(event, number=1):
    """Presses Ctrl-C just before the `number`-th occurrence. For the `cli` fixture, which turns that into a status."""
    counter = Counter()

    def interrupt():
        counter.add_one()
        if counter.count == number:
            raise KeyboardInterrupt

    with event(interrupt):
        yield


@contextmanager
def stopped_at(event, number=1):
    """The block is interrupted just before the `number`-th occurrence. The test fails if there is none."""
    with pytest.raises(KeyboardInterrupt), interrupting(event, number):
        yield
