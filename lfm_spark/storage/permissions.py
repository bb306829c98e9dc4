"""Permissions of new files, limited to those of the files that they replace. The owner's bits are never cleared."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from lfm_spark.storage.paths import Permissions, StoragePath

_GROUP_BITS = 0o070
_OTHER_BITS = 0o007
_PRESERVED_BITS = 0o7700  # setuid, setgid, sticky and the owner's


def _clear_group_privileges(mode: int) -> int:
    """Return `mode` with the group's bits limited to those of other users."""
    return mode & (~_GROUP_BITS | (mode & _OTHER_BITS) << 3)


def restrict_permissions(path: StoragePath, limits: Iterable[Permissions], max_mode: int = 0o777) -> None:
    """Clear the bits that `max_mode` or any of `limits` lacks. If `limits` privilege one group, give it `path`."""
    if not (current := path.get_permissions()):
        return
    limits = set(limits)
    mode = current.mode & (max_mode | _PRESERVED_BITS)
    group = current.group
    privileged_groups = {limit.group for limit in limits if limit.mode != _clear_group_privileges(limit.mode)}
    if len(privileged_groups) == 1 and group not in privileged_groups:
        new_group = privileged_groups.pop()
        with contextlib.suppress(OSError):  # this user is not a member of it
            path.set_group(new_group)
            group = new_group
    for limit in limits:
        mode &= (limit.mode if limit.group == group else _clear_group_privileges(limit.mode)) | _PRESERVED_BITS
    if mode != current.mode:
        path.set_mode(mode)


def copy_permissions(source: StoragePath, target: StoragePath) -> None:
    """Give `target` the mode of `source`, whatever the umask, and its group as `restrict_permissions` does."""
    if permissions := source.get_permissions():
        target.set_mode(permissions.mode)
        restrict_permissions(target, [permissions])


def get_all_permissions(paths: Iterable[StoragePath]) -> set[Permissions]:
    """Return the permissions of those of `paths` that exist."""
    return {permissions for path in paths if path.exists() and (permissions := path.get_permissions())}


def inherit_permissions(directory: StoragePath, predecessors: Sequence[StoragePath], max_mode: int) -> None:
    """Restrict `directory`, recursively, to the permissions of the directories `predecessors`.

    A child inherits from the old child of the same name, or else from all the old data files or subdirectories.
    """
    if not directory.get_permissions():
        return
    restrict_permissions(directory, get_all_permissions(predecessors), max_mode)
    old_children = [child for predecessor in predecessors for child in predecessor.list_children()]
    old_directories = [child for child in old_children if child.is_directory()]
    old_files = [child for child in old_children if not child.is_directory()]
    data_file_limits = get_all_permissions(file for file in old_files if not file.name.startswith(("_", ".")))
    for child in directory.list_children():
        if child.is_directory():
            matches = [path for path in old_directories if path.name == child.name]
            inherit_permissions(child, matches or old_directories or predecessors, max_mode)
        else:
            limits = get_all_permissions(file for file in old_files if file.name == child.name)
            restrict_permissions(child, limits or data_file_limits, max_mode)


def _get_reader_permissions(path: StoragePath) -> Permissions | None:
    """Return the permissions of a directory that only readers of `path` may enter. None if `path` has no mode."""
    if not path.exists() or not (permissions := path.get_permissions()):
        return None
    read_bits = 0o555 if path.is_directory() else 0o444
    mode = sum(bits for bits in (_GROUP_BITS, _OTHER_BITS) if permissions.mode & bits & read_bits == bits & read_bits)
    return Permissions(mode, permissions.group)


def list_tree(path: StoragePath) -> list[StoragePath]:
    """Return `path` and then all its descendants, without symbolic links."""
    children = [child for child in path.list_children() if not child.is_link()]
    return [path, *(descendant for child in children for descendant in list_tree(child))]


@contextlib.contextmanager
def restrict_new_files(table: StoragePath, max_mode: int) -> Iterator[None]:
    """Restrict the files and directories that the block adds to `table` to the permissions of its existing ones."""
    old_paths = list_tree(table)[1:] if table.get_permissions() else None
    yield
    if old_paths is not None:
        directory_limits = get_all_permissions(path for path in old_paths if path.is_directory())
        file_limits = get_all_permissions(path for path in old_paths if path.name.endswith(".parquet"))
        for path in set(list_tree(table)[1:]) - set(old_paths):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # another writer's, such as a compaction's
                restrict_permissions(path, directory_limits if path.is_directory() else file_limits, max_mode)


def create_private_directory(directory: StoragePath, protected_paths: Iterable[StoragePath]) -> None:
    """Create a directory that only users who may read all of `protected_paths` can enter."""
    directory.make_directory()
    restrict_permissions(directory, filter(None, map(_get_reader_permissions, protected_paths)))
