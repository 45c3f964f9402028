/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs in the network, between the kernels that have an egress hook. */
#ifndef MEMLEGO_COMPAT_NET_H
#define MEMLEGO_COMPAT_NET_H

#include <linux/netdevice.h>

#include "kernel.h"

#ifdef HAVE_GSO_HEADER
#include <net/gso.h>
#endif

#ifndef HAVE_NAPI_ADD_WITHOUT_WEIGHT
#define netif_napi_add(dev, napi, poll) netif_napi_add(dev, napi, poll, NAPI_POLL_WEIGHT)
#endif

/* NAPI needs a device, which nobody has to see. */
#ifdef HAVE_ALLOC_NETDEV_DUMMY
#define memlego_alloc_dummy_netdev()	alloc_netdev_dummy(0)
#define memlego_free_dummy_netdev	free_netdev
#else
static inline struct net_device *memlego_alloc_dummy_netdev(void)
{
	struct net_device *dev = kzalloc(sizeof(*dev), GFP_KERNEL);

	if (dev)
		init_dummy_netdev(dev);
	return dev;
}

#define memlego_free_dummy_netdev	kfree
#endif

static inline bool memlego_has_tc_egress(const struct net_device *dev)
{
#if defined(CONFIG_NET_XGRESS)
	return rcu_access_pointer(dev->tcx_egress);
#elif defined(CONFIG_NET_CLS_ACT)
	return rcu_access_pointer(dev->miniq_egress);
#else
	return false;
#endif
}

#endif
