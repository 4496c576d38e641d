"""The processes of the GPU benchmark, which must not keep it from ending."""

import multiprocessing
import threading

from benchmarks.worker import Worker


def test_an_ended_worker_leaves_no_process_and_no_thread():
    def running():
        return {*multiprocessing.active_children(), *threading.enumerate()}

    before, worker = running(), Worker()
    assert "KeyError" in worker.measure("never prepared")["failure"]
    assert running() - before
    worker.end()
    assert not running() - before
