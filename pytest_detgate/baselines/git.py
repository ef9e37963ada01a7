"""Read-only access to the files of a git revision. Nothing is fetched."""

import os
import re
import shlex
import subprocess
from pathlib import Path, PurePosixPath

from ..datasets.files import MAX_JSON_BYTES, read_bytes
from ..errors import DetgateError
from ..inference.model_file import normalize_model_path

_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid sha256:([0-9a-f]{64})\s")
# A partial clone would otherwise download missing objects. Older releases of git support only the second variable.
_OFFLINE_VARIABLES = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
# Git sets these for its hooks, where they would make every directory look like the root of the repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitRevision:
    """The commit `name` in the repository that contains `project_directory`. Paths are those in the working tree."""

    def __init__(self, name: str, project_directory: Path) -> None:
        self.name = name
        process = _run_git(project_directory, "rev-parse", "--show-toplevel")
        if process.returncode:
            raise DetgateError(
                f"detgate_base_ref is {name}, but git cannot read a repository at {project_directory}: "
                f"{os.fsdecode(process.stderr).strip()}\nRun the tests in a git checkout, or remove detgate_base_ref."
            )
        self._root = Path(os.fsdecode(process.stdout).rstrip("\n"))
        self._commit = _query(self._root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        if not self._commit:
            raise DetgateError(
                f"detgate_base_ref is {name}, which this clone does not have, and nothing is ever fetched. "
                f"Check the name, or run `{self._format_fetch_command()}`."
            )

    def read_file(self, path: Path) -> bytes | None:
        """Return the content of `path`, or None if the revision has no such file."""
        tree_path = self._to_tree_path(path)
        content = self._read_blob(tree_path)
        if content is None:
            self._validate_not_in_dvc(tree_path)
        self._validate_not_ignored(tree_path)
        return content

    def copy_path(self, path: Path, destination: Path) -> bool:
        """Write the file or directory `path` to `destination`, and return whether the revision has it."""
        tree_path = self._to_tree_path(path)
        files = self._list_tree(tree_path)
        if not files:
            self._validate_not_in_dvc(tree_path)
        self._validate_not_ignored(tree_path)
        for file in files:
            if (content := self._read_blob(file)) is not None:
                target = destination / file.relative_to(tree_path)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
        return destination.exists()

    def list_sibling_names(self, path: Path) -> list[str]:
        directory = self._to_tree_path(path).parent
        return [file.name for file in self._list_tree(directory) if file.parent == directory]

    def _list_tree(self, tree_path: PurePosixPath) -> list[PurePosixPath]:
        arguments = "--literal-pathspecs", "ls-tree", "-rz", "--name-only", self._commit, "--", str(tree_path)
        process = _run_git(self._root, *arguments)
        if process.returncode:
            reason = os.fsdecode(process.stderr).strip()
            raise DetgateError(f"git cannot read {self.name}: {reason}\nFetch it completely, and try again.")
        files = [PurePosixPath(os.fsdecode(name)) for name in process.stdout.split(b"\0") if name]
        return [file for file in files if ".." not in file.parts]

    def _to_tree_path(self, path: Path) -> PurePosixPath:
        directory = next(parent for parent in path.parents if parent.is_dir())
        if Path(_query(directory, "rev-parse", "--show-toplevel")) != self._root:
            raise DetgateError(
                f"{path} is not in the repository {self._root} itself, so it cannot be read at {self.name}. "
                "Keep the baseline in that repository, or remove detgate_base_ref."
            )
        return PurePosixPath(_query(directory, "rev-parse", "--show-prefix"), path.relative_to(directory).as_posix())

    def _read_blob(self, tree_path: PurePosixPath) -> bytes | None:
        request = os.fsencode(f"{self._commit}:{tree_path}\n")
        process = _run_git(self._root, "cat-file", "--batch=%(objecttype)", "--follow-symlinks", stdin=request)
        object_type, _, content = process.stdout.partition(b"\n")
        if object_type == b"blob":
            pointer = _LFS_POINTER.match(content)
            return self._read_lfs_object(tree_path, pointer[1].decode()) if pointer else content[:-1]
        if tree_path not in self._list_tree(tree_path):
            return None
        if process.returncode or object_type.endswith(b" missing"):
            raise DetgateError(
                f"This partial clone does not have {tree_path} at {self.name}, and nothing is ever fetched. "
                f"Run `git cat-file -e {shlex.quote(f'{self.name}:{tree_path}')}`, which downloads it."
            )
        raise DetgateError(f"At {self.name}, {tree_path} is a link to no file in the repository. Name the file itself.")

    def _read_lfs_object(self, tree_path: PurePosixPath, oid: str) -> bytes:
        git_directory = self._root / _query(self._root, "rev-parse", "--git-common-dir")
        storage_directory = git_directory / (_query(self._root, "config", "--path", "lfs.storage") or "lfs")
        object_path = storage_directory / "objects" / oid[:2] / oid[2:4] / oid
        if not object_path.is_file():
            raise DetgateError(
                f"At {self.name}, {tree_path} is a Git LFS pointer to an object that this clone does not have, and "
                f"nothing is ever fetched. Run `{shlex.join(['git', 'lfs', 'fetch', self._remote, self.name])}`."
            )
        return read_bytes(object_path, MAX_JSON_BYTES)

    def _validate_not_in_dvc(self, tree_path: PurePosixPath) -> None:
        """Raise if DVC tracks `tree_path`, which is then absent from git although it is not new."""
        for tracked_path in (tree_path, *tree_path.parents[:-1]):
            if self._list_tree(PurePosixPath(f"{tracked_path}.dvc")):
                raise DetgateError(
                    f"At {self.name}, {tracked_path} is tracked by DVC, so git cannot read it. Keep the baseline in "
                    f"git, or get it with `dvc get . {tree_path} --rev {self.name}` and name that copy without "
                    "detgate_base_ref."
                )

    def _validate_not_ignored(self, tree_path: PurePosixPath) -> None:
        if _query(self._root, "check-ignore", "--", f"./{tree_path}"):
            raise DetgateError(
                f"git ignores {tree_path}, so no revision has the baseline that detgate_base_ref compares with. Remove "
                f"the rule that `git check-ignore -v {shlex.quote(str(tree_path))}` shows, and commit the file. For "
                "the output of a DVC stage, set `cache: false`."
            )

    @property
    def _remote(self) -> str:
        remotes = _query(self._root, "remote").split()
        return next((remote for remote in remotes if self.name.startswith(f"{remote}/")), "origin")

    def _format_fetch_command(self) -> str:
        name, remote = self.name, self._remote
        is_shallow = _query(self._root, "rev-parse", "--is-shallow-repository") == "true"
        if re.search(r"[~^]", name):  # An ancestor, such as HEAD~1.
            return "git fetch --unshallow" if is_shallow else "git fetch"
        if name.startswith(f"{remote}/"):
            refspec = f"+{name.removeprefix(f'{remote}/')}:refs/remotes/{name}"
        else:
            refspec = name if re.fullmatch(r"[0-9a-f]{40,64}", name) else f"{name}:{name}"
        return f"git fetch {'--depth=1 ' if is_shallow else ''}{shlex.join([remote, refspec])}"


def copy_weights(revision: GitRevision, path: Path, directory: Path) -> Path | None:
    """Copy the weights `path` and their sidecar files at `revision` to `directory`. Return None if it has none."""
    path = normalize_model_path(path)
    if not revision.copy_path(path, directory / path.name):
        return None
    if path.suffix and path.suffix != ".pt":
        for name in revision.list_sibling_names(path):
            if name in ("metadata.yaml", f"{path.stem}.bin") or (name.startswith(path.name) and name != path.name):
                revision.copy_path(path.with_name(name), directory / name)
    return directory / path.name


def _run_git(directory: Path, *arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    environment = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    environment |= _OFFLINE_VARIABLES
    try:
        return subprocess.run(["git", *arguments], cwd=directory, env=environment, input=stdin, capture_output=True)
    except OSError as error:
        raise DetgateError(f"detgate_base_ref needs git, which cannot be run: {error.strerror}. Install it.") from None


def _query(directory: Path, *arguments: str) -> str:
    """Return the output of git, or an empty string if it fails."""
    process = _run_git(directory, *arguments)
    return "" if process.returncode else os.fsdecode(process.stdout).rstrip("\n")
