"""What release 0.1.0 (commit 3d19741) offers, to which every later version is held.

Only public names are used here. If a test fails, mend the package: leave `recorded/` and
`plugins.py` as they are.
"""

import json
from pathlib import Path

RECORDED = Path(__file__).parent / "recorded"


def recorded(name):
    return json.loads((RECORDED / name).read_text("utf-8"))
