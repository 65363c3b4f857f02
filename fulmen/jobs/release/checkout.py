"""What git knows of a project's folder: its commit, and whether it descends from the one that made a release."""

import logging
import os
import subprocess
from collections.abc import Collection, Mapping, Sequence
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
        self._root = self._top = root.resolve()
        self._contents_since: dict[str, set[str]] = {}
        #: Where git has the definitions and the weights, named from the project's folder.
        self._paths = {FOLDER, LOCK_FILE}
        #: The project's folder, named from the top of the repository, and escaped so that any database takes it.
        self.folder = ""
        #: The definition files, and the lock file, that differ from the commit.
        self.edited_files: set[str] = set()
        #: None unless git tracks some of the definitions.
        self.revision: GitRevision | None = None
        if any((folder / ".git").exists() for folder in (self._root, *self._root.parents)):
            try:
                self.revision = self._read_revision()
            except StorageError as error:
                _logger.warning("No commit is known for this project, so reverted definitions are held. %s", error)

    def add_weights(self, files: Mapping[str, Sequence[Path]]) -> None:
        """Compares each model's ONNX files with the commit too. Call it before asking anything else."""
        if self.revision is not None and files:
            edits = self._edits(self.revision.commit, {str(path) for paths in files.values() for path in paths})
            weights = {(model, edits[str(path)]) for model in files for path in files[model] if str(path) in edits}
            self.revision = self.revision._replace(weights=tuple(sorted(weights)))

    def lacks(self, commit: str) -> str | None:
        """Why the checkout cannot be said to descend from the commit. None if it does, or is at it."""
        if self.revision is None:
            return f"this folder is no git checkout, so it may be older than commit {commit[:10]}"
        if commit == self.revision.commit or commit in self._ancestors:
            return None
        if self._is_shallow:
            return f"this clone is too shallow to tell whether it descends from commit {commit[:10]}"
        return f"this checkout does not descend from commit {commit[:10]}"

    def is_behind(self, revision: GitRevision, name: str | None = None) -> str | None:
        """As `lacks`. If files were edited on top of the commit, the checkout also has to have had those edits."""
        if (cause := self.lacks(revision.commit)) or not (edits := revision.edits_to(name)):
            return cause
        assert self.revision is not None
        if revision.commit not in self._contents_since:
            listing = "rev-list", "--objects", "--no-object-names", "--full-history"
            found = self._git(*listing, self.revision.commit, f"^{revision.commit}", "--", *self._paths)
            self._contents_since[revision.commit] = set(found.split())
        if edits - self.revision.edits_to(name) <= self._contents_since[revision.commit]:
            return None
        return f"this checkout has never had the uncommitted edits to commit {revision.commit[:10]}"

    def precedes(self, commit: str) -> bool:
        """Whether the clone has the commit, and that descends from the checkout."""
        return commit in self._descendants

    def recent_ancestors(self, count: int) -> list[str]:
        """Newest first."""
        assert self.revision is not None
        return self._git("rev-list", "--skip=1", f"--max-count={count}", self.revision.commit, "--").split()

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
        if not (commit and self._git("ls-tree", commit, "--", *self._paths)):
            return None
        self._top = Path(self._git("rev-parse", "--show-toplevel").removesuffix("\n")).resolve()
        self.folder = ascii(os.path.relpath(self._root, self._top))
        edits = self._edits(commit, [*definition_files(self._root), LOCK_FILE])
        self.edited_files = set(edits)
        return GitRevision(commit, tuple(sorted(set(edits.values()))))

    def _edits(self, commit: str, files: Collection[str]) -> dict[str, str]:
        """The object ID of each file that differs from the commit. A link stands for the file that it names."""
        targets = {file: (self._root / file).resolve() for file in files if self._is_readable(file)}
        paths = {file: os.path.relpath(target, self._root) for file, target in targets.items()}
        inside = (path for file, path in paths.items() if targets[file].is_relative_to(self._top))
        self._paths.update(path for path in inside if not path.startswith(f"{FOLDER}/"))
        committed, listed = self._tree(commit, "", self._paths), list(paths.values())
        contents: list[str] = []
        for start in range(0, len(listed), _FILES_IN_A_COMMAND):
            contents += self._git("hash-object", "--", *listed[start : start + _FILES_IN_A_COMMAND]).split()
        return {file: id for file, id in zip(paths, contents, strict=True) if committed.get(paths[file]) != id}

    def _tree(self, commit: str, folder: str, paths: Collection[str]) -> dict[str, str]:
        """The object ID of each file under these paths, also in the submodules there."""
        objects = {}
        listing = self._git("ls-tree", "-r", "-z", commit, "--", *paths, folder=folder)
        for about, _, file in (entry.partition("\t") for entry in listing.split("\0") if entry):
            (mode, _, id), path = about.split(), folder + file
            objects[path] = id
            if mode == _SUBMODULE_MODE and (self._root / path / ".git").exists():
                # If the submodule does not have that commit, all its files count as edited.
                with suppress(StorageError):
                    objects |= self._tree(id, f"{path}/", ())
        return objects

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
    def _descendants(self) -> set[str]:
        assert self.revision is not None
        return set(self._git("rev-list", "--all", "--ancestry-path", f"^{self.revision.commit}", "--").split())

    @cached_property
    def _is_shallow(self) -> bool:
        return self._git("rev-parse", "--is-shallow-repository").strip() == "true"

    def _git(self, *arguments: str, folder: str = "") -> str:
        variables = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
        try:
            ended = subprocess.run(
                ["git", "--literal-pathspecs", *arguments],
                cwd=self._root / folder,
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
