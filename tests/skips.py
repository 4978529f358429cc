"""A pytest plugin: with `--fail-on-skip`, a test that was skipped for want of something fails."""

import pytest

NO_HISTORY = "needs the released commit, which this copy of the repository lacks"
EXPECTED = [NO_HISTORY]


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="for CI, which has everything")


def _strict(report, config):
    if report.skipped and config.getoption("--fail-on-skip"):
        reason = report.longrepr[-1]
        if not any(expected in reason for expected in EXPECTED):
            report.outcome, report.longrepr = "failed", f"This may not be skipped here. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _strict((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _strict((yield), collector.config)
