import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import sapwood as sw
from examples import flan_t5_fp16, video_classifier
from tests.guard.steps import assert_same

pytestmark = pytest.mark.slow


def test_flan_t5_overflows_in_a_feed_forward_projection(tmp_path, from_hub):
    from_hub(flan_t5_fp16.NAME)
    finding = flan_t5_fp16.find(tmp_path)
    assert re.fullmatch(r"encoder\.block\.\d\.layer\.1\.DenseReluDense\.wo", finding.module)
    assert (finding.phase, finding.op) == ("forward", "mm") and "overflowed float16" in finding.because
    assert sw.Core.load(finding.core_path).rerun_op().isinf().any()


def start(folder):
    command = [sys.executable, video_classifier.__file__, folder]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, start_new_session=True)


def last_checkpoint(folder):
    return torch.load(max(Path(folder, "checkpoints").glob("step-*.pt")), weights_only=True)


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    assert start(folder).wait() == 0
    return folder


def test_the_blank_clip_is_named_and_the_model_learns(whole_run):
    log = (whole_run / "train.log").read_text()
    assert (
        log.count("id='video-05-2'") == log.count("skipped") == video_classifier.EPOCHS and "frames / contrast" in log
    )
    assert float(re.findall(r"accuracy: ([\d.]+)", log)[-1]) > 0.9


def test_each_clip_has_exactly_its_frames(whole_run):
    for clip in sw.data.read_csv(whole_run / "clips.csv", video_classifier.Clip):
        frames = video_classifier.cut(whole_run / clip.video, clip.start, clip.end)
        lefts = ((frames.amax((1, 3)) > 128).int().argmax(1) / 3).round().tolist()  # the codec blurs the edge
        moving = list(range(8))[:: 1 if clip.moves_right else -1]
        assert lefts == ([0] * 8 if clip.id == video_classifier.BLANK else moving)


def test_a_run_killed_in_an_epoch_ends_the_same(whole_run, tmp_path):
    process = start(tmp_path)
    while process.poll() is None and not any(tmp_path.glob("checkpoints/step-*10.pt")):
        time.sleep(0.002)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    killed_at = last_checkpoint(tmp_path)["step"]
    assert killed_at % 6 and start(tmp_path).wait() == 0
    assert f"starting after step {killed_at}" in (tmp_path / "train.log").read_text()
    resumed, whole = (last_checkpoint(folder)["objects"] for folder in (tmp_path, whole_run))
    for name in ("model", "optimizer", "guard"):
        assert_same(resumed[name], whole[name])
