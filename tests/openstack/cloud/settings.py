# SPDX-License-Identifier: Apache-2.0
"""The configuration of stock OpenStack. MemLego's is left to the devstack plugin."""

from tests.openstack.cloud.machine import ADDRESSES, SERVICES

PASSWORD = "test"
PORTS = {
    "keystone": 5000,
    "placement": 8778,
    "glance": 9292,
    "neutron": 9696,
    "nova": 8774,
    "cinder": 8776,
    "watcher": 9322,
}
VOLUME_BACK_ENDS = "first", "second"
VOLUME_MOUNTS = "/var/lib/nova/mnt"
TRANSPORT_URL = f"rabbit://guest:guest@{ADDRESSES['controller']}:5672/"
# Slow enough that a guest which swaps hard never finishes migrating by itself.
MIGRATION_MB_S = 48
# nova begins with a tenth of it. All that a calm guest dirties then fits in the last pass.
DOWNTIME_MS = 5000


def url(service):
    return f"http://{ADDRESSES['controller']}:{PORTS[service]}"


def database(name):
    return f"mysql+pymysql://root@controller/{name}"


def ini(sections):
    return "".join(
        f"[{section}]\n" + "".join(f"{key} = {value}\n" for key, value in options.items())
        for section, options in sections.items()
    )


ADMIN = {
    "auth_url": url("keystone") + "/v3",
    "username": "admin",
    "password": PASSWORD,
    "project_name": "admin",
    "user_domain_name": "Default",
    "project_domain_name": "Default",
}
_LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s %(instance)s%(message)s"
_LOGIN = {"auth_type": "password", **ADMIN, "valid_interfaces": "public"}
_SERVICE_USER = {"send_service_user_token": True, **_LOGIN}
_TOKENS = {
    "keystone_authtoken": {**_LOGIN, "interface": "public", "token_cache_time": 3600},
}
# Two cores may leave any service without one for a while.
_RABBIT = {"oslo_messaging_rabbit": {"heartbeat_timeout_threshold": 0, "rabbit_interval_max": 2}}

KEYSTONE = {
    "database": {"connection": database("keystone")},
    "identity": {"password_hash_rounds": 4},
    "token": {"expiration": 86400},
    "cache": {"enabled": True, "backend": "oslo_cache.dict"},
}
PLACEMENT = {"placement_database": {"connection": database("placement")}, **_TOKENS}
GLANCE = {
    "DEFAULT": {"enabled_backends": "file:file"},
    "database": {"connection": database("glance")},
    "glance_store": {"default_backend": "file"},
    "file": {"filesystem_store_datadir": "/var/lib/glance/images"},
    "os_glance_staging_store": {"filesystem_store_datadir": "/var/lib/glance/staging"},
    "os_glance_tasks_store": {"filesystem_store_datadir": "/var/lib/glance/tasks"},
    "paste_deploy": {
        "flavor": "keystone",
        "config_file": SERVICES / "etc/glance/glance-api-paste.ini",
    },
    **_TOKENS,
}
WATCHER = {
    "DEFAULT": {"transport_url": TRANSPORT_URL, "control_exchange": "watcher"},
    "database": {"connection": database("watcher")},
    "collector": {"collector_plugins": "compute"},
    "watcher_clients_auth": {"auth_type": "password", **ADMIN},
    **dict.fromkeys(("nova", "placement", "keystone"), _LOGIN),
    **_RABBIT,
    **_TOKENS,
}
_NEUTRON = {"oslo_concurrency": {"lock_path": "/run/neutron"}, **_RABBIT}
OVS_AGENT = {
    "DEFAULT": {"transport_url": TRANSPORT_URL},
    "ovs": {"datapath_type": "netdev", "bridge_mappings": "tenants:uplink"},
    "securitygroup": {"firewall_driver": "noop"},
    **_NEUTRON,
}


def neutron(controller):
    full = controller.is_full
    kind, driver = ("vlan", "openvswitch") if full else ("local", "tap")
    return {
        "DEFAULT": {
            "core_plugin": "ml2",
            "transport_url": TRANSPORT_URL,
            "api_paste_config": SERVICES / "etc/neutron/api-paste.ini",
            "notify_nova_on_port_status_changes": full,
            "notify_nova_on_port_data_changes": full,
            "dhcp_agent_notification": False,
            "agent_down_time": 600,
            "rpc_workers": 1,
            "rpc_state_report_workers": 0,
        },
        "ml2": {"type_drivers": kind, "tenant_network_types": kind, "mechanism_drivers": driver},
        "ml2_type_vlan": {"network_vlan_ranges": "tenants:100:199"},
        "database": {"connection": database("neutron")},
        "nova": _LOGIN,
        **_NEUTRON,
        **_TOKENS,
    }


