# SPDX-License-Identifier: Apache-2.0
"""The strategy memlego_rebalance. Watcher's model gives the audit's scope, and no more."""

import logging
from dataclasses import replace
from typing import Any

from oslo_config import cfg
from watcher.common import nova_helper
from watcher.decision_engine.strategy.strategies import base

from memlego_plugin.api import rpc
from memlego_plugin.cloud import rebalancing
from memlego_plugin.policy import rebalance
from memlego_plugin.watcher import goal

# Under Watcher's name, so that its log levels apply.
LOG = logging.getLogger("watcher.memlego")

_TITLE = "MemLego rebalance"


class Rebalance(base.BaseStrategy):
    """Live-migrates the fewest guests that relieve MemLego's starved hosts."""

    @classmethod
    def get_name(cls) -> str:
        return "memlego_rebalance"

    @classmethod
    def get_display_name(cls) -> str:
        return _TITLE

    @classmethod
    def get_translatable_display_name(cls) -> str:
        return _TITLE

    @classmethod
    def get_goal_name(cls) -> str:
        return goal.NAME

    @classmethod
    def get_config_opts(cls) -> list[cfg.Opt]:
        meaning = "The broker of MemLego's agents, if it is not Watcher's own."
        return [cfg.StrOpt("transport_url", secret=True, help=meaning)]

    def pre_execute(self) -> None:
        self._pre_execute()

    def do_execute(self, audit: Any = None) -> None:
        agents = rpc.Caller(cfg.CONF, self.config.transport_url, rpc.TOPIC)
        try:
            situation = rebalancing.survey(nova_helper.NovaHelper().connection, agents)
        finally:
            agents.transport.cleanup()
        nodes = self.compute_model.get_all_compute_nodes().values()
        in_scope = {node.hostname for node in nodes}
        hosts = [self._scoped(host) for host in situation.hosts if host.name in in_scope]
        plan = replace(situation, hosts=hosts).plan()
        for host, why in plan.unrelieved.items():
            LOG.warning("%s is not relieved: %s", host, why)
        for move in plan.moves:
            for guest in move.guests:
                LOG.info("Instance %s is to go to %s: %s", guest.id, move.destination, move.reason)
                parameters = {
                    "migration_type": "live",
                    "source_node": move.source,
                    "destination_node": move.destination,
                    "resource_name": situation.names[guest.id],
                }
                self.solution.add_action(self.MIGRATION, parameters, guest.id)

    def post_execute(self) -> None:
        self.solution.set_efficacy_indicators(instance_migrations_count=len(self.solution.actions))

    def _scoped(self, host: rebalance.Host) -> rebalance.Host:
        """An instance that the model has yet to hear of is not excluded."""
        known = self.compute_model.get_all_instances() if host.guests else {}
        guests = [
            replace(guest, stays_because="the audit's scope excludes it")
            if guest.id in known and known[guest.id].watcher_exclude
            else guest
            for guest in host.guests
        ]
        return replace(host, guests=guests)
