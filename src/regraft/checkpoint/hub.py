"""A model on the Hugging Face Hub, fetched a file at a time as each is needed."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status, http_backoff, httpx

from regraft.checkpoint.header import ADAPTER_CONFIG, MAX_HEADER_BYTES, OVERLAY_CONFIG, Entry, parse_header
from regraft.checkpoint.location import Folder, Unreachable
from regraft.checkpoint.side_files import QUANTISATION_FILES, REPORT, SIDE_FILES
from regraft.errors import UserError

_CONFIGS = ["config.json", ADAPTER_CONFIG, OVERLAY_CONFIG]
_FAILURES = (
    httpx.HTTPError,
    errors.LocalEntryNotFoundError,
    errors.OfflineModeIsEnabled,
    errors.HFValidationError,
)


class HubModel:
    """A repository, given as `NAME` or `NAME@REVISION`. A request is retried after a 429 or a server's error."""

    def __init__(self, given: str) -> None:
        self._given = given
        self._name, _, revision = given.partition("@")
        paths = (self._ask(hub.hf_hub_download, config, revision=revision or None) for config in _CONFIGS)
        if not (path := next(filter(None, paths), None)):
            raise UserError(f"{given} is neither a folder nor a model on the Hub with a config.json.")
        self._cache = Folder(Path(path).parent)
        self._commit = self._cache.folder.name  # so that every file comes from one commit
        self._ask(_check_listing, self._commit)
        # A snapshot shows, even offline, that there is no adapter. A request for the one file would fail.
        self._fetch(_CONFIGS)

    def __str__(self) -> str:
        return self._given

    @cached_property
    def folder(self) -> Path:
        self._fetch([*SIDE_FILES, *QUANTISATION_FILES, REPORT])
        return self._cache.folder

    def file(self, name: str) -> Path | None:
        if name in _CONFIGS:
            return self._cache.file(name)
        if self._lacks(name):
            return None
        path = self._ask(hub.hf_hub_download, name, revision=self._commit)
        return path and Path(path)

    def entries(self, name: str) -> dict[str, Entry] | None:
        if self._cache.file(name):
            return self._cache.entries(name)
        if self._cache.file(f"{name}.index.json"):
            return None  # known to be sharded, and asking would fail offline
        if not (opening := self.span(name, 0, 8)):
            return None
        length = min(int.from_bytes(opening, "little"), MAX_HEADER_BYTES)
        return parse_header(self.span(name, 8, length), f"{self}/{name}")

    def span(self, name: str, start: int, size: int) -> bytes:
        if self._cache.file(name):
            return self._cache.span(name, start, size)
        return self._ask(_ranged, name, self._commit, start, size) or b""

    def _lacks(self, name: str) -> bool:
        """Whether the commit's cached listing shows that there is no such file. Asking for it would fail offline."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            return all(each.path != name for each in hub.get_cached_repo_tree(self._name, revision=self._commit))
        return False

    def _fetch(self, patterns: Iterable[str]) -> None:
        with disable_progress_bars():
            self._ask(hub.snapshot_download, revision=self._commit, allow_patterns=list(patterns))

    def _ask(self, request: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Return `request(repository, ...)`, or None if there is no such file."""
        for pause in (1, 2, 4, 8, None):
            try:
                return request(self._name, *arguments, **options)
            except errors.RemoteEntryNotFoundError:
                break
            except _FAILURES as error:
                # The client waits out a 429 itself, but gives up on a download at a server's first error.
                if not (pause and isinstance(error, errors.HfHubHTTPError) and error.response.status_code >= 500):
                    raise _refusal(self._given, error) from None
                time.sleep(pause)
        return None


def _check_listing(repository: str, commit: str) -> None:
    """Raise if the Hub refuses to list the files, since `snapshot_download` would take the cached ones for all."""
    try:
        hub.get_cached_repo_tree(repository, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        with suppress(httpx.TransportError, errors.OfflineModeIsEnabled):
            hub.list_repo_files(repository, revision=commit)


def _ranged(repository: str, name: str, commit: str, start: int, size: int) -> bytes:
    url = hub.hf_hub_url(repository, name, revision=commit)
    headers = build_hf_headers() | {"range": f"bytes={start}-{start + size - 1}"}
    response = http_backoff("GET", url, headers=headers, timeout=60, retry_on_status_codes=429)
    hf_raise_for_status(response)
    # HTTP lets a server ignore a range and send everything.
    return response.content if response.status_code == 206 else response.content[start : start + size]


def _refusal(given: str, error: Exception) -> UserError:
    name, _, revision = given.partition("@")
    # A file that is not in the cache is reported as that, with the server's answer as its cause.
    answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    status = answer.status_code if answer else 0
    if isinstance(error, errors.GatedRepoError):
        return UserError(f"{name} is gated. Accept its terms on the Hub, then run: hf auth login")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UserError(f"{name} is neither a folder nor a model on the Hub that you can read.")
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{name} has no branch, tag or commit '{revision}'.")
    if status in (401, 403):
        return UserError(
            f"the Hub refused access to {name} ({status}). Check that your token may read it (hf auth whoami), "
            "and that no proxy or mirror blocks it."
        )
    if status == 429 or status >= 500:
        return UserError(f"the Hub still answered {status} for {name} after several tries. Try again in a few minutes.")
    return Unreachable(
        f"{given} is not a folder, and could not be fetched from the Hub. Check the name and your connection."
    )
