// SPDX-License-Identifier: GPL-2.0-only
/*
 * From the host's peer table, the guest's NICs and the region, which come in any order,
 * to routes. Only a NIC that shares its network with a member has a hook, so other
 * traffic pays nothing.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/etherdevice.h>
#include <linux/if_arp.h>
#include <linux/rtnetlink.h>
#include <linux/uaccess.h>

#include "peers.h"
#include "pipe.h"

struct hook {
	struct list_head list;
	struct nf_hook_ops ops;
};

/* From the region's start to its stop. Others may use it under the RTNL, if is_routing. */
static struct memlego_pipes *pipes;

/* All under the RTNL. */
static struct memlego_peer_table peer_table;
static bool is_routing;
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

static bool hook_nic(struct net_device *dev)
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

static void unhook_unused(const struct memlego_routes *routes)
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

static void install_routes(struct memlego_routes *routes)
{
	unhook_unused(routes);
	memlego_pipes_set_routes(pipes, routes);
}

/* Without memory for routes, everything takes the NIC. */
static void update_routes(const struct net_device *leaving)
{
	struct memlego_routes *routes;
	unsigned int i;

	if (!is_routing)
		return;
	routes = kzalloc(struct_size(routes, route, peer_table.count), GFP_KERNEL);
	for (i = 0; routes && i < peer_table.count; i++) {
		const struct memlego_link *link = &peer_table.links[i];
		struct net_device *dev = find_nic(link->ours, leaving);

		if (dev && link->slot != pipes->region->slot && hook_nic(dev)) {
			routes->route[routes->count++] = (struct memlego_route){ *link, dev };
			routes->slots |= BIT(link->slot);
		}
	}
	if (routes)
		routes->membership = peer_table.membership;
	install_routes(routes);
}

static int nic_event(struct notifier_block *block, unsigned long event, void *info)
{
	struct net_device *dev = netdev_notifier_info_to_dev(info);

	if (net_eq(dev_net(dev), &init_net) && dev->dev.parent &&
	    (event == NETDEV_REGISTER || event == NETDEV_UNREGISTER))
		update_routes(event == NETDEV_UNREGISTER ? dev : NULL);
	return NOTIFY_DONE;
}

static struct notifier_block nic_notifier = { .notifier_call = nic_event };

static int set_peer_table(const struct memlego_peer_table *new)
{
	unsigned int i;

	if (new->reserved || new->count > MEMLEGO_MAX_LINKS)
		return -EINVAL;
	for (i = 0; i < new->count; i++)
		if (new->links[i].slot >= MEMLEGO_SLOTS || !new->links[i].membership)
			return -EINVAL;
	rtnl_lock();
	peer_table = *new;
	update_routes(NULL);
	rtnl_unlock();
	return 0;
}

static int pipe_set_peer_table(const void __user *user)
{
	/* Not allocated per call, as memory may be short. */
	static struct memlego_peer_table new;
	static DEFINE_MUTEX(lock);
	int err;

	if (mutex_lock_killable(&lock))
		return -EINTR;
	err = copy_from_user(&new, user, sizeof(new)) ? -EFAULT : set_peer_table(&new);
	mutex_unlock(&lock);
	return err;
}

static int pipe_get_traffic(void __user *user)
{
	struct memlego_traffic traffic = { };

	rtnl_lock();
	traffic.token = peer_table.token;
	if (is_routing)
		memlego_pipes_get_traffic(pipes, &traffic);
	rtnl_unlock();
	return copy_to_user(user, &traffic, sizeof(traffic)) ? -EFAULT : 0;
}

int memlego_pipe_ioctl(unsigned int cmd, void __user *user)
{
	return cmd == MEMLEGO_SET_PEER_TABLE ? pipe_set_peer_table(user) : pipe_get_traffic(user);
}

static irqreturn_t pipe_interrupt(int irq, void *unused)
{
	napi_schedule(&pipes->napi);
	return IRQ_HANDLED;
}

static int pipe_start(struct memlego_region *region)
{
	pipes = memlego_pipes_create(region);
	return pipes ? 0 : -ENOMEM;
}

static void pipe_stop(void)
{
	memlego_pipes_destroy(pipes);
	pipes = NULL;
}

static void pipe_resume(void)
{
	WRITE_ONCE(pipes->leaving, false);
	rtnl_lock();
	is_routing = true;
	update_routes(NULL);
	rtnl_unlock();
}

static void pipe_pause(void)
{
	memlego_pipes_drain(pipes);
	rtnl_lock();
	install_routes(NULL);
	is_routing = false;
	rtnl_unlock();
}

static bool pipe_maintain(void)
{
	return memlego_pipes_maintain(pipes);
}

static const struct memlego_region_user pipe_user = {
	.irq_name = "memlego-pipes",
	.interrupt = pipe_interrupt,
	.start = pipe_start,
	.stop = pipe_stop,
	.resume = pipe_resume,
	.pause = pipe_pause,
	.maintain = pipe_maintain,
};

int memlego_pipe_init(void)
{
	memlego_region_set_user(MEMLEGO_VECTOR_PIPES, &pipe_user);
	return register_netdevice_notifier(&nic_notifier);
}

void memlego_pipe_exit(void)
{
	unregister_netdevice_notifier(&nic_notifier);
}
