"""The tracker against a model of a loop, on real torch calls in any order."""

import contextlib

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch import nn

from sapwood._loop import events
from sapwood._loop.listeners import listening, paused
from sapwood._loop.tracker import Phase, current
from tests.loop.hearing import Hearing


class Derived(torch.optim.SGD):
    """Torch runs the hooks for its own step, and again for that of its base."""

    def step(self, closure=None):
        return super().step(closure)


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        parameters = list(parameters)
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(parameters, 0.01)

    def step(self):
        self.inner.step()


class Raising(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        raise ArithmeticError


class Loop(RuleBasedStateMachine):
    """Each rule makes real calls, and says which events they are."""

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        kinds = {"plain": torch.optim.SGD, "derived": Derived, "wrapping": Wrapping, "raising": Raising}
        self.optimizers = {name: kind(self.model.parameters()) for name, kind in kinds.items()}
        self.hearing, self.expected, self.blocks = Hearing(), [], contextlib.ExitStack()
        self.tracker = self.blocks.enter_context(listening(self.hearing))
        self.phase, self.knows_an_optimizer, self.has_written, self.may_be_by_hand = Phase.FORWARD, False, False, False

    def teardown(self):
        self.blocks.close()
        assert current.tracker is None

    def expect(self, *names):
        """An update by hand is told before whatever shows that the loop has gone on."""
        if names[0] in ("Forward", "ZeroGrad of a module") and self.may_be_by_hand and self.has_written:
            self.expected.append("Update by hand")
            self.phase, self.may_be_by_hand = Phase.FORWARD, False
        self.expected += names

    def see_an_optimizer(self):
        self.knows_an_optimizer, self.may_be_by_hand = True, False

    def loss(self):
        self.expect("Forward")
        return self.model(torch.ones(2)).sum()

    def have_gradients(self):
        self.phase, self.has_written, self.may_be_by_hand = Phase.GRADIENTS, False, not self.knows_an_optimizer

    @rule()
    def forward(self):
        self.loss()

    @rule()
    def backward(self):
        self.loss().backward()
        self.expect("Backward of 1 loss")
        self.have_gradients()

    @rule()
    def backward_under_a_scaler(self):
        loss = self.loss()
        torch.amp.GradScaler("cpu", init_scale=4).scale(loss).backward()
        self.expect("Scaling scale", "Backward of 1 loss")
        self.have_gradients()
        assert self.hearing.latest_loss == loss.item()

    @rule()
    def gradient_penalty(self):
        torch.autograd.grad(self.loss(), list(self.model.parameters()), create_graph=True)
        self.expect("Backward that does not train")

    @rule()
    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.expect("Clip")

    @rule(of_module=st.booleans())
    def zero_grad(self, of_module):
        (self.model if of_module else self.optimizers["plain"]).zero_grad()
        self.expect("ZeroGrad of a module" if of_module else "ZeroGrad")
        if not of_module:
            self.see_an_optimizer()

    @rule(name=st.sampled_from(["plain", "derived", "wrapping"]))
    def step(self, name):
        self.optimizers[name].step()
        self.expect("OptimizerStep", "Update", *["Update of an inner optimizer"] * (name == "wrapping"))
        self.see_an_optimizer()
        self.phase = Phase.FORWARD

    @rule(name=st.sampled_from(["plain", "derived"]))
    def step_with_a_closure(self, name):
        self.see_an_optimizer()
        self.expect("OptimizerStep", "Closure")
        self.optimizers[name].step(lambda: self.loss().backward())
        self.expect("Backward of 1 loss", "Update")
        self.phase = Phase.FORWARD

    @rule(in_closure=st.booleans())
    def step_that_raises(self, in_closure):
        with pytest.raises(ArithmeticError):
            self.optimizers["plain"].step(lambda: 1 / 0) if in_closure else self.optimizers["raising"].step()
        self.see_an_optimizer()
        self.expect("OptimizerStep", "Closure" if in_closure else "Update")
        self.forward()  # the next event shows that the step is over

    @rule()
    def forward_that_raises(self):
        self.expect("Forward")
        with pytest.raises(RuntimeError):
            self.model(torch.ones(3))

    @precondition(lambda self: self.phase is Phase.GRADIENTS)
    @rule()
    def write_to_the_weights(self):
        with torch.no_grad():
            self.model[0].weight.mul_(0.5)
        self.has_written = True

    @rule()
    def work_while_paused(self):
        with paused():
            torch.optim.SGD([weight := torch.ones(1, requires_grad=True)]).step(weight.sum().backward)

    @rule()
    def another_listener_comes_and_goes(self):
        with listening(inner := Hearing()):
            self.clip()
        assert inner.heard == ["Clip"]

    @invariant()
    def agrees_with_the_model(self):
        assert self.hearing.heard == self.expected
        assert self.tracker.phase is self.phase and self.tracker.forward is None and not self.hearing.open


TestLoop = Loop.TestCase
TestLoop.settings = settings(max_examples=40, stateful_step_count=15)


def test_a_listeners_error_goes_to_it_and_the_others_still_hear():
    class Failing(Hearing):
        def before(self, event):
            raise KeyError(type(event).__name__)

        def failed(self, error):
            self.heard.append(error.args[0])

    with listening(failing := Failing()), listening(other := Hearing()):
        nn.Tanh()(torch.ones(1))
    assert failing.heard == other.heard == ["Forward"]


def test_an_optimizers_own_hook_comes_before_the_update_and_nothing_is_left_on_it():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    with listening(hearing := Hearing()), optimizer.register_step_pre_hook(lambda *_: hearing.heard.append("own")):
        optimizer.step(), optimizer.step()
    assert hearing.heard == ["OptimizerStep", "own", "Update"] * 2 and not optimizer._optimizer_step_pre_hooks


def test_torch_is_hooked_only_for_what_some_listener_wants():
    class Backwards(events.Listener):
        wants = (events.Backward,)

    call, engine = nn.Module.__call__, torch.autograd._engine_run_backward
    with listening(Backwards()):
        with listening(Hearing()):
            assert nn.Module.__call__ is not call
        assert nn.Module.__call__ is call and torch.autograd._engine_run_backward is not engine
    assert torch.autograd._engine_run_backward is engine
