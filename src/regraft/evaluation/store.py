"""What models have answered, kept so that a later or a stopped evaluation need not ask again.

It lies in the user's cache folder, which only they can read, and never in a model's folder, which may be published.
A prompt is known only by its digest. Each file has a checksum that covers its name, so one that is damaged or misplaced
counts as missing.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch

from regraft.checkpoint.output import cache_folder
from regraft.evaluation.requests import Passage, Reply, Request, Response
from regraft.terminal import say_once

_UNUSED_SECONDS = 30 * 24 * 3600  # after which a model's responses are deleted
_CHECKSUM_BYTES = 32


class ResponseStore:
    def __init__(self, identity: str) -> None:
        """`identity` has all that a response depends on, apart from its request."""
        self._folder = cache_folder() / "replies" / hashlib.sha256(identity.encode()).hexdigest()[:32]
        with suppress(OSError):
            os.utime(self._folder)
        with suppress(OSError):
            for folder in self._folder.parent.iterdir():
                if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                    shutil.rmtree(folder)

    def read(self, request: Request, stop: Collection[int]) -> Response | None:
        """Return the stored response. A greedy reply also serves a request that would have cut it shorter."""
        path = self._path(request)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != _checksum(path, content):
            return None
        if isinstance(request, Passage):
            return safetensors.torch.load(content)["response"]
        tokens, likeliest = json.loads(content)
        for count in range(1, len(tokens) + 1):
            if request.is_answered_by(tokens[:count], stop):
                return Reply(tokens[:count], [dict(step) for step in likeliest[:count]])
        return None

    def write(self, request: Request, response: Response) -> None:
        if isinstance(response, Reply):
            content = json.dumps([response.tokens, [list(step.items()) for step in response.likeliest]]).encode()
        else:
            content = safetensors.torch.save({"response": response.contiguous()})
        path = self._path(request)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
                draft.write(_checksum(path, content) + content)
            Path(draft.name).replace(path)
        except OSError as error:
            say_once(f"Replies cannot be stored in {self._folder.parent} ({error.strerror}), so none will be reused.")

    def _path(self, request: Request) -> Path:
        wanted = f"{request.scored} {request.hidden}" if isinstance(request, Passage) else "reply"
        digest = hashlib.sha256(f"{wanted}\n".encode() + np.array(request.tokens, dtype="<i4").tobytes())
        return self._folder / digest.hexdigest()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + content).digest()
