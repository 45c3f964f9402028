# SPDX-License-Identifier: Apache-2.0
"""What the agent knows of one QEMU process."""

import math
import time
from dataclasses import dataclass, field

from memlego_plugin.core.link import QUIET_S, Hints, Latest, Link
from memlego_plugin.core.sampler import Sampler
from memlego_plugin.host.channel.protocol import Report
from memlego_plugin.policy.confinement import Standing
from memlego_plugin.policy.history import History
from memlego_plugin.policy.model import Grade
from memlego_plugin.policy.needs import Starvation

RESPONSIVE_S = 3.0
# For a daemon that sends no hints, and so never slows down.
SILENCE_S = 10.0


@dataclass
class Run:
    """Sizes are the guest's RAM, without what is hot-plugged or QEMU's own."""

    id: int
    sampler: Sampler
    current_mb: int
    pid: int | None = None
    resident_mb: int = 0
    """What QEMU really holds, its own memory included and the window not."""
    held_mb: int | None = None
    """The same by its cgroup, with what zswap holds of it. Known only while the host pages."""
    paged_mb: int = 0
    """What the host has paged out of it then."""
    active_mb: int | None = None
    """What it would hold then if all that it uses were in RAM, and all that is cold were not."""
    paging_stall: float = 0.0
    """The part of its time that it waits for that to come back."""
    is_squeezed: bool = False
    """It waits for that because the host has no idle memory to take."""
    fair_mb: int | None = None
    """Its guest's share of the budget, if it holds more than that on a contended host."""
    own_mb: int = 0
    """The part of `resident_mb` that is not its guest's. Zero unless it has mattered."""
    own_measured_at: float = -math.inf
    chunks_known: bool = False
    """It has loaded no image, or its guest has said which chunks it holds. Else it may have any."""
    overdrawn_mb: int = 0
    """What it last wrote outside its grants."""
    overdrawn_at: float = -math.inf
    target_mb: int | None = None
    """None until the agent takes charge of its size."""
    reach_mb: int = 0
    """The largest target that the guest may still be acting on."""
    hotplug_target_mb: int | None = None
    """None until the agent takes charge of the device."""
    seen_at: float = 0.0
    due_at: float = 0.0
    """When its watcher was to poll it next."""
    in_job: bool = False
    history: History | None = None
    grade: Grade | None = None
    link: Link | None = None
    hints: Latest[Hints] = field(default_factory=Latest)
    urgent: bool = False
    """Some request waits for its size to change."""
    standing: Standing = field(default_factory=Standing)
    swapped_mb: int = 0
    """What the host has swapped out of QEMU. Known only while the guest is flagged."""
    unconfined_for: str | None = None
    """Why no soft limit could be set."""
    starvation: Starvation = field(default_factory=Starvation)
    short_for: str | None = None
    """Why its working set does not fit, as the journal was last told."""

    @property
    def flagged(self) -> bool:
        """It has kept memory past the deadline, and gets nothing more."""
        return self.standing.share_mb is not None

    def answers(self, now: float) -> bool:
        """Whether libvirt does, for this domain."""
        return now < max(self.seen_at + RESPONSIVE_S, self.due_at + RESPONSIVE_S / 2)

    def aim(self, target_mb: int) -> None:
        self.target_mb = target_mb
        self.reach_mb = max(self.reach_mb, target_mb)

    def report(self) -> Report | None:
        """The daemon's last one, unless it has fallen silent."""
        channel, now = self.link.channel if self.link else None, time.monotonic()
        silence_s = QUIET_S if self.hints.get(now) else SILENCE_S
        return channel.report if channel and now - channel.heard_at < silence_s else None

    def disconnect(self) -> None:
        if self.link:
            self.link.task.cancel()
        self.link = None
