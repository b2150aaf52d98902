"""Every private torch name, and what differs between its versions. `tests/test_torch.py` checks what is assumed."""

# ruff: noqa: F403
from sapwood._torch.autograd import *
from sapwood._torch.compiler import *
from sapwood._torch.containers import *
from sapwood._torch.devices import *
from sapwood._torch.loaders import *
from sapwood._torch.modes import *
from sapwood._torch.modules import *
from sapwood._torch.operators import *
from sapwood._torch.optimizers import *
from sapwood._torch.parallel import *
from sapwood._torch.pickles import *
from sapwood._torch.tensors import *
from sapwood._torch.workers import *
