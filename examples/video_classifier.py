"""Tell which way a square moves in a video: a whole run, from the files to the checkpoints.

Run it with `python examples/video_classifier.py runs/video` (it needs PyAV: `pip install av`). One clip is blank, and
makes a NaN that the guard names and skips. Kill the run and start it again: it ends with the same weights.
"""

import logging
import sys
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

import sapwood as sw
from sapwood.space import Choice

RATE = Fraction(30000, 1001)
VIDEOS, CLIPS_EACH, FRAMES, SIZE = 12, 4, 8, 32
BATCH, EPOCHS = 8, 8
BLANK = "video-05-2"


@dataclass(frozen=True)
class Clip:
    id: str
    video: str
    start: float
    end: float
    moves_right: bool


def film(folder, index):
    """Encode one video, and return its clips."""
    random, name, clips = np.random.default_rng(index), f"video-{index:02}", []
    with av.open(folder / f"{name}.mp4", "w") as container:
        stream = container.add_stream("mpeg4", RATE, width=SIZE, height=SIZE, gop_size=1)
        for part in range(CLIPS_EACH):
            start, end = (float(frame / RATE) for frame in (part * FRAMES, (part + 1) * FRAMES))
            clips.append(clip := Clip(f"{name}-{part}", f"{name}.mp4", start, end, bool(random.integers(2))))
            top = random.integers(SIZE - 8)
            for left in range(0, 3 * FRAMES, 3)[:: 1 if clip.moves_right else -1]:
                picture = np.zeros((SIZE, SIZE, 3), np.uint8)
                picture[top : top + 8, left : left + 8] = 0 if clip.id == BLANK else 255
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode())
    return clips


def cut(path, start, end):
    """The frames in [start, end), as (time, height, width, channels)."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        low, high = (sw.data.secs_to_pts(t, stream.time_base, stream.start_time, "ceil") for t in (start, end))
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream) if low <= frame.pts < high]
    return torch.from_numpy(np.stack(frames))


class Clips(IterableDataset):
    def __init__(self, manifest):
        self.folder, self.clips = manifest.parent, sw.data.read_csv(manifest, Clip)
        self.sampler = sw.data.MultiProcessSampler(RandomSampler(self.clips), batch_size=BATCH, seed=0)

    def __iter__(self):
        for clip in (self.clips[index] for index in self.sampler):
            frames = sw.data.thwc_to_cthw(cut(self.folder / clip.video, clip.start, clip.end))
            yield {"id": clip.id, "frames": frames / 255, "label": int(clip.moves_right)}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = Choice([nn.Conv3d(3, 8, (3, size, size), (1, 2, 2)) for size in (3, 5, 7)], key="kernel")
        self.activation = Choice([nn.ReLU(), nn.GELU()], key="activation")
        self.head = nn.Sequential(nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, 2))

    def forward(self, frames):
        contrast = frames.std((1, 2, 3, 4), keepdim=True)
        return self.head(self.activation(self.conv(frames / contrast)))


def train(folder):
    manifest = folder / "clips.csv"
    if not manifest.exists():  # it is written last, and whole or not at all
        videos = sw.data.thread_map(film, [(folder, index) for index in range(VIDEOS)])
        sw.data.write_csv(manifest, [clip for clips in videos for clip in clips])
    dataset = Clips(manifest)
    loader = DataLoader(dataset, BATCH, num_workers=2, persistent_workers=True, generator=torch.Generator())
    per_epoch = len(dataset.clips) // BATCH

    sw.set_seed(0)
    model = Classifier()
    space = sw.space.of(model)
    space.apply(decisions := space.sample(seed=0))
    logging.info("%s, one of %d architectures", decisions, space.size())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    guard = sw.Guard(model, optimizer, on_fault="skip", core_dir=folder / "cores")
    meters = sw.AverageMeterGroup()
    objects = {"model": model, "optimizer": optimizer, "guard": guard, "meters": meters}
    checkpoints = sw.Checkpoints(folder / "checkpoints", objects)
    route = sw.tree.extractor(["frames"])

    @guard
    def step(batch):
        optimizer.zero_grad()
        args, kwargs = route(batch)
        logits = model(*args, **kwargs)
        loss = nn.functional.cross_entropy(logits, batch["label"])
        loss.backward()
        optimizer.step()
        return {"loss": loss, "accuracy": (logits.argmax(1) == batch["label"]).float().mean()}

    done = checkpoints.restore() or 0
    logging.info("starting after step %d", done)
    for epoch in range(done // per_epoch, EPOCHS):
        dataset.sampler.set_epoch(epoch, skip_batches=done % per_epoch)
        for batch in loader:
            if done == 0:
                sw.show(batch)
            if (measures := step(batch)) is not None:
                meters.update(measures, n=len(batch["label"]))
            if (done := done + 1) % 5 == 0:
                checkpoints.save(done, wait=False)
        logging.info("epoch %d  %s", epoch, meters.summary())
        meters.reset()
    checkpoints.save(done)


if __name__ == "__main__":
    run = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/video")
    with sw.run.log_to(run / "train.log"):
        train(run)
