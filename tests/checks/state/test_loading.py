import copy

import torch
from torch import nn

from tests.checks.programs import C, D, H, Net, batches, bug, healthy, mlp, train


def prefixed(state):
    return {f"module.{key}": value for key, value in state.items()}


@bug("weights-lost", says="module.0.weight")
def test_keys_with_a_prefix(bug):
    model, state = mlp(), mlp().state_dict()
    model.load_state_dict(prefixed(state) if bug else state, strict=False)  # <- here
    return train(model)


@bug("weights-lost", says="Initialise first")
def test_an_initialisation_after_the_load(bug):
    model, state = mlp(), mlp().state_dict()
    model.load_state_dict(state)
    for layer in model[0], model[2]:
        nn.init.xavier_uniform_(layer.weight)  # <- here
    if not bug:
        model.load_state_dict(state)
    return train(model)


@healthy
def test_a_second_try_with_other_keys():
    model, state = mlp(), mlp().state_dict()
    if model.load_state_dict(prefixed(state), strict=False).missing_keys:
        model.load_state_dict(state)
    return train(model)


@healthy
def test_a_renamed_head():
    model = mlp()
    model.load_state_dict({key.replace("2.", "fc."): value for key, value in mlp().state_dict().items()}, strict=False)
    return train(model)


@healthy
def test_top_layers_that_are_initialised_again():
    model = mlp(C, D, nn.Linear(H, H))
    model.load_state_dict(mlp(C, D, nn.Linear(H, H)).state_dict())
    model[2].reset_parameters()
    model[3].reset_parameters()
    return train(model)


@bug("self-copy", says="taken after update 8")
def test_a_best_state_that_is_the_live_one(bug):
    model = train(mlp())
    best = model.state_dict() if bug else copy.deepcopy(model.state_dict())
    train(model)
    model.load_state_dict(best)  # <- here
    return model


@bug("self-copy", says="onto themselves")
def test_a_target_that_is_the_model(bug):
    model = mlp()
    target = model if bug else copy.deepcopy(model)
    return train(model, after=lambda: target.load_state_dict(model.state_dict()))


def averaged(model, average):
    @torch.no_grad()
    def blend():
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.1)

    return train(model, after=blend)


@bug("self-copy", says="onto themselves")
def test_an_average_that_is_a_shallow_copy(bug):
    model = mlp()
    return averaged(model, copy.copy(model) if bug else copy.deepcopy(model))


@healthy
def test_a_shared_encoder():
    body = mlp(H)
    return averaged(nn.Sequential(body, nn.Linear(H, C)), nn.Sequential(body, nn.Linear(H, C)))


@healthy
def test_a_state_that_is_edited():
    model = mlp()

    def edit():
        model.load_state_dict(model.state_dict() | {"2.bias": torch.zeros(C)})
        state = model.state_dict()
        state["0.weight"].clamp_(-0.3, 0.3)
        model.load_state_dict(state)

    return train(model, after=edit)


@healthy
def test_a_state_that_is_handed_back_at_the_end():
    model = train(Net(lambda m, x: m.body(x), body=mlp()), data=batches())
    model.load_state_dict(model.state_dict())
    return model
