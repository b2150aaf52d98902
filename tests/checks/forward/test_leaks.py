import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sapwood as sw
from tests.checks.programs import (
    C,
    D,
    H,
    N,
    Net,
    T,
    V,
    batches,
    bug,
    checked,
    healthy,
    mlp,
    next_token,
    texts,
    train,
)


def over_time(function, **parts):
    return train(Net(function, head=nn.Linear(H, C), **parts), data=batches(T, D))


@bug("batch-mixing", "rnn")
def test_an_lstm_that_is_not_batch_first(bug):
    def forward(m, x):
        states, _ = m.rnn(x)  # <- here
        return m.head(states[:, -1])

    return over_time(forward, rnn=nn.LSTM(D, H, batch_first=not bug))


@bug("batch-mixing", "attend")
def test_attention_that_is_not_batch_first(bug):
    def forward(m, x):
        x = m.up(x)
        x = x + m.attend(x, x, x)[0]  # <- here
        return m.head(x.mean(1))

    return over_time(forward, up=nn.Linear(D, H), attend=nn.MultiheadAttention(H, 2, batch_first=not bug))


@bug("batch-mixing", says="bmm")
def test_attention_by_hand_over_the_batch(bug):
    def forward(m, x):
        x = m.up(x).transpose(0, int(bug))
        scores = x @ x.mT  # <- here
        return m.head((scores.softmax(-1) @ x).transpose(0, int(bug)).mean(1))

    return over_time(forward, up=nn.Linear(D, H))


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_a_norm_over_the_batch_is_trusted_in_a_library(folder):
    norm = eval(compile("lambda x: x - x.mean(0)", f"/{folder}/graphs/norm.py", "eval"))
    report = checked(lambda: train(Net(lambda m, x: m.head(norm(m.body(x))), body=mlp(H), head=nn.Linear(H, C))))
    assert [problem.kind for problem in report.problems] == ["batch-mixing"] * (folder == "project")


@bug("batch-mixing")
def test_a_view_in_place_of_a_transpose(bug):
    def forward(m, x):
        x = x.view(T, N, D) if bug else x.transpose(0, 1)
        return m.head(m.rnn(x)[0][-1])

    return over_time(forward, rnn=nn.GRU(D, H))


@bug("batch-mixing", says="mean")
def test_a_norm_over_the_wrong_axis(bug):
    def forward(m, x):
        x = m.body(x)
        x = x - x.mean(0 if bug else 1, keepdim=True)  # <- here
        return m.head(x)

    return train(Net(forward, body=mlp(H), head=nn.Linear(H, C)))


@bug("batch-mixing")
def test_a_language_model_that_recurs_over_the_batch(bug):
    parts = {"embed": nn.Embedding(V, H), "rnn": nn.GRU(H, H, batch_first=not bug), "head": nn.Linear(H, V)}
    return next_token(Net(lambda m, ids: m.head(m.rnn(m.embed(ids))[0]), **parts))


@pytest.mark.parametrize("length", [T, N])
@pytest.mark.parametrize("last", [True, False])
def test_a_model_that_is_time_first(length, last):
    def program():
        model = Net(lambda m, x: m.head(m.rnn(x)[0])[-1 if last else ...], rnn=nn.LSTM(D, H), head=nn.Linear(H, C))
        return train(model, lambda x, _: model(x.transpose(0, 1)).square().mean(), batches(length, D))

    assert checked(program).problems == []


def normed_by_hand(m, x):
    x = m.body(x)
    if m.training:
        m.mean = 0.9 * m.mean + 0.1 * x.mean(0).detach()
    return m.head(x - (x.mean(0) if m.training else m.mean))


