// SPDX-License-Identifier: GPL-2.0-only
/*
 * Receiving. A frame is copied out of the region before anything looks at it,
 * and then enters the stack as if from the NIC that it is addressed to.
 */

#include <linux/etherdevice.h>
#include <net/sock.h>

#include "peers.h"

#define LINEAR_BYTES	1536
#define HEADER_BYTES	192
/* Of NAPI's budget, a frame costs one, and one more for each of these. */
#define BUDGET_BYTES	4096

/* A program in the driver would never see our frames, and may be the guest's firewall. */
static bool has_xdp(const struct net_device *dev)
{
	return READ_ONCE(dev->xdp_state[XDP_MODE_DRV].prog) ||
	       READ_ONCE(dev->xdp_state[XDP_MODE_DRV].link);
}

/* Peers that are not listened to use their NICs. */
static unsigned long slots_to_poll(const struct memlego_pipes *pipes,
				   const struct memlego_routes *routes)
{
	unsigned long slots = routes ? routes->slots : 0;
	unsigned int i;

	for (i = 0; routes && i < routes->count; i++) {
		const struct memlego_route *route = &routes->route[i];

		if (has_xdp(route->dev) ||
		    !memlego_member_is_compatible(&pipes->region->headers[route->link.slot]))
			slots &= ~BIT(route->link.slot);
	}
	return slots;
}

/* So a member reaches only the networks that it is on. */
static struct net_device *find_nic(const struct memlego_routes *routes, unsigned int slot,
				   const struct ethhdr *eth)
{
	unsigned int i;

	for (i = 0; i < routes->count; i++) {
		const struct memlego_route *route = &routes->route[i];

		if (route->link.slot == slot && ether_addr_equal(eth->h_dest, route->link.ours) &&
		    ether_addr_equal(eth->h_source, route->link.theirs))
			return netif_running(route->dev) && netif_carrier_ok(route->dev) ?
			       route->dev : NULL;
	}
	return NULL;
}

/* In turn, so that the stack is done with a page by its next use, and it need not be cleared. */
static struct page_frag *find_room(struct memlego_pipes *pipes, u32 bytes)
{
	struct page_frag *frag = &pipes->frags[pipes->frag];

	if (frag->offset + bytes > frag->size) {
		pipes->frag = (pipes->frag + 1) % MEMLEGO_FRAGS;
		frag = &pipes->frags[pipes->frag];
	}
	return skb_page_frag_refill(bytes, frag, GFP_ATOMIC) ? frag : NULL;
}

static struct sk_buff *copy_frame(struct memlego_pipes *pipes, const void *from, u32 length)
{
	u32 done = length <= LINEAR_BYTES ? length : HEADER_BYTES;
	struct sk_buff *skb = napi_alloc_skb(&pipes->napi, done);
	int piece;

	if (!skb)
		return NULL;
	skb_put_data(skb, from, done);
	for (piece = 0; done < length; piece++) {
		u32 bytes = min_t(u32, length - done, PAGE_SIZE);
		struct page_frag *frag = find_room(pipes, bytes);

		/* Even in single pages, a segment of 64 KiB has few enough pieces. */
		if (piece == MAX_SKB_FRAGS || !frag) {
			kfree_skb(skb);
			return NULL;
		}
		bytes = min_t(u32, length - done, frag->size - frag->offset);
		memcpy(page_address(frag->page) + frag->offset, from + done, bytes);
		get_page(frag->page);
		skb_add_rx_frag(skb, piece, frag->page, frag->offset, bytes, bytes);
		frag->offset = min_t(u32, ALIGN(frag->offset + bytes, SMP_CACHE_BYTES), frag->size);
		done += bytes;
	}
	return skb;
}

static bool prepare_skb(struct sk_buff *skb, const struct memlego_frame_head *head,
			struct net_device *nic)
{
	const struct ethhdr *eth = (const struct ethhdr *)skb->data;

	/* A tag would lead into another network. */
	if (!nic || (eth->h_proto != htons(ETH_P_IP) && eth->h_proto != htons(ETH_P_IPV6)))
		return false;
	skb->dev = nic;
	if (head->offloads.flags & VIRTIO_NET_HDR_F_DATA_VALID)
		skb->ip_summed = CHECKSUM_UNNECESSARY;
	/* This checks the offloads as it does those from a packet socket or a tap. */
	if (virtio_net_hdr_to_skb(skb, &head->offloads, true))
		return false;
	skb->protocol = eth_type_trans(skb, nic);
	return true;
}

/* Returns how much of the budget it has used, which may be a little more than all. */
static int receive_from(struct memlego_peer *peer, const struct memlego_routes *routes,
			int budget, struct list_head *frames)
{
	struct memlego_frame_head head;
	const void *record;
	int used = 0;
	u32 length;

	while (used < budget && (record = memlego_receiver_peek(&peer->rx, &length))) {
		struct sk_buff *skb = NULL;

		used += 1 + length / BUDGET_BYTES;
		if (length >= sizeof(head) + ETH_HLEN) {
			memcpy(&head, record, sizeof(head));
			skb = copy_frame(peer->pipes, record + sizeof(head), length - sizeof(head));
		}
		if (!memlego_receiver_consume(&peer->rx, length)) {
			kfree_skb(skb);
			break;
		}
		if (skb && prepare_skb(skb, &head, find_nic(routes, peer->slot, (void *)skb->data))) {
			WRITE_ONCE(peer->rx_packets, peer->rx_packets + 1);
			WRITE_ONCE(peer->rx_bytes, peer->rx_bytes + length - sizeof(head));
			if (!head.is_bare_ack)
				WRITE_ONCE(peer->unanswered, 0);
			list_add_tail(&skb->list, frames);
		} else {
			kfree_skb(skb);
		}
	}
	return used;
}

int memlego_receive_poll(struct napi_struct *napi, int budget)
{
	struct memlego_pipes *pipes = container_of(napi, struct memlego_pipes, napi);
	const struct memlego_routes *routes;
	unsigned long heard, slots;
	unsigned int slot, turn, first = pipes->first_slot;
	bool idle = true;
	LIST_HEAD(frames);
	int used = 0;

	rcu_read_lock();
	routes = rcu_dereference(pipes->routes);
	heard = slots_to_poll(pipes, routes);
	slots = heard | pipes->polled_slots;
	WRITE_ONCE(pipes->polled_slots, heard);
	/* The next poll begins after whoever used up this one. */
	slots = ror32(slots, first);
	for_each_set_bit(turn, &slots, MEMLEGO_SLOTS) {
		struct memlego_peer *peer = &pipes->peers[(first + turn) % MEMLEGO_SLOTS];

		slot = peer->slot;
		if (!(heard & BIT(slot)))
			memlego_receiver_leave(&peer->rx);
		else if (memlego_receiver_follow(&peer->rx) && used < budget)
			used += receive_from(peer, routes, budget - used, &frames);
		if (used >= budget && idle) {
			idle = false;
			pipes->first_slot = (slot + 1) % MEMLEGO_SLOTS;
		}
		if (memlego_receiver_owes_doorbell(&peer->rx))
			memlego_region_ring(pipes->region, slot, MEMLEGO_VECTOR_PIPES);
		if (!skb_queue_empty_lockless(&peer->backlog))
			memlego_send_backlog(peer);
	}
	netif_receive_skb_list(&frames);
	rcu_read_unlock();

	for_each_set_bit(slot, &heard, MEMLEGO_SLOTS)
		idle = idle && memlego_receiver_sleep(&pipes->peers[slot].rx);
	if (!idle)
		return budget;
	napi_complete_done(napi, used);
	return used;
}
