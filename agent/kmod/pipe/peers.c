// SPDX-License-Identifier: GPL-2.0-only
/* The rings to and from all peers, from the region's arrival to its leaving. */

#include <linux/delay.h>
#include <linux/rtnetlink.h>

#include "compat/net.h"
#include "peers.h"

#define DRAIN_MS	200
#define DRAIN_STEP_MS	10

static void pipes_poll_soon(struct memlego_pipes *pipes)
{
	local_bh_disable();
	napi_schedule(&pipes->napi);
	local_bh_enable();
}

/* Take frames under the peer table's membership, and have the peers look at our rings. */
static unsigned long pipes_announce(struct memlego_pipes *pipes, bool always)
{
	struct memlego_region *region = pipes->region;
	const struct memlego_routes *routes;
	unsigned long slots;
	unsigned int slot;
	u32 membership;

	rcu_read_lock();
	routes = rcu_dereference(pipes->routes);
	membership = routes && !READ_ONCE(pipes->leaving) ? routes->membership : 0;
	slots = routes ? routes->slots : 0;
	rcu_read_unlock();

	if (always || READ_ONCE(region->own->membership) != membership) {
		WRITE_ONCE(region->own->membership, membership);
		for_each_set_bit(slot, &slots, MEMLEGO_SLOTS)
			memlego_region_ring(region, slot, MEMLEGO_VECTOR_PIPES);
	}
	/* Also in case a doorbell was lost, or a NIC has become fit to receive. */
	pipes_poll_soon(pipes);
	return slots;
}

void memlego_pipes_set_routes(struct memlego_pipes *pipes, struct memlego_routes *routes)
{
	struct memlego_routes *old = rcu_replace_pointer(pipes->routes, routes,
							 lockdep_rtnl_is_held());
	unsigned int slot;

	synchronize_net();
	local_bh_disable();
	for (slot = 0; slot < MEMLEGO_SLOTS; slot++)
		memlego_send_reroute(&pipes->peers[slot], routes);
	local_bh_enable();
	/* Frames that were just leaving a backlog. */
	synchronize_net();
	kfree(old);
	pipes_announce(pipes, true);
}

bool memlego_pipes_maintain(struct memlego_pipes *pipes)
{
	unsigned long slots = pipes_announce(pipes, false);
	unsigned int slot;
	bool busy = false;

	local_bh_disable();
	for (slot = 0; slot < MEMLEGO_SLOTS; slot++)
		busy |= memlego_send_maintain(&pipes->peers[slot], slots & BIT(slot));
	local_bh_enable();
	return busy;
}

static bool pipes_are_empty(struct memlego_pipes *pipes)
{
	unsigned int slot;
	bool empty = true;

	for (slot = 0; slot < MEMLEGO_SLOTS; slot++) {
		struct memlego_peer *peer = &pipes->peers[slot];

		spin_lock_bh(&peer->lock);
		empty &= !memlego_sender_is_heard(&peer->tx) || !memlego_sender_unread(&peer->tx);
		spin_unlock_bh(&peer->lock);
		empty &= !memlego_receiver_has_data(&peer->rx);
	}
	return empty;
}

void memlego_pipes_drain(struct memlego_pipes *pipes)
{
	unsigned long deadline = jiffies + msecs_to_jiffies(DRAIN_MS);

	WRITE_ONCE(pipes->leaving, true);
	do {
		pipes_announce(pipes, true);
		msleep(DRAIN_STEP_MS);
	} while (!pipes_are_empty(pipes) && time_before(jiffies, deadline));
}

void memlego_pipes_get_traffic(struct memlego_pipes *pipes, struct memlego_traffic *traffic)
{
	const struct memlego_routes *routes = rtnl_dereference(pipes->routes);
	unsigned int i;

	traffic->region_mb = pipes->region->chunks >> (20 - MEMLEGO_REGION_SHIFT);
	traffic->segment_kb = READ_ONCE(pipes->region->segment_chunks) << (MEMLEGO_REGION_SHIFT - 10);
	traffic->stalls = READ_ONCE(pipes->stalls);
	for (i = 0; routes && i < routes->count; i++) {
		const struct memlego_link *link = &routes->route[i].link;

		if (memlego_send_is_open(&pipes->peers[link->slot], link->membership))
			traffic->peers |= BIT(link->slot);
	}
	for (i = 0; i < MEMLEGO_SLOTS; i++) {
		struct memlego_peer *peer = &pipes->peers[i];

		spin_lock_bh(&peer->lock);
		traffic->ring_kb += memlego_sender_chunks(&peer->tx) << (MEMLEGO_REGION_SHIFT - 10);
		traffic->tx_packets += peer->tx_packets;
		traffic->tx_bytes += peer->tx_bytes;
		spin_unlock_bh(&peer->lock);
		traffic->rx_packets += READ_ONCE(peer->rx_packets);
		traffic->rx_bytes += READ_ONCE(peer->rx_bytes);
	}
}

static struct memlego_ring ring_between(struct memlego_region *region, unsigned int from,
					unsigned int to)
{
	return (struct memlego_ring){
		.out = &region->headers[from].out[to],
		.in = &region->headers[to].in[from],
		.arena = memlego_region_chunk(region, 0),
		.chunks = region->chunks,
		.shift = MEMLEGO_REGION_SHIFT,
	};
}

struct memlego_pipes *memlego_pipes_create(struct memlego_region *region)
{
	struct memlego_pipes *pipes = kvzalloc(sizeof(*pipes), GFP_KERNEL);
	unsigned int slot;

	if (!pipes)
		return NULL;
	pipes->napi_dev = memlego_alloc_dummy_netdev();
	if (!pipes->napi_dev) {
		kvfree(pipes);
		return NULL;
	}
	pipes->region = region;
	for (slot = 0; slot < MEMLEGO_SLOTS; slot++) {
		struct memlego_peer *peer = &pipes->peers[slot];

		peer->pipes = pipes;
		peer->slot = slot;
		peer->tx.ring = ring_between(region, region->slot, slot);
		peer->rx.ring = ring_between(region, slot, region->slot);
		/* The peer may remember the count of an earlier load of this module. */
		peer->rx.sleeps = get_random_u32();
		memlego_send_init(peer);
	}
	skb_queue_head_init(&pipes->corks);
	hrtimer_setup(&pipes->doorbell_timer, memlego_send_doorbells, CLOCK_MONOTONIC,
		      HRTIMER_MODE_ABS);
	netif_napi_add(pipes->napi_dev, &pipes->napi, memlego_receive_poll);
	napi_enable(&pipes->napi);
	if (!memlego_busy_poll_start(pipes))
		return pipes;
	memlego_pipes_destroy(pipes);
	return NULL;
}

/* It has no routes and no interrupt any more. */
void memlego_pipes_destroy(struct memlego_pipes *pipes)
{
	unsigned int i;

	napi_disable(&pipes->napi);
	if (pipes->busy_poll.thread)
		memlego_busy_poll_stop(&pipes->busy_poll);
	netif_napi_del(&pipes->napi);
	hrtimer_cancel(&pipes->doorbell_timer);
	skb_queue_purge(&pipes->corks);
	for (i = 0; i < MEMLEGO_FRAGS; i++)
		if (pipes->frags[i].page)
			put_page(pipes->frags[i].page);
	memlego_free_dummy_netdev(pipes->napi_dev);
	kvfree(pipes);
}
