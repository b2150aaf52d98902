import math
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.data import pts_to_secs, secs_to_pts, thwc_to_cthw

BASES = [Fraction(*pair) for pair in [(1, 25), (1001, 30000), (1, 12800), (1, 30000), (1, 90000), (1, 10**9), (3, 1)]]
NTSC = Fraction(1, 30000)


@given(st.sampled_from(BASES), st.integers(-(10**13), 10**13), st.integers(-(10**15), 10**15), st.booleans())
def test_every_tick_round_trips(base, ticks, start, as_float):
    base = float(base) if as_float else base
    pts = start + ticks
    many = torch.arange(pts, pts + 500)
    for mode in "floor", "ceil":
        assert secs_to_pts(pts_to_secs(pts, base, start), base, start, mode) == pts
        assert secs_to_pts(ticks * float(base), base, start, mode) == pts
        assert torch.equal(secs_to_pts(pts_to_secs(many, base, start), base, start, mode), many)


@given(st.sampled_from(BASES), st.lists(st.integers(-(10**8), 10**8), min_size=1))
def test_decimal_times_agree_with_exact_arithmetic(base, milliseconds):
    seconds = [ms / 1000 for ms in milliseconds]
    for mode, rounded in ("floor", math.floor), ("ceil", math.ceil):
        exact = [rounded(Fraction(ms, 1000) / base) for ms in milliseconds]
        assert [secs_to_pts(s, float(base), round_mode=mode) for s in seconds] == exact
        assert secs_to_pts(np.array(seconds), base, round_mode=mode).tolist() == exact


@pytest.mark.parametrize(
    "seconds",
    [1.001, 3601.001 - 3600, np.float32(1.001), torch.tensor(1.001), Decimal("1.001"), timedelta(seconds=1.001)],
)
@pytest.mark.parametrize("base", [NTSC, 1 / 30000, np.float32(1 / 30000)])
def test_a_time_on_a_tick_is_that_tick(seconds, base):
    assert secs_to_pts(seconds, base, None) == secs_to_pts(seconds, base, round_mode="ceil") == 30030


def test_a_time_just_off_a_tick_is_rounded():
    assert secs_to_pts(1.001 - 1e-10, NTSC) == 30029
    assert secs_to_pts(1.001 + 1e-10, NTSC, round_mode="ceil") == 30031
    assert secs_to_pts(Fraction(1001, 1000) - Fraction(1, 10**30), NTSC) == 30029


def test_types_and_infinities():
    assert type(secs_to_pts(np.int64(2), NTSC)) is int
    assert type(pts_to_secs(30000, NTSC)) is float
    assert secs_to_pts(torch.ones(2, 3, requires_grad=True), NTSC).dtype == torch.int64
    assert secs_to_pts(torch.empty(0, dtype=torch.bfloat16), NTSC).shape == (0,)
    assert pts_to_secs(torch.tensor([0], dtype=torch.uint8), NTSC, 30000).tolist() == [-1.0]
    for infinity in math.inf, -math.inf:
        assert secs_to_pts(infinity, NTSC, 5) == pts_to_secs(infinity, NTSC, 5) == infinity
        assert secs_to_pts(np.array([1.001, infinity]), NTSC, 5).tolist() == [30035, infinity]
        assert pts_to_secs(torch.tensor([30035, infinity]), NTSC, 5).tolist() == [1.001, infinity]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((math.nan, NTSC), "seconds must be a number, found NaN"),
        ((np.array([1, math.nan]), NTSC), r"found NaN or None at \[1\]"),
        ((np.array([1e30]), NTSC), "too large"),
        (("1", NTSC), "seconds must be a number, found str"),
        ((1, 0), "time_base must be a positive"),
        ((1, None), "time_base must be a number, found NoneType"),
        ((1, NTSC, 0.5), "start_pts must be a whole number"),
        ((1, NTSC, 0, "round"), "'floor' or 'ceil', found 'round'"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        secs_to_pts(*arguments)


@pytest.mark.parametrize(
    ("suffix", "base", "ticks"),
    [
        ("mp4", Fraction(1001, 30000), range(40)),
        ("mp4", Fraction(1001, 30000), range(31, 71)),
        ("ts", Fraction(1001, 30000), range(300, 340)),
        ("mkv", Fraction(1, 1000), [700 + 40 * i + i * i for i in range(40)]),
    ],
    ids=["ntsc", "late start", "transport stream", "variable rate"],
)
def test_clips_of_real_videos_hold_exactly_their_frames(tmp_path, suffix, base, ticks):
    path = str(tmp_path / f"video.{suffix}")
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", Fraction(30000, 1001), {"x264-params": "bframes=2:b-adapt=0:scenecut=0"}
        )
        stream.codec_context.width = stream.codec_context.height = 32
        stream.codec_context.time_base = base
        for index, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 6 * index, np.uint8), format="rgb24")
            frame.pts, frame.time_base = tick, base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(path) as container:
        stream = container.streams.video[0]
        time_base, start = stream.time_base, stream.start_time
        packets = list(container.demux(stream))
        stored = [packet.pts for packet in packets if packet.size]
        shown = [frame.pts for packet in packets for frame in packet.decode()]
    assert stored != shown == sorted(stored), "the video has B-frames"
    assert (start > 0) == (ticks[0] > 0)

    times = [float((tick - ticks[0]) * base) for tick in ticks]
    assert [pts_to_secs(pts, time_base, start) for pts in shown] == times
    assert secs_to_pts(np.array(times), float(time_base), start).tolist() == shown
    for first in range(30):
        for nudge in 0, 1e-6:
            low, high = (secs_to_pts(times[i] + nudge, time_base, start, "ceil") for i in (first, first + 8))
            expected = shown[first + bool(nudge) :][:8]
            assert [pts for pts in shown if low <= pts < high] == expected


@pytest.mark.parametrize("batch", [(), (2,), (2, 1)])
def test_thwc_to_cthw_is_a_view(batch):
    frames = torch.rand(*batch, 4, 5, 6, 3)
    moved = thwc_to_cthw(frames)
    assert torch.equal(moved, torch.einsum("...thwc->...cthw", frames))
    assert moved.data_ptr() == frames.data_ptr()
    assert np.shares_memory(thwc_to_cthw(frames.numpy()), frames.numpy())


def test_thwc_to_cthw_refuses_one_frame():
    with pytest.raises(ValueError, match=r"at least 4 dimensions .* found shape \(5, 6, 3\)"):
        thwc_to_cthw(torch.rand(5, 6, 3))
