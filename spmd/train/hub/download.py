"""Fetches a model's files from Hugging Face, all at one revision."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from spmd.errors import Error
from spmd.train.defaults import PRESETS, hub_library


class Repository:
    """The revision is that of the file `first`: the cached one, or else the newest. `folder` is its snapshot."""

    def __init__(self, name: str, first: str) -> None:
        self.name, self._first, self._hub = name, first, hub_library("huggingface_hub")
        try:
            cached = self._hub.try_to_load_from_cache(name, first)
            self.folder = Path(cached if isinstance(cached, str) else self._hub.hf_hub_download(name, first)).parent
        except Exception as error:
            self._refuse_gated(error)
            raise Error(
                f"{name!r} is no folder, no built-in model ({', '.join(PRESETS)}), and its {first} cannot be "
                f"fetched from Hugging Face ({_cause(error)}). Check the name and the network, log in with "
                "`hf auth login` if it is private, or give a folder. Names look like distilbert/distilgpt2."
            ) from None

    @property
    def is_offline(self) -> bool:
        return self._hub.is_offline_mode()

    def fetch(self, file: str, is_usual: bool = False) -> None:
        """Puts the file in `folder`, if the revision has it.

        Without the hub, a file that the cache lacks counts as missing, unless it `is_usual` or another revision has it.
        """
        # Any answer but a path means that the cache knows the file to be missing.
        if self._hub.try_to_load_from_cache(self.name, file, revision=self.folder.name) is not None:
            return
        if self._outage is None:
            try:
                self._hub.hf_hub_download(self.name, file, revision=self.folder.name)
            except Exception as error:
                self._refuse_gated(error)
                if _status(error) != 404:
                    raise Error(f"Cannot fetch {file} of {self.name} ({_cause(error)}). Try again.") from None
            return
        unreachable = f"Hugging Face cannot be reached ({_cause(self._outage)})"
        if others := sorted(self.folder.parent.glob(f"*/{file}")):
            self._refuse_gated(self._outage)
            raise Error(
                f"The cache has {file} of {self.name} only for another revision than its {self._first}, and "
                f"{unreachable}. Go online once, or name that revision's folder, {others[0].parent}."
            )
        if is_usual and not self.is_offline:
            self._refuse_gated(self._outage)
            raise Error(
                f"The cache has no {file} of {self.name}, and {unreachable}. Check the network, or set "
                "HF_HUB_OFFLINE=1 to use the cache as it is."
            )

    def has(self, file: str) -> bool:
        """Asks without fetching."""
        return self._failure(file) is None

    @cached_property
    def _outage(self) -> Exception | None:
        """One quick request, where each download would try again and again."""
        return self._failure(self._first)

    def _failure(self, file: str) -> Exception | None:
        try:
            self._hub.get_hf_file_metadata(self._hub.hf_hub_url(self.name, file, revision=self.folder.name))
        except Exception as error:
            return error
        return None

    def _refuse_gated(self, error: Exception) -> None:
        if isinstance(error, hub_library("huggingface_hub.errors").GatedRepoError):
            raise Error(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, and log in with "
                "`hf auth login` or set HF_TOKEN."
            ) from None


def cache_of(name: str) -> Path:
    """The folder in which the cache keeps a repository's revisions."""
    return Path(hub_library("huggingface_hub.constants").HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _status(error: BaseException) -> int | None:
    """A mirror's answer lacks the hub's own headers, so the library wraps it in an error about the network."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _cause(error: Exception) -> str:
    return f"HTTP status {status}" if (status := _status(error)) else type(error.__cause__ or error).__name__
