# SPDX-License-Identifier: Apache-2.0
"""One instance, through nova's API and its host's agent."""

import re
from dataclasses import dataclass

from tests.openstack.waiting import until

_LINE = re.compile(r"TEST ([0-9a-f-]{36}) (\d+) (.*?)\r?\n")


@dataclass(frozen=True)
class Line:
    """What guest.sh's `say` wrote."""

    boot_id: str
    number: int
    text: str


class Server:
    def __init__(self, rig, server_id):
        self.rig = rig
        self.id = server_id
        self.last = None
        """The last line that `hear` returned."""
        self._earlier_boots = set()

    def show(self):
        return self.rig.admin.compute.get_server(self.id)

    @property
    def host(self):
        return self.show().compute_host

    @property
    def fault(self):
        # nova records it a moment after the status.
        return until(lambda: self.show().fault, "a fault")["message"]

    def act(self, action, as_admin=False, **arguments):
        compute = (self.rig.admin if as_admin else self.rig.tenant).compute
        body = {action: arguments or None}
        answer = compute.post(f"/servers/{self.id}/action", json=body, microversion="2.74")
        assert answer.ok, answer.text
        return answer

    def settle(self, timeout_s=240):
        """Wait for nova to finish what it is doing, and return the status."""

        def status():
            server = self.show()
            return not server.task_state and server.status != "BUILD" and server.status

        return until(status, "nova", timeout_s, self.show, pause_s=0.5)

    def until(self, status):
        assert self.settle() == status, self.show().fault

    def do(self, action, status="ACTIVE", **arguments):
        self.act(action, **arguments)
        self.until(status)

    def until_refused(self, reason):
        """Until the last action has this in an event, and has left the instance running.

        nova clears the task state once more after a refused suspend, so let no action follow one.
        """
        compute = self.rig.admin.compute
        request_id = next(compute.server_actions(self.id)).request_id

        def details():
            events = compute.get_server_action(request_id, self.id).events
            return "\n".join(event.details or "" for event in events)

        until(lambda: reason in details(), reason, context=details)
        self.until("ACTIVE")

    def migration(self):
        mine = self.rig.admin.compute.migrations(server_id=self.id)
        return max(mine, key=lambda migration: migration.id)

    def nudge(self):
        self.act("trigger_crash_dump")

    def console(self):
        return self.rig.tenant.compute.get_server_console_output(self.id)["output"]

    def hear(self, text, new_boot=False, timeout_s=120):
        """The guest's next line that starts with `text`: in this boot, or else in a new one."""
        if new_boot and self.last:
            self._earlier_boots.add(self.last.boot_id)
            self.last = None

        def next_line():
            return next((line for line in self._unheard() if line.text.startswith(text)), None)

        self.last = until(next_line, repr(text), timeout_s, lambda: self.console()[-3000:], 1)
        return self.last.text.removeprefix(text).strip()

    def catch_up(self):
        """From here on, `hear` gives only what the guest has yet to say."""
        self.last = [self.last, *self._unheard()][-1]

    def _unheard(self):
        last = self.last
        for boot_id, number, text in _LINE.findall(self.console()):
            assert not text.startswith("FAILED"), text
            if boot_id not in self._earlier_boots:
                assert not last or boot_id == last.boot_id, "the guest has rebooted"
                if not last or int(number) > last.number:
                    yield Line(boot_id, int(number), text)

    def guest(self, host=None):
        """As 'memlego status' has it, or None."""
        guests = self.rig.status(host or self.host)["guests"]
        return next((guest for guest in guests if guest["uuid"] == self.id), None)

    def until_guest(self, condition, what, timeout_s=120):
        host = self.host
        until(
            lambda: (guest := self.guest(host)) and condition(guest),
            what,
            timeout_s,
            lambda: self.rig.status(host),
        )

    def until_bricks(self, *bricks, timeout_s=120):
        self.until_guest(lambda guest: guest["bricks"] == list(bricks), bricks, timeout_s)

    def until_missing(self, brick, reason, timeout_s=120):
        self.until_guest(lambda g: reason in g["missing_bricks"].get(brick, ""), reason, timeout_s)
