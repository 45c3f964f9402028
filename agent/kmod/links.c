// SPDX-License-Identifier: GPL-2.0-only
/*
 * From the host's peer table and the guest's NICs to routes. Only a NIC that shares
 * its network with a member has a hook, so other traffic pays nothing.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/etherdevice.h>
#include <linux/if_arp.h>
#include <linux/rtnetlink.h>

#include "links.h"
#include "pipes.h"

struct hook {
	struct list_head list;
	struct nf_hook_ops ops;
};

/* All under the RTNL. */
static struct memlego_peer_table peer_table;
static struct memlego_pipes *pipes;
static LIST_HEAD(hooks);

/* A bridge or a bond may have the same address, but has no parent. */
static struct net_device *find_nic(const u8 *address, const struct net_device *leaving)
{
	struct net_device *dev;

	for_each_netdev(&init_net, dev)
		if (dev != leaving && dev->type == ARPHRD_ETHER && dev->dev.parent &&
		    ether_addr_equal(dev->perm_addr, address))
			return dev;
	return NULL;
}

static bool links_hook(struct net_device *dev)
{
	struct hook *hook;
	int err;

	list_for_each_entry(hook, &hooks, list)
		if (hook->ops.dev == dev)
			return true;
	hook = kzalloc(sizeof(*hook), GFP_KERNEL);
	if (!hook)
		return false;
	hook->ops = (struct nf_hook_ops){
		.hook = memlego_send_hook,
		.dev = dev,
		.priv = pipes,
		.pf = NFPROTO_NETDEV,
		.hooknum = NF_NETDEV_EGRESS,
		.priority = INT_MAX,
	};
	err = nf_register_net_hook(&init_net, &hook->ops);
	if (err) {
		pr_warn("no pipes on %s, which takes no egress hook: error %d\n", dev->name, err);
		kfree(hook);
		return false;
	}
	list_add(&hook->list, &hooks);
	return true;
}

static void links_unhook_unused(const struct memlego_routes *routes)
{
	struct hook *hook, *next;
	unsigned int i;

	list_for_each_entry_safe(hook, next, &hooks, list) {
		bool used = false;

		for (i = 0; routes && i < routes->count; i++)
			used |= routes->route[i].dev == hook->ops.dev;
		if (!used) {
			nf_unregister_net_hook(&init_net, &hook->ops);
			list_del(&hook->list);
			kfree(hook);
		}
	}
}

static void links_install(struct memlego_routes *routes)
{
	links_unhook_unused(routes);
	memlego_pipes_set_routes(pipes, routes);
}

/* Without memory for routes, everything takes the NIC. */
static void links_route(const struct net_device *leaving)
{
	struct memlego_routes *routes;
	unsigned int i;

	if (!pipes)
		return;
	routes = kzalloc(struct_size(routes, route, peer_table.count), GFP_KERNEL);
	for (i = 0; routes && i < peer_table.count; i++) {
		const struct memlego_link *link = &peer_table.links[i];
		struct net_device *dev = find_nic(link->ours, leaving);

		if (dev && link->slot != pipes->region->slot && links_hook(dev)) {
			routes->route[routes->count++] = (struct memlego_route){ *link, dev };
			routes->slots |= BIT(link->slot);
		}
	}
	if (routes)
		routes->membership = peer_table.membership;
	links_install(routes);
}

static int links_event(struct notifier_block *block, unsigned long event, void *info)
{
	struct net_device *dev = netdev_notifier_info_to_dev(info);

	if (net_eq(dev_net(dev), &init_net) && dev->dev.parent &&
	    (event == NETDEV_REGISTER || event == NETDEV_UNREGISTER))
		links_route(event == NETDEV_UNREGISTER ? dev : NULL);
	return NOTIFY_DONE;
}

static struct notifier_block links_notifier = { .notifier_call = links_event };

int memlego_links_set_peer_table(const struct memlego_peer_table *new)
{
	unsigned int i;

	if (new->reserved || new->count > MEMLEGO_MAX_LINKS)
		return -EINVAL;
	for (i = 0; i < new->count; i++)
		if (new->links[i].slot >= MEMLEGO_SLOTS || !new->links[i].membership)
			return -EINVAL;
	rtnl_lock();
	peer_table = *new;
	links_route(NULL);
	rtnl_unlock();
	return 0;
}

int memlego_links_start(struct memlego_pipes *new)
{
	int err = register_netdevice_notifier(&links_notifier);

	if (err)
		return err;
	rtnl_lock();
	pipes = new;
	links_route(NULL);
	rtnl_unlock();
	return 0;
}

void memlego_links_stop(void)
{
	rtnl_lock();
	links_install(NULL);
	pipes = NULL;
	rtnl_unlock();
	unregister_netdevice_notifier(&links_notifier);
}

void memlego_links_get_traffic(struct memlego_traffic *traffic)
{
	rtnl_lock();
	traffic->token = peer_table.token;
	if (pipes)
		memlego_pipes_get_traffic(pipes, traffic);
	rtnl_unlock();
}
