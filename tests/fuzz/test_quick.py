"""The first cases of each fuzz target, in a process of their own, which a crash would end."""

import sys

from tests.fuzz.targets import TARGETS
from tests.support import ROOT, run


def test_damaged_files_work_or_are_refused():
    report = run(sys.executable, "-m", "tests.fuzz", *TARGETS, "--cases", 80, cwd=ROOT)
    assert [line.partition(":")[0] for line in report.splitlines()] == list(TARGETS)
