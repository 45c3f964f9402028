# SPDX-License-Identifier: Apache-2.0
"""Which trust group an instance is in, and where a group's members run."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nova import context, exception, objects

from memlego_plugin.errors import InvalidError
from memlego_plugin.nova.instances import IMAGE_PREFIX, image_properties
from memlego_plugin.spec import Spec
from memlego_plugin.spec import flavor as flavors
from memlego_plugin.spec.group import Group

AUDIT = logging.getLogger("nova.virt.memlego.audit")

# In system metadata, which tenants cannot write.
_OWNS_IMAGE = "memlego_owns_image"


def note_image(instance: Any, image_meta: Any) -> None:
    """Call when an instance is given an image. nova does not keep who owns it."""
    stored = instance.system_metadata
    keys = [IMAGE_PREFIX + key for key in image_properties(instance) if flavors.is_group_key(key)]
    stored.pop(_OWNS_IMAGE, None)
    if keys and _owns(instance.project_id, image_meta):
        stored[_OWNS_IMAGE] = "true"
        return
    for key in keys:
        # Or a snapshot, which the project does own, would inherit it.
        name = stored.pop(key)
        _refuse(instance, name, "its project does not own the image that names it")


def name_of(instance: Any, owns_image: bool | None = None) -> str | None:
    """Raises InvalidError for one that is no name."""
    if owns_image is None:
        owns_image = _OWNS_IMAGE in instance.system_metadata
    return flavors.group_name(instance.metadata, image_properties(instance) if owns_image else {})


def with_group(spec: Spec, instance: Any, vifs: Iterable[Mapping[str, Any]]) -> Spec:
    """A bad name cannot keep an instance from starting: it only joins no group."""
    try:
        name = name_of(instance)
    except InvalidError as error:
        _refuse(instance, "?", str(error))
        return spec
    if name and not spec.pipe:
        _refuse(instance, name, "its flavor or its image does not allow pipes")
    if not name or not spec.pipe:
        return spec
    return replace(spec, group=Group(name, instance.project_id), networks=networks(vifs))


def networks(vifs: Iterable[Mapping[str, Any]]) -> tuple[tuple[str, str], ...]:
    return tuple((vif["address"].lower(), vif["network"]["id"]) for vif in vifs if vif["network"])


def hosts_of_fellows(request: Any) -> set[str] | None:
    """Where the others of the request's group are, or None if it has no group."""
    admin = context.get_admin_context()
    name = _requested_name(admin, request)
    if not name:
        return None
    hosts = set()
    # The database could match only keys and names that were typed cleanly.
    for instance in _instances(admin, project_id=request.project_id):
        with suppress(InvalidError):
            # One that is being built has not had its image checked yet.
            if instance.uuid != request.instance_uuid and name_of(instance, True) == name:
                hosts.add(instance.host)
    return hosts


def _requested_name(admin: Any, request: Any) -> str | None:
    try:
        instance = objects.BuildRequest.get_by_instance_uuid(admin, request.instance_uuid).instance
    except exception.BuildRequestNotFound:
        return next(map(name_of, _instances(admin, uuid=request.instance_uuid)), None)
    return name_of(instance, _owns(request.project_id, request.image))


def _instances(admin: Any, **filters: object) -> list[Any]:
    def in_cell(cell_context: Any) -> Any:
        return objects.InstanceList.get_by_filters(
            cell_context,
            {**filters, "deleted": False},
            expected_attrs=["metadata", "system_metadata"],
        )

    answers = context.scatter_gather_skip_cell0(admin, in_cell).values()
    return [each for cell in answers if not context.is_cell_failure_sentinel(cell) for each in cell]


def _owns(project_id: str, image_meta: Any) -> bool:
    return bool(image_meta) and "owner" in image_meta and image_meta.owner == project_id


def _refuse(instance: Any, name: object, why: str) -> None:
    AUDIT.warning("Instance %s is refused trust group %.80r: %s", instance.uuid, name, why)
