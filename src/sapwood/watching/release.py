"""Lets go of the tensors that a watch holds, when the script may want their memory back."""

from sapwood import _torch
from sapwood._loop.tracker import current
from sapwood.watching.steps import Steps


class Releaser:
    """Makes `del model` free a model as it does under `python`, though the driver and the tape have listed its tensors.

    What is still in use is listed again when the next step begins.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        steps.members.on_deletion = self.release_if_idle

    @_torch.uncompiled
    def release_if_idle(self) -> None:
        """Let go of what the script may have deleted. It is called at any point, and acts only between calls."""
        recorder = self._steps.recorder
        if recorder.is_recording:
            try:
                recorder.pause(self)
                self._steps.safely(self._release_unless_needed)
            finally:
                recorder.resume(self)

    @_torch.uncompiled
    def forget_tensors(self) -> None:
        """Drop the weak references to tensors too, which `swap_tensors` refuses. That costs the open step."""
        if self._steps.recorder.is_watched_thread and current.tracker is not None:
            current.tracker.forget_weights()
            self.drop_everything()

    def drop_everything(self) -> None:
        self._steps.tape.forget_tensors()
        self._release()

    def _release_unless_needed(self) -> None:
        steps = self._steps
        if not steps.driver.holds_tensors():
            return
        training = steps.members.training
        can_go_on = bool(training.models or training.optimizers or training.loose)
        if not (steps.has_open_step and can_go_on and steps.tape.is_mid_step):
            self._release()

    def _release(self) -> None:
        self._steps.step_aside()
        self._steps.driver.release()
