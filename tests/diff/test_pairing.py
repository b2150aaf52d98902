"""Parameters are paired by their values, and never wrongly."""

import torch

from sapwood.diff.compare.pairing import pair_up
from sapwood.diff.digest import Digest
from sapwood.diff.probe.digests import digest_of
from sapwood.diff.records import Parameter

Q, K, V = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0))


def paired(a, b, idle=()):
    def parameters(tensors):
        digests = {name: digest_of(tensor, sketched=True) for name, tensor in tensors.items()}
        roles = {name: "no gradient" if name in idle else "trained" for name in tensors}
        return [Parameter(0, name, roles[name], each, each, Digest()) for name, each in digests.items()]

    pairs = pair_up(parameters(a), parameters(b), tolerance=4e-6)
    return [(" ".join([*a][at] for at in pair.a), " ".join([*b][at] for at in pair.b)) for pair in pairs]


def test_renamed_reordered_and_transposed():
    assert paired({"q": Q, "k": K}, {"key": K.T, "query": Q}) == [("q", "query"), ("k", "key")]


def test_fused_across_biases():
    zeros = torch.zeros(8)
    apart = {"q": Q, "q_bias": zeros, "k": K, "k_bias": zeros, "v": V, "v_bias": zeros}
    fused = {"qkv": torch.cat([Q, K, V]), "bias": torch.zeros(24)}
    assert paired(apart, fused) == [("q k v", "qkv"), ("q_bias k_bias v_bias", "bias")]
    assert paired(fused, apart) == [("qkv", "q k v"), ("bias", "q_bias k_bias v_bias")]


def test_equal_values_are_told_apart_only_by_equal_names():
    ones = torch.ones(8)
    assert paired({"1": ones, "2": ones}, {"2": ones, "1": ones}) == [("1", "1"), ("2", "2")]
    assert paired({"1": ones, "2": ones}, {"2": ones, "3": ones}) == [("1 2", "2 3")]


def test_what_has_no_equal_is_left_for_the_end_unless_it_is_unused():
    assert paired({"k": K, "q": Q}, {"k": K * 1.001, "q": Q, "pooler": V}, idle=["pooler"]) == [("q", "q"), ("k", "k")]
