"""docs/compatibility.md and the rules in the code say the same."""

import ast
import re
from pathlib import Path

import pytest

from tests.combinations.cases import rules

ROOT = Path(__file__).parents[2]
RULE_FILES = ["loading/resolve.py", "features/kv_policies/rules.py", "features/parallel/feature.py"]
RULE_FILES += ["features/pooling/feature.py"]
# These refuse mostly bad input, but also a few combinations.
OTHER_FILES = ["features/kv_policies/policy_set.py", "features/speculative/feature.py", "config.py"]
OTHER_FILES += ["features/kv_policies/feature.py"]
OTHER_FILES += ["backends/cpu/backend.py", "backends/gpu/device.py", "features/offload/feature.py"]


def messages(files):
    """What each `raise` and each `Rule` that refuses says, with {} for its values."""
    for name in files:
        for node in ast.walk(ast.parse((ROOT / "nanoserve" / name).read_text("utf-8"))):
            text = None
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "Rule":
                text = node.args[1] if len(node.args) == 2 else None  # a third is its log level
            if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
                text = node.exc.args[0]
            if isinstance(text, ast.JoinedStr):
                yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in text.values)
            elif isinstance(text, ast.Constant) and isinstance(text.value, str):
                yield text.value


def table():
    """Each row's cells."""
    lines = (ROOT / "docs" / "compatibility.md").read_text("utf-8").splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")][1:]


QUOTED = [words for *_, said, _ in table() for words in re.findall('"(.+?)"', said)]
RULES = list(messages(RULE_FILES))


def test_every_row_quotes_its_error_and_has_a_fix():
    assert len(RULES) > len(RULE_FILES) and len(set(QUOTED)) == len(QUOTED)
    for what, against, said, fix in table():
        assert what and against and said.startswith('"') and fix


@pytest.mark.parametrize("message", RULES, ids=lambda message: message[:40])
def test_a_rule_in_the_code_stands_once_in_the_table(message):
    assert len([words for words in QUOTED if words in message]) == 1


def test_the_table_has_no_rule_that_the_code_lacks():
    said = list(messages(RULE_FILES + OTHER_FILES))
    assert [words for words in QUOTED if not any(words in message for message in said)] == []


def test_the_cases_expect_only_what_the_table_says():
    assert set(rules({})) <= set(QUOTED)
