"""Changed copies of an installed package. Each is a folder of links, so the package stays as it is."""

from cluster.search.gate.trees import overlay
from cluster.search.sources import home_of


def tree_with(home, sources, folder):
    """On the import path, `folder` then gives the package at `home`, but for the files of `sources`."""
    (folder / home.name).mkdir(parents=True)
    overlay(home, folder / home.name, sources)
    for metadata in home.parent.glob(f"{home.name}-*.dist-info"):
        (folder / metadata.name).symlink_to(metadata)
    return folder


def edited_tree(engine, edits, folder):
    """Each edit is a file, a text that it has once, and the text to put there."""
    home, sources = home_of(engine), {}
    for file, old, new in edits:
        source = sources.get(file) or (home / file).read_bytes()
        assert source.count(old.encode()) == 1, f"{file} has {old!r} {source.count(old.encode())} times"
        sources[file] = source.replace(old.encode(), new.encode())
    return tree_with(home, sources, folder)
