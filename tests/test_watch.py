from pathlib import Path

from fastdp.devscan import CHANGED, CREATED, DELETED, MISSED
from fastdp.watch import Watcher


def watching(path):
    watcher = Watcher()
    watcher.watch([str(path)])
    return watcher


def events(watcher):
    return list(iter(lambda: watcher.wait(0), None))


def test_reports_entries_by_name(tmp_path):
    watcher = watching(tmp_path)
    names = ["a", "é" * 127, "\udcff"]
    for name in names:
        (tmp_path / name).touch()
    (tmp_path / "a").rename(tmp_path / "b")
    created = [(CREATED, name) for name in names]
    assert events(watcher) == [*created, (DELETED, "a"), (CREATED, "b")]


def test_follows_a_directory_that_comes_and_goes(tmp_path):
    folder = tmp_path / "dev/dri"
    watcher = watching(folder)
    for _ in range(3):
        folder.mkdir(parents=True)
        assert (MISSED, "") in events(watcher)
        (folder / "card0").touch()
        assert events(watcher) == [(CREATED, "card0")]
        (folder / "card0").unlink()
        folder.rmdir()
        folder.parent.rmdir()
        assert (MISSED, "") in events(watcher)


def test_ignores_neighbours(tmp_path):
    watcher = watching(tmp_path / "file")
    (tmp_path / "other").write_text("x")
    assert events(watcher) == []


def test_follows_symlinks_and_survives_a_loop(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("link")
    watcher = watching(tmp_path / "link")
    (tmp_path / "real/file").touch()
    (tmp_path / "link").unlink()
    (tmp_path / "link").symlink_to(f"../{tmp_path.name}/real/file")
    assert (MISSED, "") in events(watcher)
    (tmp_path / "real/file").write_text("x")
    assert events(watcher) == [(CHANGED, "")]


def test_reports_an_overflow(tree):
    watcher = watching(tree.root)
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
        (tree.root / "x").touch()
        (tree.root / "x").unlink()
    assert (MISSED, "") in events(watcher)
