# SPDX-License-Identifier: Apache-2.0
import time


def until(condition, what, timeout_s=120, context=str, pause_s=0.3):
    """The condition's first true value. `context` says more when it never comes."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}\n{context()}"
        time.sleep(pause_s)
    return result