ACROSS = {
    "a hand-made BatchNorm": normed_by_hand,
    "BatchNorm without statistics": lambda m, x: m.head(F.batch_norm(m.body(x), None, None, training=True)),
    "a graph": lambda m, x: m.head(torch.ones(N, N).tril() @ m.body(x)),
    "edges": lambda m, x: m.head(torch.zeros(N, H).index_add(0, torch.arange(N) // 2, m.body(x))),
    "neighbours": lambda m, x: m.head(m.body(x) + m.body(x)[torch.arange(N).roll(1)]),
    "one set": lambda m, x: m.head(((h := m.body(x)) @ h.T).softmax(1) @ h),
    "a ranking": lambda m, x: m.head(m.body(x))[:, 0].softmax(0),
    "a quantiser": lambda m, x: m.head((h := m.body(x)) + ((h / (s := h.abs().max() / 7)).round() * s - h).detach()),
    "minibatch spread": lambda m, x: m.head(torch.cat([(h := m.body(x))[:, 1:], h.std(0).mean().expand(N, 1)], 1)),
    "distances": lambda m, x: ((h := m.body(x))[:, None] - h[None]).square().sum(2),
}


@pytest.mark.parametrize("name", ACROSS)
def test_samples_that_meet_on_purpose(name):
    def program():
        model = Net(ACROSS[name], body=mlp(H), head=nn.Linear(H, C), mean=torch.zeros(H))
        return train(model, lambda x, _: model(x).sin().mean())

    assert checked(program).problems == []


@pytest.mark.parametrize("call", [lambda m, x: m(x, training=True), lambda m, x: m(x, True)])
def test_a_model_that_is_told_its_mode_by_an_argument(call):
    class Told(nn.Linear):
        def forward(self, x, training=False):
            return super().forward(x - x.mean(0) if training else x)

    torch.manual_seed(0)
    model = Told(D, C)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sw.check() as report:
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(call(model, torch.randn(N, D)), torch.randint(C, (N,))).backward()
            optimizer.step()
    assert report.problems == [] and "batch-mixing" in report.checked


@healthy
def test_a_contrastive_model_of_sequences():
    model = Net(lambda m, x: (h := m.body(x).mean(1)) @ h.T, body=mlp(H))
    return train(model, lambda x, _: F.cross_entropy(model(x), torch.arange(N)), batches(T, D))


def language_model(mix, **parts):
    return Net(lambda m, ids: m.head(mix(m, m.embed(ids))), embed=nn.Embedding(V, H), head=nn.Linear(H, V), **parts)


@bug("future-leak")
def test_attention_that_is_not_causal(bug):
    def mix(m, x):
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return x + F.scaled_dot_product_attention(x, x, x, is_causal=not bug)  # <- here

    return next_token(language_model(mix))


@bug("future-leak", says="1 earlier")
def test_a_convolution_that_is_padded_on_both_sides(bug):
    def mix(m, x):
        x = F.pad(x.mT, (1, 1) if bug else (2, 0))
        return m.conv(x).mT  # <- here

    return next_token(language_model(mix, conv=nn.Conv1d(H, H, 3)))


@bug("future-leak")
def test_a_mask_that_is_off_by_one(bug):
    def mix(m, x):
        mask = torch.ones(T, T, dtype=torch.bool).triu(2 if bug else 1)  # <- here
        return m.layer(x, src_mask=mask)

    return next_token(language_model(mix, layer=nn.TransformerEncoderLayer(H, 2, 16, batch_first=True)))


@bug("future-leak", "rnn")
def test_a_time_first_lstm_in_both_directions(bug):
    model = language_model(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(H, H // (1 + bug), bidirectional=bug))
    return train(model, lambda x, _: F.cross_entropy(model(x.T[:-1]).view(-1, V), x.T[1:].flatten()), texts())


@bug("future-leak")
def test_labels_that_are_shifted_inside_the_loss(bug):
    model = language_model(lambda m, x: x + (x.mean(1, keepdim=True) if bug else x.cumsum(1)))
    return train(model, lambda x, _: F.cross_entropy(model(x)[:, :-1].mT, x[:, 1:]), texts())


@healthy
def test_a_prefix_that_sees_itself():
    mask = torch.ones(T, T, dtype=torch.bool).tril() | (torch.arange(T) < 6)
    model = language_model(lambda m, x: F.scaled_dot_product_attention(x, x, x, mask))
    return train(
        model, lambda x, _: F.cross_entropy(model(x[:, :-1]).mT, x[:, 1:].where(torch.arange(T) >= 5, -100)), texts()
    )


@healthy
def test_a_decoder_that_copies_its_source():
    def forward(m, source, target):
        return m.head(m.embed(source).mean(1, keepdim=True) + m.embed(target).cumsum(1))

    model = Net(forward, embed=nn.Embedding(V, H), head=nn.Linear(H, V))
    return train(model, lambda x, _: F.cross_entropy(model(x, x[:, :-1]).mT, x[:, 1:]), texts())


@healthy
def test_a_variational_autoencoder_of_text():
    return next_token(language_model(lambda m, x: x + x.mean(1, keepdim=True) + torch.randn(N, 1, H)))


@bug("future-leak", "both.decoder.layers.0.self_attn")
def test_a_translation_model_without_its_mask(bug):
    def forward(m, source, target):
        mask = None if bug else nn.Transformer.generate_square_subsequent_mask(T)
        return m.head(m.both(m.embed(source), m.embed(target), tgt_mask=mask))  # <- here

    both = nn.Transformer(H, 2, 1, 1, 16, batch_first=True)
    model = Net(forward, embed=nn.Embedding(V, H), both=both, head=nn.Linear(H, V))
    return train(model, lambda x, _: F.cross_entropy(model(x.flip(1), x[:, :-1]).mT, x[:, 1:]), texts())


@healthy
def test_scores_of_pairs_beside_each_samples_own_output():
    model = Net(lambda m, x: (h := m.body(x), h.sum(1).softmax(0), (h @ h.T).softmax(0)), body=mlp())
    return train(model, lambda x, _: sum(output.square().mean() for output in model(x)))


def test_a_model_that_has_gone_nan_is_not_said_to_be_checked():
    with sw.check() as report:
        train(mlp(), data=[(x / 0, y) for x, y in batches()])
    assert "outputs are NaN; sapwood run explains" in report.not_checked["batch-mixing"]


@healthy
def test_a_support_set_as_large_as_its_queries():
    model = Net(lambda m, shots, x: -torch.cdist(m.body(x), m.body(shots).view(C, 2, H).mean(1)), body=mlp(H))
    return train(model, lambda x, y: F.cross_entropy(model(x, torch.randn(N, D) / 9), y))


@pytest.mark.parametrize("block", [2, 3, 4, 6])
@pytest.mark.parametrize("bug", [True, False])
def test_a_summary_of_a_block_of_tokens(block, bug):
    def mix(m, x):
        summaries = x.unflatten(1, (-1, block)).mean(2)
        summaries = summaries if bug else F.pad(summaries, (0, 0, 1, -1))
        return x + summaries.repeat_interleave(block, 1)

    report = checked(lambda: next_token(language_model(mix), length=12))
    assert [problem.kind for problem in report.problems] == ["future-leak"] * bug


class FusedHead(torch.autograd.Function):
    """Gives each target's log-probability, and keeps the logits to itself."""

    @staticmethod
    def forward(ctx, hidden, weight, targets):
        logits, chosen = hidden @ weight.T, targets[:, None] == torch.arange(V)
        ctx.save_for_backward(hidden, weight, chosen.float() - logits.softmax(1))
        return (logits * chosen).sum(1) - logits.logsumexp(1)

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, slopes = ctx.saved_tensors
        slopes = gradient[:, None] * slopes
        return slopes @ weight, slopes.T @ hidden, None


@bug("future-leak")
def test_a_head_that_is_fused_with_its_loss(bug):
    def forward(m, ids, labels):
        x = m.embed(ids)
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=not bug)  # <- here
        return FusedHead.apply(x[:, :-1].flatten(0, 1), m.weight, labels[:, 1:].clamp(min=0).flatten()).view(N, -1)

    model = Net(forward, embed=nn.Embedding(V, H), weight=nn.Parameter(torch.randn(V, H)))
    return train(model, lambda ids, _: -model(ids, ids).mean(), texts())


ROUTED = {
    "gather": lambda h: h.gather(0, torch.arange(N).roll(1)[:, None, None].expand_as(h)),
    "scatter": lambda h: h.scatter_add(0, torch.arange(N).roll(1)[:, None, None].expand_as(h), h),
    "index": lambda h: h.index_add(0, torch.arange(N).roll(1), h),
    "sort": lambda h: h.sort(0).values,
    "topk": lambda h: h.topk(N, 0).values,
    "cumsum": lambda h: h.cumsum(0),
    "a sparse graph": lambda h: torch.sparse.mm(torch.ones(N, N).tril().to_sparse(), h.flatten(1)).view_as(h),
    "distances": lambda h: h * torch.cdist(h.flatten(1), h.flatten(1), p=1).mean(1)[:, None, None],
    "a quantiser": lambda h: h / h.abs().max(),
    "a scale without a gradient": lambda h: h / torch.no_grad()(torch.std)(h),
}


@pytest.mark.parametrize("name", ROUTED)
def test_sequences_that_meet_on_purpose(name):
    report = checked(lambda: over_time(lambda m, x: m.head(ROUTED[name](m.up(x)).sin().mean(1)), up=nn.Linear(D, H)))
    assert report.problems == [] and "batch-mixing" in report.checked


@healthy
def test_an_autoencoder_of_text_with_a_codebook():
    def mix(m, x):
        code = x.mean(1, keepdim=True)
        return x + code + m.codes((1000 * code).abs().long().sum(2) % 97)

    return next_token(language_model(mix, codes=nn.Embedding(97, H)))


@healthy
def test_a_transformer_that_is_time_first():
    model = Net(lambda m, x: m.layer(m.up(x)), up=nn.Linear(D, H), layer=nn.TransformerEncoderLayer(H, 2, 16))
    return train(model, lambda x, _: model(x.transpose(0, 1).contiguous()).sin().mean(), batches(T, D))


@healthy
def test_weights_for_the_samples_beside_their_outputs():
    model = Net(lambda m, x: (h := m.body(x), h.softmax(0).sum(1)), body=mlp())
    return train(model, lambda x, _: sum(output.square().mean() for output in model(x)))
