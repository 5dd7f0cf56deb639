"""Runs Debian's rdma-core tests, unmodified, with one line of outcome each. The caller judges.

The arguments name the tests to run, as `test_cq.CQTest.test_resize_cq`. Without any, all run.
"""

import gc
import importlib
import os
import random
import signal
import sys
import time
import unittest
from collections.abc import Iterator
from pathlib import Path

TESTS = Path(os.environ.get("RDMA_CORE_TESTS", "/usr/share/doc/rdma-core/tests"))
PACKAGE = f"{TESTS.name}."
# A test that takes longer has hung.
TEST_SECONDS = 240


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def outcome(test: unittest.TestCase) -> tuple[str, str]:
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    for _, trace in result.failures + result.errors:
        return "fail", trace.strip().splitlines()[-1]
    for _, reason in result.skipped:
        return "skip", " ".join(reason.split())
    return "pass", ""


def report(name: str, start: float, verdict: str, reason: str = "") -> None:
    print(f"{verdict}\t{name}\t{time.monotonic() - start:.1f}\t{reason}", flush=True)


def run_apart(name: str, test: unittest.TestCase) -> None:
    """In a process of its own: some tests leak objects, and pyverbs can crash when it frees them later."""
    start = time.monotonic()
    if (child := os.fork()) == 0:
        signal.alarm(TEST_SECONDS)
        random.seed(name)
        report(name, start, *outcome(test))
        os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        report(name, start, "hang" if status == -signal.SIGALRM else "crash", f"status {status}")


def main() -> None:
    chosen, sys.argv[1:] = sys.argv[1:], []
    sys.path[:0] = [str(TESTS), str(TESTS.parent)]
    package = importlib.import_module(TESTS.name)
    package.parser.parse_args()
    loader = unittest.defaultTestLoader
    found = {test.id().removeprefix(PACKAGE): test for test in flatten(loader.loadTestsFromModule(package))}
    # So that no child copies the pages of what is loaded by now.
    gc.freeze()
    for name in chosen or found:
        run_apart(name, found[name])


main()
