import torch
from torch import nn

from tests.checks.programs import C, D, H, Net, T, batches, bug, healthy, train


def attending(mix):
    def forward(m, x):
        return m.head(mix(m, *m.qkv(x).chunk(3, -1)).amax(1))

    parts = {"qkv": nn.Linear(D, 3 * H), "head": nn.Linear(H, C), "drop": nn.Dropout(0.2)}
    return train(Net(forward, **parts), data=batches(T, D))


@bug("softmax-axis", says="along axis 1")
def test_a_softmax_over_the_queries(bug):
    def mix(m, q, k, v):
        weights = (q @ k.mT / 2).softmax(1 if bug else 2)  # <- here
        return m.drop(weights) @ v

    return attending(mix)


@bug("softmax-axis")
def test_a_softmax_over_the_heads(bug):
    def mix(m, *parts):
        q, k, v = (part.unflatten(2, (3, 4)).transpose(1, 2) for part in parts)
        return ((q @ k.mT).softmax(1 if bug else 3) @ v).transpose(1, 2).flatten(2)

    return attending(mix)


@healthy
def test_weights_that_are_transposed():
    return attending(lambda m, q, k, v: (v.mT @ (k @ q.mT).softmax(1)).mT)


@healthy
def test_weights_that_are_read_in_both_directions():
    return attending(lambda m, q, k, v: (weights := (q @ k.mT).softmax(2)) @ v + weights.mT @ q)


@healthy
def test_tokens_that_are_pooled_into_clusters():
    return attending(lambda m, q, k, v: (k @ q[:, :4].mT).softmax(2).mT @ v)


@healthy
def test_slots_that_compete():
    return attending(lambda m, q, k, v: (weights := (q @ k.mT).softmax(1)) / weights.sum(2, keepdim=True) @ v)


@healthy
def test_linear_attention():
    return attending(lambda m, q, k, v: q.softmax(2) @ (k.softmax(1).mT @ v))


@healthy
def test_a_sink_that_is_dropped():
    return attending(lambda m, q, k, v: torch.cat([q @ k.mT, q[..., :1]], 2).softmax(2)[..., :-1] @ v)
