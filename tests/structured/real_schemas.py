"""Tries real schemas: few may be refused, and no reply that ends by itself may be invalid.

    python -m tests.structured.real_schemas jsonschemabench/data

The folder is that of github.com/guidance-ai/jsonschemabench, with a folder for each collection.
The replies are random walks under the masks, and the jsonschema package judges them.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from tests.structured.walks import matchers, walk

MAX_REFUSED = 0.08


def outcomes(path, walks):
    """Pairs of what happened and its details."""
    text = path.read_text(encoding="utf-8")
    try:
        schema = json.loads(text)
        new_matcher = matchers(json=schema)
    except (TypeError, ValueError) as error:
        yield "refused", str(error)
        return
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # An empty registry keeps the package from fetching references.
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER, registry=Registry())
    for seed in range(walks):
        try:
            reply = walk(new_matcher, seed)
        except RuntimeError as error:
            yield "failed", str(error)
            continue
        if reply is None:
            yield "unfinished", ""
            continue
        try:
            fault = next(validator.iter_errors(json.loads(reply)), None)
        except (re.error, Unresolvable) as error:  # such as \p{L}, which Python's regexes lack
            yield "unjudged", str(error)
            continue
        yield ("invalid", f"{fault.json_path}: {fault.message[-300:]}") if fault else ("valid", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", type=int, default=50, help="schemas from each collection")
    parser.add_argument("--walks", type=int, default=5, help="replies for each schema")
    parser.add_argument("--seed", type=int, default=0, help="chooses the schemas")
    options = parser.parse_args()
    paths = []
    for collection in sorted(filter(Path.is_dir, options.folder.iterdir())):
        files = sorted(collection.glob("*.json"))
        paths += random.Random(options.seed).sample(files, min(options.each, len(files)))
    if not paths:
        parser.error(f"{options.folder} has no folders of schemas")
    counts = Counter()
    for path in paths:
        for outcome, details in outcomes(path, options.walks):
            counts[outcome] += 1
            if details:
                print(f"{outcome} {path.parent.name}/{path.name}: {details[:400]!a}", flush=True)
    refused = counts.pop("refused", 0)
    print(f"{refused} of {len(paths)} schemas are refused. Replies: {dict(counts)}")
    return 1 if counts["invalid"] or refused >= MAX_REFUSED * len(paths) else 0


if __name__ == "__main__":
    sys.exit(main())
