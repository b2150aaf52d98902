"""What the readers of model files share."""

import re

from sapwood.program.record import Block, check_nesting

_FRAME = re.compile(r'^ *File "([^"\n]+)", line (\d{1,9})', re.MULTILINE)
_FRAMEWORK = re.compile(
    r"(^|[/\\])((site|dist)-packages[/\\](torch|paddle|decorator)|python[/\\]paddle)[/\\.]|^<|^torch/"
)


def source_line(traceback: object) -> tuple[str | None, int | None]:
    """The innermost frame of a printed Python stack, whole or as a list of lines, that lies outside the framework.

    >>> source_line('File "net.py", line 7, in forward\\n File "/lib/site-packages/torch/nn.py", line 9, in relu')
    ('net.py', 7)
    """
    text = "\n".join(map(str, traceback)) if isinstance(traceback, list) else str(traceback)
    for file, line in reversed(_FRAME.findall(text)):
        if not _FRAMEWORK.search(file):
            return file, int(line)
    return None, None


def begin_block(blocks: list[Block], parent: int) -> int:
    """Add an empty block and give its index. It holds the place, since the blocks inside it are read first."""
    depth, around = 0, parent
    while around != -1:
        depth, around = depth + 1, blocks[around].parent
    check_nesting(depth, "blocks")
    blocks.append(Block(len(blocks), parent))
    return len(blocks) - 1
