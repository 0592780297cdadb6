import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastdp.host.devscan import CHANGED, CREATED, DELETED, MISSED, WOKEN, Alarms
from fastdp.host.watch import Watcher


@pytest.fixture(params=["alone", "in a group"])
def watching(request, tmp_path_factory):
    """In a group, another member's thread is the one that is waiting on inotify."""
    group = request.node.name if request.param == "in a group" else None

    def watching(path):
        watcher = Watcher(group=group)
        watcher.watch([str(path)])
        return watcher

    other = watching(tmp_path_factory.getbasetemp() / "never")
    with ThreadPoolExecutor(1) as pool:
        heard = pool.submit(lambda: next(e for e in iter(other.wait, None) if e[0] != MISSED))
        yield watching
        other.wake()
        assert heard.result() == (WOKEN, "")


def events(watcher):
    return list(iter(lambda: watcher.wait(0), None))


def test_an_alarm_is_only_for_a_deletion_in_a_watched_directory(tmp_path):
    watcher, folder, rung = Watcher(), tmp_path / "dri", []
    watcher.set_alarms(Alarms(lambda key, *_: rung.append(key), {"card0": ("gpu", "gone")}))
    watcher.watch([str(folder)])
    folder.mkdir()
    watcher.drain()
    for path in (tmp_path / "card0", folder / "card1"):
        path.touch()
        path.unlink()
    (folder / "card0").touch()
    watcher.drain()
    assert not rung
    (folder / "card0").unlink()
    assert watcher.wait(20) == (DELETED, "card0")
    assert rung == ["gpu"]


def test_deletions_in_a_row_are_one_group_and_keep_their_order(tmp_path):
    def lose(key, reason, more):
        rung.append([{key: reason}, *more()])

    watcher, rung, names = Watcher(), [], ["a1", "a2", "b1", "other", "b2", "c1", "d1"]
    for name in names:
        (tmp_path / name).touch()
    watcher.watch([str(tmp_path)])
    watcher.set_alarms(Alarms(lose, {n: (n[0], n) for n in names if n != "other"}))
    for name in names[:-1]:
        (tmp_path / name).unlink()
    os.mkfifo(tmp_path / "new")
    (tmp_path / "d1").unlink()
    deleted = [(DELETED, name) for name in names]
    assert events(watcher) == [*deleted[:-1], (CREATED, "new"), deleted[-1]]
    assert rung == [[{"a": "a1"}, {"a": "a2", "b": "b1", "c": "c1"}], [{"d": "d1"}]]


def test_reports_entries_by_name(watching, tmp_path):
    watcher = watching(tmp_path)
    names = ["a", "é" * 127, "\udcff"]
    for name in names:
        (tmp_path / name).touch()
    (tmp_path / "a").rename(tmp_path / "b")
    created = [(CREATED, name) for name in names]
    assert events(watcher) == [*created, (DELETED, "a"), (CREATED, "b")]


def test_follows_a_directory_that_comes_and_goes(watching, tmp_path):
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


def test_ignores_neighbours(watching, tmp_path):
    watcher = watching(tmp_path / "file")
    (tmp_path / "other").write_text("x")
    assert events(watcher) == []


def test_follows_symlinks_and_survives_a_loop(watching, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("link")
    watcher = watching(tmp_path / "link")
    (tmp_path / "real/file").touch()
    (tmp_path / "link").unlink()
    (tmp_path / "link").symlink_to(f"../{tmp_path.name}/real/file")
    assert (MISSED, "") in events(watcher)
    (tmp_path / "real/file").write_text("x")
    assert events(watcher) == [(CHANGED, "")]


def test_reports_an_overflow(watching, tree):
    watcher = watching(tree.root)
    # In a group, the kernel's queue and the watcher's own may each hold a part.
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
        (tree.root / "x").touch()
        (tree.root / "x").unlink()
    assert (MISSED, "") in events(watcher)


def test_watchers_of_one_directory_each_hear_it_until_they_close(watching, tmp_path):
    watchers = [watching(tmp_path) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        while watchers:
            waits = [pool.submit(each.wait, 20) for each in watchers]
            (tmp_path / str(len(watchers))).touch()
            assert {each.result() for each in waits} == {(CREATED, str(len(watchers)))}
            watchers.pop().close()


def test_a_drain_forgets_all_that_came_before_it(watching, tmp_path):
    watcher = watching(tmp_path)
    for number in range(200):
        (tmp_path / f"old{number}").touch()
        watcher.drain()
        (tmp_path / f"new{number}").touch()
        assert watcher.wait(20) == (CREATED, f"new{number}")
