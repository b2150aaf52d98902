"""Faults written from public reports, as loops over a shuffled loader. The labels are model-labelled.

A case gives a model, its loss, how a sample is made and perhaps a `collate_fn`. Sample `BAD` is the guilty one. Where
it fails only beside the others it is not found, since a replay fills the batch with its copies, and no `indices` are
expected. A `url` is the report that the mechanism came from, and the code shares nothing else with it. `fix` is a
pattern for the fix that the report settled on, or for one as good.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

GH = "https://github.com/"
ORDER = [int(i) for batch in DataLoader(range(24), 6, True, generator=torch.Generator().manual_seed(3)) for i in batch]
BAD = ORDER[2 * 6 + 1]
CASES = []


class Case(NamedTuple):
    name: str
    build: Callable
    url: str
    ops: set[str]
    line: int
    fix: str
    indices: list[int] | None

    def train(self):
        torch.manual_seed(0)
        model, loss_of, sample, *collate = self.build()
        order = torch.Generator().manual_seed(3)
        loader = DataLoader(Samples(sample), 6, True, generator=order, collate_fn=next(iter(collate), None))
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for batch in loader:
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()


class Samples(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 24

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        return self.make(index, lambda *shape: torch.rand(shape, generator=generator))


def case(url, ops, fix, indices=(BAD,)):
    def add(build):
        lines, first = inspect.getsourcelines(build)
        (line,) = [first + at for at, text in enumerate(lines) if text.rstrip().endswith("# <- origin")]
        CASES.append(Case(build.__name__, build, GH + url, ops, line, fix, indices and list(indices)))
        return build

    return add


def positive(*sizes):
    layer = nn.Linear(*sizes, bias=False)
    nn.init.uniform_(layer.weight, 0.2, 0.6)
    return layer


@case("kornia/kornia/issues/2115", {"log"}, "logsigmoid")
def focal_loss_of_a_confident_logit():
    model = positive(4, 1)

    def loss_of(batch):
        logits, target = model(batch[0])[:, 0], batch[1]
        right = -(torch.sigmoid(-logits) ** 2) * target * torch.sigmoid(logits).log()
        wrong = -(torch.sigmoid(logits) ** 2) * (1 - target) * torch.sigmoid(-logits).log()  # <- origin
        return (right + wrong).mean()

    return model, loss_of, lambda i, rand: (rand(4) + 90 * (i == BAD), float(i == BAD or i % 2))


@case("kaidic/LDAM-DRW/issues/17", {"pow"}, r"clamp_min\(eps\).* tried")
def focal_loss_with_a_gamma_of_a_half():
    model = nn.Linear(3, 3)
    model.weight.data = torch.eye(3)

    def loss_of(batch):
        entropy = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return ((1 - torch.exp(-entropy)) ** 0.5 * entropy).mean()  # <- origin

    return model, loss_of, lambda i, rand: (rand(3) + 25 * torch.eye(3)[i % 3] * (i == BAD), i % 3)


@case("hwalsuklee/tensorflow-mnist-VAE/issues/4", {"log"}, "with_logits|logsigmoid")
def decoder_with_its_own_cross_entropy():
    model = nn.Sequential(positive(8, 2), positive(2, 8), nn.Sigmoid())

    def loss_of(batch):
        pixels, said = batch.clamp(0, 1), model(batch)
        return -(pixels * torch.log(said) + (1 - pixels) * torch.log(1 - said)).sum(1).mean()  # <- origin

    return model, loss_of, lambda i, rand: rand(8) * (30 if i == BAD else 1)


@case("zhengqili/MegaDepth/issues/38", {"log"}, "mask")
def log_of_a_depth_map_with_holes():
    model = nn.Conv2d(3, 1, 3, padding=1)

    def sample(i, rand):
        depth = 500 + 4000 * rand(4, 4)
        depth[1:3, 2] *= i != BAD
        return {"image": rand(3, 4, 4), "depth": depth.to(torch.int32)}

    def loss_of(batch):
        metres = batch["depth"].float() / 1000
        error = model(batch["image"])[:, 0] - torch.log(metres)  # <- origin
        return error.square().mean() - 0.5 * error.mean() ** 2

    return model, loss_of, sample


@case("HobbitLong/SupContrast/issues/141", {"div"}, r"clamp_min\(1\)|leave out")
def anchor_with_no_positive():
    model = nn.Linear(4, 3)

    def loss_of(batch):
        features, others = F.normalize(model(batch[0]), dim=1), 1 - torch.eye(6)
        positives = (batch[1][:, None] == batch[1]).float() * others
        logits = features @ features.T / 0.5
        logps = logits - (logits.exp() * others).sum(1, keepdim=True).log()
        return -((positives * logps).sum(1) / positives.sum(1)).mean()  # <- origin

    return model, loss_of, lambda i, rand: (rand(4), 7 if i == BAD else ORDER.index(i) % 6 // 3)


@case("emadeldeen24/TS-TCC/issues/25", {"log"}, "logsumexp.* tried")
def contrast_whose_other_terms_all_underflow():
    model = positive(4, 4)

    def loss_of(batch):
        features = model(batch)
        logits = features @ features.T / 4
        logits = logits - logits.max(1, keepdim=True).values.detach()
        weights = torch.exp(logits) * (1 - torch.eye(6))
        return -(logits - torch.log(weights.sum(1, keepdim=True))).mean()  # <- origin

    return model, loss_of, lambda i, rand: rand(4) + 12 * (i == BAD)


@case("huggingface/sentence-transformers/issues/2774", {"exp"}, "logsumexp|subtract the maximum")
def similarity_over_a_low_temperature():
    model = nn.Linear(16, 16, bias=False)
    model.weight.data = torch.eye(16)

    def sample(i, rand):
        query = rand(16) - 0.5
        return query, query if i == BAD else rand(16) - 0.5

    def loss_of(batch):
        queries, documents = (F.normalize(model(each), dim=1) for each in batch)
        weights = torch.exp(queries @ documents.T / 0.01)  # <- origin
        return -torch.log(weights.diag() / (weights.sum(1) + weights.sum(0))).mean()

    return model, loss_of, sample


@case("csteinmetz1/auraloss/issues/25", {"div"}, "eps|drop")
def scale_invariant_ratio_of_a_silent_target():
    model = nn.Conv1d(1, 1, 3, padding=1)

    def collate(clips):
        return pad_sequence(sorted(clips, key=len, reverse=True), batch_first=True)

    def loss_of(target):
        said = model(target[:, None] + 0.1)[:, 0]
        scaled = target * ((said * target).sum(-1) / (target**2).sum(-1))[:, None]  # <- origin
        return -torch.log10((scaled**2).sum(-1) / (((said - scaled) ** 2).sum(-1) + 1e-8) + 1e-8).mean()

    return model, loss_of, lambda i, rand: (rand(20 + i) - 0.5) * (i != BAD), collate


@case("speechbrain/speechbrain/issues/181", {"pow"}, r"^x.clamp_min\(eps\).* tried")
def magnitude_of_a_silent_frame():
    model = nn.Conv1d(1, 1, 3, padding=1, bias=False)

    def magnitude(wave):
        spectrum = torch.view_as_real(torch.stft(wave, 8, 4, window=torch.hann_window(8), return_complex=True))
        return spectrum.pow(2).sum(-1).pow(0.5)  # <- origin

    def sample(i, rand):
        wave = rand(48) - 0.5
        wave[16:40] *= i != BAD
        return {"wave": wave, "id": f"utterance-{i}"}

    return model, lambda b: F.l1_loss(magnitude(model(b["wave"][:, None])[:, 0]), magnitude(b["wave"])), sample


@case("axolotl-ai-cloud/axolotl/pull/3910", {"log"}, r"clamp.* tried|expm1")
def odds_of_an_answer_with_no_tokens():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))

    def sample(i, rand):
        return {"chosen": (1 + 8 * rand(3 + i % 3)).long(), "rejected": (1 + 8 * rand(1 if i == BAD else 4)).long()}

    def collate(pairs):
        return pad_sequence([pair[key] for key in ("chosen", "rejected") for pair in pairs], batch_first=True)

    def loss_of(ids):
        scored = ids[:, 1:] > 0
        logps = model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        mean = (logps * scored).sum(1) / scored.sum(1).clamp_min(1)
        chosen, rejected = (mean - torch.log(1 - torch.exp(mean))).chunk(2)  # <- origin
        return -F.logsigmoid(chosen - rejected).mean()

    return model, loss_of, sample, collate


def pose(i, rand):
    return torch.tensor([1.0, 0, 0, 0]) if i == BAD else F.normalize(rand(4) + 0.1, dim=0)


def scaling():
    return nn.ParameterList([torch.ones(4)])


@case("kornia/kornia/issues/4007", {"acos"}, r"clamp\(-1 \+ eps.* tried")
def logarithm_of_the_identity_rotation():
    model = scaling()

    def loss_of(batch):
        q = F.normalize(batch * model[0], dim=1)
        angle = torch.acos(q[:, :1])  # <- origin
        return (q[:, 1:] * angle / q[:, 1:].norm(dim=1, keepdim=True).clamp_min(1e-8)).square().mean()

    return model, loss_of, pose


@case("kornia/kornia/issues/3949", {"sqrt", "div"}, r"(where|clamp_min|eps).* tried")
def axis_angle_behind_a_where():
    model = scaling()

    def loss_of(batch):
        w, x, y, z = (batch * model[0]).unbind(1)
        squared = x * x + y * y + z * z
        factor = torch.where(squared > 0, 2 * torch.atan2(squared.sqrt(), w) / squared.sqrt(), 2.0)  # <- origin
        return (torch.stack([x, y, z], 1) * factor[:, None]).square().mean()

    return model, loss_of, pose


@case("mshoe/PARC/pull/9", {"div"}, r"(clamp_min|eps).* tried")
def axis_of_a_joint_at_rest():
    model = nn.Linear(3, 3)

    def sample(i, rand):
        return torch.stack([pose(i if frame == 1 else -1, rand) for frame in range(2 + i % 4)])

    def loss_of(frames):
        axis = frames[:, 1:] / torch.linalg.norm(frames[:, 1:], dim=-1, keepdim=True)  # <- origin
        return F.mse_loss(model(axis), axis)

    return model, loss_of, sample, torch.cat


@case("matterport/Mask_RCNN/issues/159", {"log"}, "fix or drop|data")
def box_of_no_height_in_a_list_of_images():
    model = nn.Conv2d(3, 2, 1)

    def sample(i, rand):
        corners = 10 * rand(1 + i % 3, 2)
        boxes = torch.cat([corners, corners + 4], 1)
        boxes[-1, 3] = boxes[-1, 3 if i != BAD else 1]
        return rand(3, 4 + i % 4, 5), {"boxes": boxes}

    def loss_of(batch):
        loss = 0
        for image, target in zip(*batch, strict=True):
            sizes = torch.log((target["boxes"][:, 2:] - target["boxes"][:, :2]) / 8)  # <- origin
            loss = loss + (model(image).mean((1, 2)) - sizes).square().mean()
        return loss

    return model, loss_of, sample, lambda samples: tuple(zip(*samples, strict=True))


@case("nasa/delta/pull/115", {"div"}, r"(clamp_min|eps|leave out).* tried")
def dice_of_a_tile_with_no_valid_pixel():
    model = nn.Conv2d(2, 1, 1)

    def collate(samples):
        return default_collate([sample for sample in samples if sample is not None])

    def sample(i, rand):
        if i == ORDER[2 * 6]:  # a file that cannot be read
            return None
        return rand(2, 4, 4), (rand(4, 4) > 0.5).float(), torch.full((4, 4), float(i != BAD))

    def loss_of(batch):
        image, mask, valid = batch
        said, mask = model(image)[:, 0].sigmoid() * valid, mask * valid
        return 1 - (2 * (said * mask).sum((1, 2)) / (said.sum((1, 2)) + mask.sum((1, 2)))).mean()  # <- origin

    return model, loss_of, sample, collate
