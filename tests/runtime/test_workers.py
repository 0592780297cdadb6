"""Workers borrow their threads."""

import os
import signal
import threading
from concurrent.futures import wait

import pytest

from fastdp.runtime.calls import Pool
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor

from harness import until


def supervised(script):
    """Runs `script(supervisor)` as a daemon's start, and raises what it raised."""

    def start_up():
        script(supervisor)
        os.kill(os.getpid(), signal.SIGTERM)

    with Supervisor() as supervisor:
        supervisor.run(start_up)


def test_a_round_that_hangs_delays_no_other_and_idle_workers_hold_no_thread():
    rounds, release, before = [], threading.Event(), threading.active_count()

    def script(supervisor):
        supervisor.start("hung", Periodic("hang", lambda: release.wait() and None, 3600))
        for number in range(50):
            supervisor.start("quick", Periodic("count", lambda n=number: rounds.append(n), 3600))
        until(lambda: sorted(rounds) == list(range(50)))
        until(lambda: threading.active_count() <= before + 4)  # This one, the hung one, two spares.
        release.set()

    supervised(script)


def test_wakes_during_a_round_bring_one_more():
    began, may_end = [], threading.Semaphore(0)

    def work():
        began.append(None)
        may_end.acquire()

    def script(supervisor):
        worker = supervisor.start("worker", Periodic("work", work, 3600))
        for count in range(1, 200):
            until(lambda: len(began) == count, period=0)  # noqa: B023
            worker.wake(), worker.wake(), worker.hurry()
            may_end.release()
        may_end.release()

    supervised(script)
    assert len(began) <= 200


def test_a_pool_keeps_to_its_limit_and_order_and_survives_a_failure():
    pool, order, release = Pool(1, "test"), [], threading.Event()
    blocked, failing = pool.submit(release.wait), pool.submit(int, "x")
    later = [pool.submit(order.append, number) for number in range(5)]
    assert later[2].cancel()
    assert not failing.done()
    release.set()
    assert not wait([blocked, *later], 20).not_done
    assert order == [0, 1, 3, 4]
    with pytest.raises(ValueError, match="invalid literal"):
        failing.result()
    until(lambda: pool.running == 0)


def test_work_that_finds_no_thread_runs_once_there_is_one(monkeypatch):
    rounds, refusals, release = [], [], threading.Event()

    def refuse(_thread):
        refusals.append(None)
        raise RuntimeError("can't start new thread")

    def script(supervisor):
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            hung = [Pool(1, "hung").submit(release.wait) for _ in range(3)]  # No spare is left.
            supervisor.start("worker", Periodic("work", lambda: rounds.append(None), 3600))
            until(lambda: len(refusals) > 5)
            assert not rounds
        until(lambda: rounds)
        release.set()
        assert not wait(hung, 20).not_done

    supervised(script)
