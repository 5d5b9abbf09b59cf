"""A program may go on in other threads after its main thread has ended."""

import subprocess
import sys

SCRIPT = """
import threading
from nanoserve.support.host import in_shares

def work():
    threading.main_thread().join()
    done = set()
    in_shares(done.update, 10, threads=3)
    print(sorted(done))

threading.Thread(target=work).start()
"""


def test_work_that_threads_would_share_is_still_done():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert printed.strip() == str(list(range(10)))
