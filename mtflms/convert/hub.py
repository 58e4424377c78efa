"""A model's files on the Hugging Face Hub, or in the Hub's cache when the Hub is out of reach."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, utils

from mtflms.errors import ConfigError


class NotCachedError(ConfigError):
    """Neither the Hub nor its cache gives a file.

    Attributes:
        may_be_absent: The user has asked for the cache alone, and nothing in it says that the model has the file.
    """

    may_be_absent = False


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None

    def first_of(self, files: Sequence[str]) -> Path | None:
        """Fetches the first of these files that is to be had. None means that the model is known to have none."""
        uncached: dict[str, bool | None] = {}
        for file in files:
            try:
                return self._fetch(file)
            except utils.LocalEntryNotFoundError:  # Offline, the client says this of an absent file too.
                if (exists := self._exists_by_cache(file)) is not False:
                    uncached[file] = exists
            except utils.EntryNotFoundError:
                continue
        if uncached:
            raise self._not_cached(uncached)
        return None

    def _fetch(self, file: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        except utils.EntryNotFoundError:
            raise
        except utils.RevisionNotFoundError:
            problem, fix = f"it has no revision {self.revision!r}", "Check --revision."
        except (utils.RepositoryNotFoundError, utils.HFValidationError):
            problem = "there is no such folder here, and no such model on the Hub that you may read"
            fix = "Check the name. For a private or gated model, set HF_TOKEN."
        except Exception as error:  # Each version of the client has its own HTTP library, with its own errors.
            problem, fix = " ".join(str(error).split()), "Check the network and the free disk space, and try again."
        raise ConfigError(f"Cannot fetch {file} of {self.name}: {problem}.", fix)

    def _exists_by_cache(self, file: str) -> bool | None:
        """A request for an absent file leaves a marker, and a recent `snapshot_download` a list of all files."""
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        if cached is huggingface_hub._CACHED_NO_EXIST:
            return False
        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            with contextlib.suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
                listed = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
                return any(entry.path == file for entry in listed)
        return None

    def _not_cached(self, files: dict[str, bool | None]) -> NotCachedError:
        wanted = f"{' or '.join(files)} of {self.name}" + (f" at {self.revision}" if self.revision else "")
        if not constants.HF_HUB_OFFLINE:
            return NotCachedError(
                f"Cannot fetch {wanted}: the Hub did not answer, or refused.",
                "Check the name and the network, or give a folder. To use the cache as it is, set HF_HUB_OFFLINE=1.",
            )
        download = ["hf", "download", self.name, *(["--revision", self.revision] if self.revision else [])]
        error = NotCachedError(
            f"HF_HUB_OFFLINE is set, and the cache in {constants.HF_HUB_CACHE} has no {wanted}.",
            f"Check the name and --revision. Unset HF_HUB_OFFLINE, or fill the cache with: {shlex.join(download)}",
        )
        error.may_be_absent = not any(files.values())
        return error
