"""A pytest plugin with the two options that CI adds: a seeded sample, and no skip by surprise."""

import random
import re

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--sample", type=float, metavar="FRACTION", help="run about this fraction of the tests"
    )
    parser.addoption("--sample-seed", default="0", help="any text; it decides which those are")
    parser.addoption(
        "--expected-skips",
        metavar="REGEX",
        help="fail whatever is skipped for a reason in which this is not found",
    )


def pytest_collection_modifyitems(config, items):
    fraction, seed = config.getoption("sample"), config.getoption("sample_seed")
    if fraction is None:
        return
    # Each test draws for itself, so adding one does not change the fate of another.
    drawn = {item: random.Random(seed + item.nodeid).random() < fraction for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not drawn[item]])
    items[:] = [item for item in items if drawn[item]]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _failed_if_unexpected((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _failed_if_unexpected((yield), collector.config)


def _failed_if_unexpected(report, config):
    expected = config.getoption("expected_skips")
    if expected is not None and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not re.search(expected, reason):
            report.outcome, report.longrepr = "failed", f"This skip is not expected. {reason}"
    return report