def cinder(controller):
    back_ends = {
        name: {
            "volume_backend_name": name,
            "volume_driver": "volume_driver.Driver",
            "nas_host": controller.name,
            "nas_share_path": controller.dir.with_name("volumes") / name,
            "nfs_mount_point_base": "/run/cinder/mnt",
            "nas_secure_file_operations": "false",
            "nas_secure_file_permissions": "false",
        }
        for name in VOLUME_BACK_ENDS
    }
    return back_ends | {
        "DEFAULT": {
            "transport_url": TRANSPORT_URL,
            "state_path": "/var/lib/cinder",
            "api_paste_config": SERVICES / "etc/cinder/api-paste.ini",
            "enabled_backends": ",".join(back_ends),
            "glance_api_servers": url("glance"),
            "service_down_time": 600,
        },
        "database": {"connection": database("cinder")},
        "oslo_concurrency": {"lock_path": "/run/cinder"},
        "nova": _LOGIN,
        "service_user": _SERVICE_USER,
        **_RABBIT,
        **_TOKENS,
    }


_SECOND_BROKER = TRANSPORT_URL.replace(f"{ADDRESSES['controller']}:", f"{ADDRESSES['compute2']}:")
SECOND_CELL = {
    "DEFAULT": {"transport_url": _SECOND_BROKER},
    "api_database": {"connection": database("nova_api")},
    "database": {"connection": database("nova_cell2")},
    "conductor": {"workers": 1},
}


def _nova(machine, **defaults):
    return {
        "DEFAULT": {
            "transport_url": _SECOND_BROKER if machine.is_in_second_cell else TRANSPORT_URL,
            "my_ip": machine.address,
            "state_path": "/var/lib/nova",
            "service_down_time": 600,
            "rpc_response_timeout": 120,
            "allow_resize_to_same_host": True,
            "default_log_levels": "nova.service=DEBUG,nova.scheduler.memlego=DEBUG,amqp=WARN",
            "logging_context_format_string": _LOG_FORMAT,
            **defaults,
        },
        "oslo_concurrency": {"lock_path": "/run/nova"},
        "placement": _LOGIN,
        "neutron": _LOGIN,
        "glance": {"valid_interfaces": "public"},
        "cinder": {"catalog_info": "block-storage::publicURL", **_LOGIN},
        "service_user": _SERVICE_USER,
        "quota": {"driver": "nova.quota.NoopQuotaDriver"},
        **_RABBIT,
        **_TOKENS,
    }


def nova_controller(machine):
    return _nova(machine) | {
        "api_database": {"connection": database("nova_api")},
        "database": {"connection": database("nova")},
        "conductor": {"workers": 1},
        "scheduler": {"workers": 1, "enable_isolated_aggregate_filtering": True},
    }


def unified_limits(endpoint_id):
    """A class with no registered limit then has one of zero, as it always has up to nova 30."""
    return {
        "quota": {
            "driver": "nova.quota.UnifiedLimitsDriver",
            "unified_limits_resource_strategy": "ignore",
            "unified_limits_resource_list": "",
        },
        "oslo_limit": {"endpoint_id": endpoint_id, **_LOGIN},
    }


def nova_compute(machine):
    return _nova(
        machine,
        compute_driver="libvirt.LibvirtDriver",
        force_config_drive=True,
        default_ephemeral_format="ext4",
        # So that the tests show that MemLego reports by itself.
        update_resources_interval=3600,
        resume_guests_state_on_host_boot=True,
        cpu_allocation_ratio=16,
        disk_allocation_ratio=16,
        shutdown_timeout=30,
        # Only Open vSwitch's agent tells nova of a port that it has wired.
        vif_plugging_is_fatal=machine.is_full,
        vif_plugging_timeout=300 * machine.is_full,
    ) | {
        "libvirt": {
            "virt_type": "qemu",
            # qemu64, which has neither erms nor fsrm: they are emulated a byte at a time.
            "cpu_mode": "none",
            "tb_cache_size": 64,
            "nfs_mount_point_base": VOLUME_MOUNTS,
            "live_migration_scheme": "tcp",
            "live_migration_inbound_addr": machine.address,
            "live_migration_bandwidth": MIGRATION_MB_S,
            "live_migration_downtime": DOWNTIME_MS,
            "live_migration_permit_post_copy": machine.permits_post_copy,
        },
        "compute": {
            "shutdown_retry_interval": 2,
            # Until libvirt makes the tap, neutron has nothing to report on the destination.
            "live_migration_wait_for_vif_plug": False,
        },
        "workarounds": {"disable_libvirt_livesnapshot": machine.name == "compute2"},
        "vnc": {"enabled": False},
    }
