"""A pytest plug-in for a machine that has a card and few packages.

It skips what needs a missing package, and lets several processes share out the tests.
"""

import pytest

# The report runs without these. A dry run hides them.
OPTIONAL = {
    *("anthropic", "fastapi", "gguf", "hypothesis", "jsonschema", "llguidance", "openai", "peft"),
    *("prompt_toolkit", "pydantic", "ray", "starlette", "uvicorn", "xdist"),
}


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", help="as in 2/8: run every eighth test, from test 2")


def missing_package(error):
    """The optional package whose absence caused this error, if any."""
    while error:
        package = isinstance(error, ImportError) and (error.name or "").partition(".")[0]
        if package in OPTIONAL:
            return package
        error = error.__cause__ or error.__context__
    return None


def skip_if_missing(report, error, path):
    if package := missing_package(error):
        report.outcome = "skipped"
        report.longrepr = (str(path), 0, f"left out, as {package} is missing")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    call = getattr(report, "call", None)
    return skip_if_missing(report, call and call.excinfo and call.excinfo.value, collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return skip_if_missing((yield), call.excinfo and call.excinfo.value, item.path)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("share").split("/"))
    items[:] = items[first::step]
