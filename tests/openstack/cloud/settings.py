# SPDX-License-Identifier: Apache-2.0
"""The configuration of stock OpenStack. MemLego's is left to the devstack plugin."""

from tests.openstack.cloud.machine import ADDRESSES, VENV

PASSWORD = "test"
PORTS = {"keystone": 5000, "placement": 8778, "glance": 9292, "neutron": 9696, "nova": 8774}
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
    "paste_deploy": {"flavor": "keystone", "config_file": VENV / "etc/glance/glance-api-paste.ini"},
    **_TOKENS,
}
NEUTRON = {
    "DEFAULT": {
        "core_plugin": "ml2",
        "transport_url": TRANSPORT_URL,
        "api_paste_config": VENV / "etc/neutron/api-paste.ini",
        "notify_nova_on_port_status_changes": False,
        "notify_nova_on_port_data_changes": False,
        "dhcp_agent_notification": False,
    },
    "ml2": {"type_drivers": "local", "tenant_network_types": "local", "mechanism_drivers": "tap"},
    "database": {"connection": database("neutron")},
    "oslo_concurrency": {"lock_path": "/run/neutron"},
    **_RABBIT,
    **_TOKENS,
}


def _nova(machine, **defaults):
    return {
        "DEFAULT": {
            "transport_url": TRANSPORT_URL,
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
        "service_user": {"send_service_user_token": True, **_LOGIN},
        "quota": {"driver": "nova.quota.NoopQuotaDriver"},
        **_RABBIT,
        **_TOKENS,
    }


def nova_controller(machine):
    return _nova(machine) | {
        "api_database": {"connection": database("nova_api")},
        "database": {"connection": database("nova")},
        "conductor": {"workers": 1},
        "scheduler": {"workers": 1},
        # As in devstack. Or a boot that one test has fail would sway the next test's.
        "filter_scheduler": {"build_failure_weight_multiplier": 0},
    }


def nova_compute(machine):
    return _nova(
        machine,
        compute_driver="libvirt.LibvirtDriver",
        force_config_drive=True,
        default_ephemeral_format="ext4",
        update_resources_interval=10,
        cpu_allocation_ratio=16,
        disk_allocation_ratio=16,
        shutdown_timeout=30,
        vif_plugging_is_fatal=False,
        vif_plugging_timeout=0,
    ) | {
        "libvirt": {
            "virt_type": "qemu",
            # qemu64, which has neither erms nor fsrm: they are emulated a byte at a time.
            "cpu_mode": "none",
            "tb_cache_size": 64,
            "live_migration_scheme": "tcp",
            "live_migration_inbound_addr": machine.address,
            "live_migration_bandwidth": MIGRATION_MB_S,
            "live_migration_downtime": DOWNTIME_MS,
            # So that the tests show that it is off for a guest with a window.
            "live_migration_permit_post_copy": True,
        },
        "compute": {"shutdown_retry_interval": 2, "live_migration_wait_for_vif_plug": False},
        "workarounds": {"disable_libvirt_livesnapshot": machine.name == "compute2"},
        "vnc": {"enabled": False},
        "nova_sys_admin": {"helper_command": "privsep-helper"},
        "privsep_osbrick": {"helper_command": "privsep-helper"},
    }
