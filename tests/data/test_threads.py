import itertools
import threading

import pytest
import torch

from sapwood.data import thread_map


def test_results_keep_their_order_when_calls_finish_in_reverse():
    done = [threading.Event() for _ in range(5)]
    done[4].set()

    def work(index, scale):
        assert done[index + 1].wait(30)
        done[index].set()
        return index * scale

    assert thread_map(work, ((i, 10) for i in range(4)), threads=4) == [0, 10, 20, 30]


def test_the_pool_is_bounded_and_is_gone_afterwards():
    three = threading.Barrier(3, timeout=30)

    def work():
        three.wait()
        return threading.current_thread()

    used = set(thread_map(work, [()] * 30, threads=3))
    assert len(used) == 3
    assert not any(thread.is_alive() for thread in used)


def test_zero_threads_and_no_calls():
    assert thread_map(threading.get_ident, [()], threads=0) == [threading.get_ident()]
    assert thread_map(abs, []) == []


def test_the_earliest_failure_is_raised_and_stops_an_endless_input():
    later_failed = threading.Event()

    def work(index):
        if index == 1:
            later_failed.wait(30)
            raise KeyError(index)
        if index == 2:
            later_failed.set()
            raise OSError(index)

    with pytest.raises(KeyError):
        thread_map(work, zip(itertools.count()), threads=3)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_grad_mode_is_carried(mode):
    def modes():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with mode():
        assert thread_map(modes, [(), ()], threads=2) == [modes()] * 2


def test_mistakes():
    with pytest.raises(TypeError, match=r"found str; for a function of one argument, pass zip\(items\)"):
        thread_map(print, ["a.mp4"])
    with pytest.raises(ValueError, match=r"threads must be 0 .* found -1"):
        thread_map(print, [], threads=-1)
