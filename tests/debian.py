# SPDX-License-Identifier: Apache-2.0
"""Servers from Debian, unpacked and not installed, as installing would start them."""

from memlego_plugin.sandbox import cache

# In this mode the script becomes the broker, so that its pid is the broker's.
RABBITMQ_ENVIRONMENT = {
    "RUNNING_UNDER_SYSTEMD": "1",
    "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none",
}


def rabbitmq_server():
    return next(
        cache.package("rabbitmq-server").glob("usr/lib/rabbitmq/lib/*/sbin/rabbitmq-server")
    )


def memcached():
    return cache.package("memcached") / "usr/bin/memcached"
