# SPDX-License-Identifier: Apache-2.0
"""OpenStack Watcher, for as long as a test needs it."""

from contextlib import ExitStack, contextmanager

from tests.openstack.cloud import settings


@contextmanager
def running(controller, admin):
    """Yields a function that gets a path of its API, or posts a body to it."""

    def call(path, body=None):
        url = f"{settings.url('watcher')}/v1/{path}"
        answer = admin.session.request(url, "POST" if body else "GET", json=body, raise_exc=False)
        assert answer.ok, answer.text
        return answer.json()

    controller.sql("DROP DATABASE IF EXISTS watcher; CREATE DATABASE watcher CHARACTER SET utf8")
    controller.write("/etc/watcher/watcher.conf", settings.ini(settings.WATCHER))
    controller.run("watcher-db-manage", "create_schema")
    with ExitStack() as stack:
        for service in ("w-eng", "w-app", "watcher"):
            stack.callback(controller.stop, service)
        controller.start("w-eng", "watcher-decision-engine")
        controller.start("w-app", "watcher-applier")
        controller.serve("watcher")
        controller.wait_for("w-eng", lambda: "memlego" in str(call("strategies")))
        yield call
