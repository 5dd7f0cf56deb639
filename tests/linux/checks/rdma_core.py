"""Runs Debian's rdma-core tests, unmodified, with one line of outcome each. The caller judges.

The arguments name the tests to run, as `test_cq.CQTest.test_resize_cq`. Without any, all run.
"""

import faulthandler
import importlib
import os
import random
import sys
import time
import unittest
from collections.abc import Iterator
from pathlib import Path

TESTS = Path(os.environ.get("RDMA_CORE_TESTS", "/usr/share/doc/rdma-core/tests"))
PACKAGE = f"{TESTS.name}."
# A test that takes longer has hung. The process then prints its stack and exits, even from inside a C call.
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


def main() -> None:
    chosen, sys.argv[1:] = sys.argv[1:], []
    sys.path[:0] = [str(TESTS), str(TESTS.parent)]
    package = importlib.import_module(TESTS.name)
    package.parser.parse_args()
    loader = unittest.defaultTestLoader
    found = {test.id().removeprefix(PACKAGE): test for test in flatten(loader.loadTestsFromModule(package))}
    for name in chosen or list(found):
        faulthandler.dump_traceback_later(TEST_SECONDS, exit=True)
        random.seed(name)
        start = time.monotonic()
        verdict, reason = outcome(found.pop(name)) if name in found else ("absent", "")
        print(f"{verdict}\t{name}\t{time.monotonic() - start:.1f}\t{reason}", flush=True)


main()
