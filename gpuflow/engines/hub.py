"""Addresses on the Hugging Face hub, and fetching their files into its cache."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypeAlias

from gpuflow.engines import libraries
from gpuflow.errors import SpecError

PREFIX, SITE = "hf://", "https://huggingface.co/"
_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?(?:/(.*))?")
#: By repository and revision.
Commits: TypeAlias = dict[tuple[str, str | None], str]
_commits: ContextVar[Commits | None] = ContextVar("commits", default=None)


class Address(NamedTuple):
    repository: str
    revision: str | None
    #: Empty for the whole repository.
    file: str

    def __str__(self) -> str:
        return f"{PREFIX}{self.repository}{f'@{self.revision}' if self.revision else ''}"

    def fetch(self, file: str) -> Path:
        """The link in the hub's cache, which has the file's own name and neighbours."""
        if path := self.find(file):
            return path
        raise SpecError(f"{self} has no file '{file}'")

    def find(self, file: str, may_be_uncached: bool = False) -> Path | None:
        """None if there is no such file; with ``may_be_uncached``, also if the hub cannot be asked."""
        hub, commits = libraries.require("huggingface_hub", f"fetching {self}"), _commits.get()
        key = self.repository, self.revision
        commit = (commits or {}).get(key)
        try:
            # The cache also remembers which files a commit lacks.
            if commit and not isinstance(
                hub.try_to_load_from_cache(key[0], file, revision=commit), str | None
            ):
                return None
            path = Path(hub.hf_hub_download(key[0], file, revision=commit or self.revision))
        except Exception as error:  # the hub's errors share no base with those of its HTTP client
            kinds = hub.errors
            is_uncached = isinstance(error, kinds.LocalEntryNotFoundError)
            if may_be_uncached if is_uncached else isinstance(error, kinds.EntryNotFoundError):
                return None
            raise SpecError(self._explained(error, file)) from error
        if commits is not None:
            commits.setdefault(key, path.parents[file.count("/")].name)
        return path

    def _explained(self, error: BaseException, file: str) -> str:
        hub = libraries.require("huggingface_hub", f"fetching {self}")
        kinds = hub.errors
        login = "log in with `hf auth login`"
        if isinstance(error, kinds.GatedRepoError):
            return f"{self} is gated: accept its terms at {SITE}{self.repository}, and {login}"
        if isinstance(error, kinds.RevisionNotFoundError):
            return f"{PREFIX}{self.repository} has no revision '{self.revision}'"
        if isinstance(error, kinds.HFValidationError):
            return f"'{self.repository}' is no name of a repository: write hf://OWNER/REPO"
        answer = getattr(error, "response", getattr(error.__cause__, "response", None))
        if getattr(answer, "status_code", None) in (401, 403, 404):
            return f"the hub does not give {self}: check the name, and for a private or gated model {login}"
        if hub.constants.HF_HUB_OFFLINE:
            return f"cannot fetch '{file}' from {self}: it is not in the cache, and HF_HUB_OFFLINE is set"
        reason = " ".join(str(error.__cause__ or error).split())[:200].rstrip(".")
        return f"cannot fetch '{file}' from {self}, and it is not in the cache: check the network ({reason})"


def parse(text: str) -> Address:
    if not (found := _ADDRESS.fullmatch(text)):
        raise SpecError(f"'{text}' names no repository: write hf://OWNER/REPO, or hf://OWNER/REPO/FILE")
    return Address(found[1], found[2], found[3] or "")


def fetch(text: str) -> Path:
    if not (address := parse(text)).file:
        raise SpecError(f"'{text}' does not name a file: write hf://OWNER/REPO/FILE")
    return address.fetch(address.file)


@contextlib.contextmanager
def pinning(commits: Commits) -> Iterator[None]:
    """Meanwhile, all files of a repository come from one commit, and the hub is asked for that only once."""
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)
