# SPDX-License-Identifier: Apache-2.0
"""Which guests can go back to plain RAM, with every promise to the others kept."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Commitment


@dataclass(frozen=True)
class Plan:
    released: tuple[str, ...]
    """In the order in which to do it."""
    short_mb: Mapping[str, int]
    """What more budget each of the other candidates would take."""


def plan(
    capacity: Capacity,
    commitments: Mapping[str, Commitment],
    candidates: Set[str],
    pooled: Set[str],
) -> Plan:
    """Releases as many as it can. The pool is given up with the last of the `pooled` guests."""

    def needed_mb(released: Set[str]) -> int:
        host = replace(capacity, pool_mb=0) if pooled <= released else capacity
        kept = [
            Commitment(p.ram_mb, None) if key in released else p for key, p in commitments.items()
        ]
        return admission.needed_mb(host, kept)

    def gap_mb(key: str) -> int:
        return commitments[key].ram_mb - (commitments[key].min_mb or commitments[key].ram_mb)

    # On a host that is overfull already, what costs nothing is still worth doing.
    budget_mb = max(capacity.budget_mb, needed_mb(set()))
    ordered = sorted(candidates, key=lambda key: (gap_mb(key), key))
    if needed_mb(candidates) <= budget_mb:
        return Plan(tuple(sorted(ordered, key=lambda key: key not in pooled)), {})
    released: list[str] = []
    while more := next((k for k in ordered if needed_mb({*released, k}) <= budget_mb), None):
        released.append(more)
        ordered.remove(more)
    # All of them together may need less than one alone, as the pool goes with them.
    needs = {key: min(needed_mb({*released, key}), needed_mb(candidates)) for key in ordered}
    short = {key: mb - capacity.budget_mb for key, mb in needs.items()}
    return Plan(tuple(released), short)
