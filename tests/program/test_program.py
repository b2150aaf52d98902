import pickle

import sapwood as sw
from tests.program.helpers import traced_training


def test_a_pickle_from_when_the_class_was_in_another_module_opens():
    program = traced_training(1)
    older = pickle.dumps(program, protocol=2).replace(b"sapwood.program.program\n", b"sapwood.program.record\n")
    assert b"sapwood.program.record\nProgram" in older
    loaded = pickle.loads(older)
    assert type(loaded) is sw.Program and loaded == program
