"""What git knows of a project's folder: its commit, and whether it descends from the one that made a release."""

import logging
import os
import subprocess
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fulmen.errors import StorageError
from fulmen.jobs.release.loader import FOLDER, definition_files
from fulmen.platform.registry.records import LOCK_FILE, GitRevision

_TIMEOUT_SECONDS = 120
_FILES_IN_A_COMMAND = 200
#: A hook is run with these, and they would make git take the project's folder for the top of the repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
#: How `git ls-files` marks a submodule, and a file that a sparse checkout leaves out.
_SUBMODULE_MODE, _SPARSE_TAG = "160000", "S"

_logger = logging.getLogger("fulmen.release")


class Checkout:
    """It only reads the repository. The project may be in any folder of one, or in none."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._contents_since: dict[str, set[str]] = {}
        #: None unless git tracks some of the definitions.
        self.revision: GitRevision | None = None
        if any((folder / ".git").exists() for folder in (root, *root.parents)):
            try:
                self.revision = self._read_revision()
            except StorageError as error:
                _logger.warning("No commit is known for this project, so reverted definitions are held. %s", error)

    def lacks(self, commit: str) -> str | None:
        """Why the checkout cannot be said to descend from the commit. None if it does, or is at it."""
        if self.revision is None:
            return f"this folder is no git checkout, so it may be older than commit {commit[:10]}"
        if commit == self.revision.commit or commit in self._ancestors:
            return None
        if self._is_shallow:
            return f"this clone is too shallow to tell whether it descends from commit {commit[:10]}"
        return f"this checkout does not descend from commit {commit[:10]}"

    def is_behind(self, revision: GitRevision) -> str | None:
        """As `lacks`. If files were edited on top of the commit, the checkout also has to have had those edits."""
        if (cause := self.lacks(revision.commit)) or not revision.edits:
            return cause
        assert self.revision is not None
        if revision.commit not in self._contents_since:
            listing = "rev-list", "--objects", "--no-object-names", "--full-history"
            found = self._git(*listing, self.revision.commit, f"^{revision.commit}", "--", FOLDER, LOCK_FILE)
            self._contents_since[revision.commit] = {*found.split(), *self.revision.edits}
        if self._contents_since[revision.commit].issuperset(revision.edits):
            return None
        return f"this checkout has never had the uncommitted edits to commit {revision.commit[:10]}"

    @cached_property
    def later_commits(self) -> set[str]:
        """Those in the clone that descend from the checkout. Edits make it newer than any of them."""
        if self.revision is None or self.revision.edits:
            return set()
        return set(self._git("rev-list", "--all", "--ancestry-path", f"^{self.revision.commit}", "--").split())

    def absent_part(self) -> str | None:
        """A path among the definitions that nobody has deleted, and that this clone lacks all the same."""
        listing = self._git("ls-files", "--stage", "-t", "-z", "--", FOLDER) if self.revision else ""
        for about, _, file in (entry.partition("\t") for entry in listing.split("\0") if entry):
            tag, mode, *_ = about.split()
            path = self._root / file
            if mode == _SUBMODULE_MODE and path.is_dir() and not any(path.iterdir()):
                return file
            if (tag == _SPARSE_TAG or path.is_symlink()) and not path.exists():
                return file
        return None

    def _read_revision(self) -> GitRevision | None:
        # Before the first commit, this prints nothing.
        commit = self._git("rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--").strip()
        listing = self._git("ls-tree", "-r", "-z", commit, "--", FOLDER, LOCK_FILE) if commit else ""
        entries = (entry.partition("\t") for entry in listing.split("\0") if entry)
        committed = {file: about.split()[2] for about, _, file in entries}
        if not committed:
            return None
        files = [file for file in (*definition_files(self._root), LOCK_FILE) if self._is_readable(file)]
        contents: list[str] = []
        for start in range(0, len(files), _FILES_IN_A_COMMAND):
            contents += self._git("hash-object", "--", *files[start : start + _FILES_IN_A_COMMAND]).split()
        edits = {content for file, content in zip(files, contents, strict=True) if committed.get(file) != content}
        return GitRevision(commit, tuple(sorted(edits)))

    def _is_readable(self, file: str) -> bool:
        with suppress(OSError), (self._root / file).open("rb"):
            return True
        return False

    @cached_property
    def _ancestors(self) -> set[str]:
        """They are listed whole, so that git is never handed a commit from the registry that it would try to fetch."""
        assert self.revision is not None
        return set(self._git("rev-list", self.revision.commit, "--").split())

    @cached_property
    def _is_shallow(self) -> bool:
        return self._git("rev-parse", "--is-shallow-repository").strip() == "true"

    def _git(self, *arguments: str) -> str:
        variables = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
        try:
            ended = subprocess.run(
                ["git", *arguments],
                cwd=self._root,
                env=variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise StorageError(f"git cannot be run: {error}") from None
        if ended.returncode:
            said = ended.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise StorageError(f"git {arguments[0]} failed with {said!r}.")
        return os.fsdecode(ended.stdout)
