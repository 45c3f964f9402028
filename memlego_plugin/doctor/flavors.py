# SPDX-License-Identifier: Apache-2.0
"""The cloud's flavors, if the user has given credentials for it."""

from collections.abc import Iterator

from memlego_plugin.cloud import limits, openstack_api
from memlego_plugin.doctor.findings import Finding, Level, from_error, ok, warning
from memlego_plugin.errors import InvalidError, MemLegoError
from memlego_plugin.spec.flavor import PREFIX, Flavor

_ANSWER_S = 10.0


def check(os_cloud: str | None) -> Iterator[Finding]:
    if not openstack_api.has_credentials(os_cloud):
        yield ok("flavors", "not checked, as that takes --os-cloud or the OS_* variables")
        return
    try:
        with openstack_api.connected(os_cloud, _ANSWER_S) as cloud:
            found = openstack_api.all_flavors(cloud)
            flavors = [(each.name, openstack_api.flavor_of(each)) for each in found]
            managed = sum(flavor.managed for _, flavor in flavors)
            is_unlimited = not (managed and limits.lacking(cloud))
    except MemLegoError as error:
        yield warning("flavors", f"not checked: {error}", "check the cloud and the credentials")
        return
    mistakes = [f"in {name!r}, {text}" for name, flavor in flavors for text in _mistakes(flavor)]
    for mistake in mistakes:
        yield from_error("flavors", mistake, Level.WARNING)
    if not is_unlimited:
        text = f"keystone has unified limits for nova, and none for {limits.RESOURCE}"
        yield warning("flavors", text, "run 'memlego flavor set' on any managed flavor")
    elif not mistakes:
        yield ok("flavors", f"{managed} of {len(flavors)} are managed, and none has a mistake")


def _mistakes(flavor: Flavor) -> Iterator[str]:
    misspelt = list(flavor.misspelt_keys())
    yield from misspelt
    try:
        if flavor.ceiling():
            flavor.check_new(flavor.has_numa)
    except InvalidError as error:
        yield str(error)
    if not flavor.managed and not misspelt and any(flavor.own_keys()):
        yield f"MemLego's keys do nothing without a floor: add {PREFIX}min_mb"
