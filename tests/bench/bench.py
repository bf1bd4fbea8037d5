"""Times memspy beside its peers, each in turn in one run. Arguments: the binary, then the sections to run."""
import os
import sys
import tempfile

import commands
import overhead

SECTIONS = {section.__name__: section for section in (*overhead.SECTIONS, *commands.SECTIONS)}

with tempfile.TemporaryDirectory(prefix="memspy-bench-") as scratch:
    os.chdir(scratch)
    for chosen in sys.argv[2:] or SECTIONS:
        SECTIONS[chosen]()
