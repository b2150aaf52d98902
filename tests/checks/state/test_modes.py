import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.checks.programs import C, D, H, N, batches, bug, checked, epochs, healthy, mlp, table, train, validate


def then(model, change):
    def after(model):
        validate(model, batches(steps=1))
        change(model)

    return epochs(DataLoader(table(), N), 2, model, after=after)


@bug("eval-mode-in-training", says="Dropout")
def test_dropout_that_stays_off(bug):
    return then(mlp(C, D, nn.Dropout()), lambda model: model.train(not bug))


@pytest.mark.parametrize("layer", [nn.Identity, lambda: nn.Dropout(0)])
def test_a_model_for_which_the_mode_makes_no_difference(layer):
    assert checked(lambda: then(mlp(C, D, layer()), nn.Module.eval)).problems == []


@healthy
def test_statistics_that_are_frozen_later():
    return then(mlp(C, D, nn.BatchNorm1d(H)), lambda model: model[2].eval())


@healthy
def test_a_model_that_always_trains_in_eval_mode():
    return then(mlp(C, D, nn.Dropout()).eval(), nn.Module.eval)


@healthy
def test_a_critic_that_rests_in_eval_mode():
    critic, maker = train(mlp(C, D, nn.Dropout())), mlp(D)
    with torch.no_grad():
        critic.eval()(torch.ones(N, D))
    return train(maker, lambda x, y: F.cross_entropy(critic(maker(x)), y))
