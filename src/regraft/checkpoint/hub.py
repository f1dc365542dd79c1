"""A model on the Hugging Face Hub, fetched a file at a time as each is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from regraft.checkpoint.header import INDEX_FILE, WEIGHTS_FILE, Entry, dtype_name, read_header
from regraft.checkpoint.side_files import SIDE_FILES
from regraft.errors import UserError


class HubModel:
    def __init__(self, name: str) -> None:
        self._name = name
        with self._explained():
            self._snapshot = Path(hub.hf_hub_download(name, "config.json")).parent
        self._revision = self._snapshot.name  # so that every file comes from one commit

    def __str__(self) -> str:
        return self._name

    @cached_property
    def folder(self) -> Path:
        with self._explained(), hub.utils.disable_progress_bars():
            hub.snapshot_download(self._name, revision=self._revision, allow_patterns=list(SIDE_FILES))
        return self._snapshot

    def file(self, name: str) -> Path | None:
        with self._explained():
            try:
                return Path(hub.hf_hub_download(self._name, name, revision=self._revision))
            except errors.RemoteEntryNotFoundError:
                return None

    def entries(self, name: str) -> dict[str, Entry] | None:
        if (self._snapshot / name).is_file():
            return read_header(self._snapshot / name)[0]
        if name == WEIGHTS_FILE and (self._snapshot / INDEX_FILE).is_file():
            return None  # known to be sharded, and asking would fail offline
        with self._explained():
            try:
                header = hub.parse_safetensors_file_metadata(self._name, name, revision=self._revision)
            except errors.RemoteEntryNotFoundError:
                return None
        return {
            tensor: Entry(tuple(info.shape), dtype_name(info.dtype), *info.data_offsets)
            for tensor, info in header.tensors.items()
        }

    def version(self, name: str) -> str:
        return self._revision

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = self._name
        try:
            yield
        except errors.GatedRepoError:
            raise UserError(f"{name} is gated. Accept its terms on the Hub, then run: hf auth login") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise UserError(f"{name} is neither a folder nor a model on the Hub that you can read.") from None
        except errors.RemoteEntryNotFoundError:
            raise UserError(f"{name} is neither a folder nor a model on the Hub with a config.json.") from None
        except (errors.LocalEntryNotFoundError, hub.utils.httpx.HTTPError, errors.OfflineModeIsEnabled):
            raise UserError(
                f"{name} is not a folder, and could not be fetched from the Hub. Check the name and your connection."
            ) from None
        except errors.SafetensorsParsingError as error:
            raise UserError(f"{name} has a damaged weights file: {error}") from None
