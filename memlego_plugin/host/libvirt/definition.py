# SPDX-License-Identifier: Apache-2.0
"""Writing a spec into a domain, and taking that back, while other tools edit the domain too."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import libvirt

from memlego_plugin.errors import NotFoundError, UnavailableError
from memlego_plugin.host.libvirt import changes_xml, domain_xml
from memlego_plugin.host.libvirt.merge_xml import merge, nearest, same
from memlego_plugin.host.libvirt.saved_definitions import SavedDefinitions
from memlego_plugin.spec import Spec

_TRIES = 50
_ELEMENT = libvirt.VIR_DOMAIN_METADATA_ELEMENT
_CONFIG = libvirt.VIR_DOMAIN_AFFECT_CONFIG
_KEEP_FILES = libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | libvirt.VIR_DOMAIN_UNDEFINE_KEEP_TPM


@dataclass(frozen=True)
class Define:
    """One call of virDomainDefineXML."""

    read: str
    submitted: str
    stored: str
    """With the addresses and controllers that libvirt has added."""


@dataclass
class Undo:
    """Filled in as a change goes along, so that one which fails halfway can be undone too."""

    before: str | None = None
    defines: list[Define] = field(default_factory=list)
    live_before: str | None = None


def read(domain: libvirt.virDomain) -> str:
    """What the next start will use, passwords and all."""
    return str(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE))


def write_spec(domain: libvirt.virDomain, spec: Spec | None, undo: Undo) -> None:
    """The live XML comes last, as the domain may start from its old definition meanwhile."""
    _write_definition(domain, spec, undo)
    undo.live_before = domain.XMLDesc() if domain.isActive() else undo.before
    _write_live(domain, domain_xml.spec_element(spec) if spec else None)


def revert(domain: libvirt.virDomain, undo: Undo) -> None:
    """Take back what `write_spec` did, and nothing that others have done since."""
    try:
        _revert_definition(domain, undo)
    finally:
        if undo.live_before:
            _write_live(domain, domain_xml.written_spec(undo.live_before))


def _write_live(domain: libvirt.virDomain, element: str | None) -> None:
    try:
        if domain.isActive() and domain_xml.written_spec(domain.XMLDesc()) != element:
            set_spec_element(domain, element, libvirt.VIR_DOMAIN_AFFECT_LIVE)
    except libvirt.libvirtError:
        if domain.isActive():
            raise


def _write_definition(domain: libvirt.virDomain, spec: Spec | None, undo: Undo) -> None:
    undo.before = before = read(domain)
    after = domain_xml.with_any_spec(before, spec)
    if same(before, after):
        return
    if spec and domain_xml.differ_only_in_spec(before, after):
        set_spec_element(domain, domain_xml.spec_element(spec), _CONFIG)
        return
    _redefine(domain, partial(domain_xml.with_any_spec, spec=spec), undo.defines)
    pairs = [(each.submitted, each.stored) for each in undo.defines]
    if spec and (record := changes_xml.with_libvirts(pairs)):
        domain.setMetadata(_ELEMENT, record, changes_xml.PREFIX, changes_xml.NAMESPACE, _CONFIG)
        # libvirt puts last what it is given. So no later spec, nor its undoing, changes the order.
        set_spec_element(domain, domain_xml.spec_element(spec), _CONFIG)


def _revert_definition(domain: libvirt.virDomain, undo: Undo) -> None:
    if undo.defines:
        first = undo.defines[0]

        def reverted(xml: str) -> str:
            return merge(first.stored, first.read, changes_xml.with_record_of(first.stored, xml))

        _redefine(domain, reverted, [])
    elif undo.before:
        element = domain_xml.written_spec(undo.before)
        if element != domain_xml.written_spec(read(domain)):
            set_spec_element(domain, element, _CONFIG)


def set_spec_element(domain: libvirt.virDomain, element: str | None, flags: int) -> None:
    domain.setMetadata(_ELEMENT, element, domain_xml.PREFIX, domain_xml.NAMESPACE, flags)


def _redefine(domain: libvirt.virDomain, edit: Callable[[str], str], defines: list[Define]) -> None:
    """libvirt cannot define on condition that nothing has changed. So this looks at what its
    define has replaced, and if that is not what it had read, defines again with the difference."""
    undefined = NotFoundError(f"another program has undefined {domain.name()!r} meanwhile")
    with closing(SavedDefinitions(domain.UUIDString(), domain.name())) as saved:
        if not domain.isPersistent():
            raise undefined
        base = read(domain)
        wanted = edit(base)
        for attempt in range(_TRIES):
            domain.connect().defineXML(wanted)
            versions = [base, *(saved.take() or [read(domain)])]
            index = nearest(wanted, versions[1:])
            replaced, stored = versions[index : index + 2]
            if saved.last_followed_undefine() and stored is versions[-1]:
                domain.undefineFlags(_KEEP_FILES)
                raise undefined
            defines.append(Define(base, wanted, stored))
            if same(replaced, base):
                return
            both = merge(base, wanted, replaced) if attempt else edit(replaced)
            base = versions[-1]
            wanted = merge(stored, both, base)
            if same(wanted, base):
                return
    raise UnavailableError(
        f"another program keeps editing {domain.name()!r}: try again when it has finished"
    )
