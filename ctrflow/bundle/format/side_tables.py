"""Replacing a bundle's side tables with the current ones. The model's weights stay as they are."""

from pathlib import Path

from ctrflow.bundle.format.manifest import Manifest, bundle_digest, checksums, verify
from ctrflow.data.side_tables import has_same_rows, store
from ctrflow.data.sources.source import Source
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.stages import link, run_stage


def with_side_tables(bundle: Path, source: Source) -> Path | None:
    """Returns a copy of the bundle that carries the side tables of `source`.

    Returns None if the bundle has those rows already, in any order, or carries none.
    """
    manifest = Manifest.read(bundle)
    if not (carried := manifest.data.carried_tables):
        return None

    def read_tables(folder: Path) -> None:
        with source.unchanged():
            quarantine = Quarantine(source.config.max_bad_rows)
            for table in carried:
                store(table, source.sides[table.number], folder, quarantine)

    files = [
        [(source.key(file), side.config.model_copy(update={"path": ""})) for file in side.files]
        for side in source.sides
    ]
    tables = run_stage("tables", [carried, files], read_tables)
    if (changed := checksums(tables)).items() <= manifest.sha256.items():
        return None
    if all(has_same_rows(table, tables, bundle) for table in carried):
        return None

    def build(folder: Path) -> None:
        verify(bundle)
        for name in manifest.sha256:
            (folder / name).parent.mkdir(exist_ok=True)
            link((tables if name in changed else bundle) / name, folder / name)
        update = {"sha256": manifest.sha256 | changed, "has_later_side_tables": True}
        manifest.model_copy(update=update).write(folder)

    return run_stage("export", [bundle_digest(bundle), tables], build)
