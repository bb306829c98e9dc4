"""The changes that an erasure makes to single files of published tables, which keep their names and run ids."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from lfm_spark.storage.commit import REPLACEMENTS_DIRECTORY, Journal
from lfm_spark.storage.locks import Lease
from lfm_spark.storage.output import OutputTransaction, create_write_error
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.permissions import copy_permissions, list_tree


def _get_relative_path(path: StoragePath, ancestor: StoragePath) -> str:
    return path.uri.removeprefix(ancestor.uri).lstrip("/")


@dataclass(frozen=True)
class FileChanges:
    """Files to replace, add or delete in one commit of `output`, whose publishing `lock` the caller holds."""

    output: OutputTransaction
    lock: Lease
    _deleted_paths: set[StoragePath] = field(default_factory=set)

    @property
    def _directory(self) -> StoragePath:
        return self.output.staging_directory / REPLACEMENTS_DIRECTORY

    def get_staging_path(self, published_path: StoragePath) -> StoragePath:
        """Return where to write the new content of a file, or new files of a directory."""
        return self._directory / _get_relative_path(published_path, self.output.root)

    def delete_paths(self, published_paths: Iterable[StoragePath]) -> None:
        """Have the commit delete the paths, except those that it replaces."""
        self._deleted_paths.update(published_paths)

    def _prepare_staged_files(self) -> set[StoragePath]:
        """Give each staged file the permissions of the one that it replaces, and return the published paths."""
        published_files = set()
        for staged in list_tree(self._directory)[1:]:
            published = self.output.root / _get_relative_path(staged, self._directory)
            if staged.name.endswith(".crc"):
                staged.delete()
            elif not staged.is_directory():
                copy_permissions(published if published.exists() else published.parent / "_SUCCESS", staged)
                published_files.add(published)
        return published_files

    def commit_changes(self, table_names: Sequence[str] = ()) -> None:
        """Apply the changes, and publish the staged tables `table_names` in the same commit."""
        output = self.output
        replaced_files = self._prepare_staged_files()
        changed_paths = replaced_files | self._deleted_paths
        for directory in {path.parent for path in changed_paths}:
            if directory.is_read_only():
                raise create_write_error(directory, "it is read-only")
        checksum_files = {file for path in changed_paths if (file := path.parent / f".{path.name}.crc").exists()}
        deleted_paths = (self._deleted_paths - replaced_files) | checksum_files
        for name in table_names:
            output.restrict_staged_table(name)
        deleted = sorted(_get_relative_path(path, output.root) for path in deleted_paths)
        journal = Journal(output.run_id, list(table_names), expired=[], is_erasure=True, deleted=deleted)
        output.commit_journal(journal, self.lock)
