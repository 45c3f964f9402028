# SPDX-License-Identifier: Apache-2.0
"""One instance, through nova's API and its host's agent."""

import re
from dataclasses import dataclass

from tests.openstack.waiting import until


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
        return self.show().fault["message"]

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

    def last_action(self):
        compute = self.rig.admin.compute
        newest = next(compute.server_actions(self.id))
        return compute.get_server_action(newest.request_id, self.id)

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
            for boot_id, number, said in re.findall(r"TEST (\S+) (\d+) (.*?)\r?\n", self.console()):
                line, last = Line(boot_id, int(number), said), self.last
                assert not said.startswith("FAILED"), said
                if boot_id in self._earlier_boots or (last and line.number <= last.number):
                    continue
                assert not last or boot_id == last.boot_id, "the guest has rebooted"
                if said.startswith(text):
                    return line
            return None

        self.last = until(next_line, repr(text), timeout_s, lambda: self.console()[-3000:], 1)
        return self.last.text.removeprefix(text).strip()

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
