# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# devstack sources this once for each phase.

# shellcheck source=devstack/lib/memlego
source "$MEMLEGO_DIR/devstack/lib/memlego"

case "$1 ${2:-}" in
"stack install")
    echo_summary "Installing MemLego"
    install_memlego
    ;;
"stack post-config")
    echo_summary "Configuring MemLego"
    # nova's services have not started, but this job of devstack's may still be writing nova.conf.
    async_wait configure_neutron_nova
    configure_memlego
    if is_service_enabled n-sch; then
        configure_memlego_scheduler
    fi
    if is_service_enabled n-api-meta n-cpu; then
        configure_memlego_vendordata
    fi
    if is_service_enabled memlego-agent; then
        configure_memlego_compute
        start_memlego
    fi
    ;;
"stack extra")
    if is_service_enabled g-api; then
        load_memlego_metadefs
    fi
    ;;
"unstack "*)
    stop_memlego
    ;;
"clean "*)
    cleanup_memlego
    ;;
esac
