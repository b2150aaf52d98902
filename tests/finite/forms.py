"""The same values in each layout and type that a reading must understand."""

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:.*(in beta state|in prototype stage)")

FORMS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.T,
    "strided": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "parameter": torch.nn.Parameter,
    "half": lambda t: t.half(),
    "bfloat16": lambda t: t.bfloat16(),
    "double": lambda t: t.double(),
    "float8": lambda t: t.to(torch.float8_e5m2),
    "complex": lambda t: torch.complex(t, torch.zeros_like(t)).conj(),
    "coo": lambda t: t.to_sparse(),
    "csr": lambda t: t.to_sparse_csr(),
    "jagged": lambda t: torch.nested.nested_tensor([t, t[:1]], layout=torch.jagged),
}
