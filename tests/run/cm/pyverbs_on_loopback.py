"""Runs the rdma_cm tests of rdma-core, from the folder that is named. They look for their address in sysfs."""

import importlib
import sys
import unittest
from pathlib import Path
from typing import Any

# All but those of multicast.
PASSES = 7


def on_loopback(test: Any, device: str, port: int, gid_index: int) -> None:
    test.args.append([device, port, gid_index, "127.0.0.1", None])


def main() -> None:
    folder = Path(sys.argv.pop())
    sys.path[:0] = [str(folder), str(folder.parent)]
    importlib.import_module("tests").parser.parse_args()
    importlib.import_module("tests.base").RDMATestCase._get_ip_mac = on_loopback
    result = unittest.TextTestRunner(verbosity=2).run(
        unittest.defaultTestLoader.loadTestsFromName("tests.test_rdmacm")
    )
    sys.exit(not result.wasSuccessful() or result.testsRun - len(result.skipped) != PASSES)


main()
