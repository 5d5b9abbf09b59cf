"""What the user docs of commit 2582316 show, to which every later version is held.

If a test fails, mend the package: leave `recorded/` and `plugins.py` as they are. A break that
users gain from goes in `DELIBERATE` of test_surface.py, with its upgrade step in CHANGELOG.md.
"""

import json
from pathlib import Path

RECORDED = Path(__file__).parent / "recorded"


def recorded(name):
    return json.loads((RECORDED / name).read_text("utf-8"))
