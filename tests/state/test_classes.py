"""A checkpoint names each dataclass in it by its module. These come back as themselves, wherever they live now."""

import subprocess
import sys
from pathlib import Path

import sapwood as sw
from sapwood.program import Block, Operator, Variable


def test_the_records_in_a_released_checkpoint_keep_their_classes():
    kept = {}
    assert sw.Checkpoints(Path(__file__).parents[1] / "stored/checkpoint-v1-records", {"kept": kept}).restore() == 7
    finding, stats, program = kept["finding"], kept["stats"], kept["program"]
    assert (type(finding), type(stats), type(program)) == (sw.Finding, sw.Stats, sw.Program)
    assert finding == sw.Finding(
        7,
        phase="backward",
        op="sqrt",
        file="train.py",
        line=11,
        rows=[1],
        reproduced=True,
        headline="step 7 made NaN gradients.",
        source=("train.py:11   loss.sqrt()",),
    )
    assert "train.py:11   loss.sqrt()" in str(finding)
    assert (stats.mean, stats.nan) == (2.0, 1)
    (block,) = program.blocks
    assert (type(block), type(block.operators[0]), type(block.variables[0])) == (Block, Operator, Variable)
    assert "sqrt" in program.listing()


def test_they_do_so_in_a_script_that_has_not_used_them_yet():
    script = "import sapwood as sw, sys; kept = {}; sw.Checkpoints(sys.argv[1], {'kept': kept}).restore()"
    script += "; assert [type(kept[name]) for name in ('finding', 'program')] == [sw.Finding, sw.Program]"
    folder = Path(__file__).parents[1] / "stored/checkpoint-v1-records"
    subprocess.run([sys.executable, "-c", script, folder], check=True)
