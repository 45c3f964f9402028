// SPDX-License-Identifier: GPL-2.0-only
/*
 * Sending. Frames are taken at the NIC's last egress hook: they have been routed
 * and have passed the firewall, and are not yet cut to size or checksummed.
 * Whatever a pipe cannot take goes on to the NIC.
 *
 * At a full ring they wait in a backlog, still charged to their sockets, which
 * is what holds the senders back.
 */

#include <linux/etherdevice.h>
#include <linux/if_vlan.h>
#include <linux/module.h>
#include <net/dst.h>
#include <net/tcp.h>

#include "compat/net.h"
#include "peers.h"

#define MAX_BACKLOG	8192
#define HUNG_AFTER	HZ

/* A sender that gets no answers is streaming, and one doorbell does for a batch. */
#define STREAM_FRAMES	8
#define BATCH_FRAMES	50
#define BATCH_BYTES	SZ_64K
#define BATCH_RTTS	4
#define BATCH_MIN_US	1000U
#define BATCH_MAX_US	10000U
#define SMALL_BYTES	(BATCH_BYTES / 4)
#define FULL_BYTES	(BATCH_BYTES - SZ_4K)
#define CORKED_BYTES	(2 * BATCH_BYTES)

/*
 * TCP makes its segments as large as it sends in 1 s >> 10, to spare the queues of switches.
 * Where guests wait for CPUs that is a few packets, and small segments keep it slow.
 */
#define PACING_SHIFT	6

#define PLAIN_GSO (SKB_GSO_TCPV4 | SKB_GSO_TCPV6 | SKB_GSO_TCP_ECN | SKB_GSO_TCP_FIXEDID | \
		   SKB_GSO_DODGY)

static unsigned int ring_least_kb;
module_param(ring_least_kb, uint, 0644);
MODULE_PARM_DESC(ring_least_kb, "what each ring keeps when idle, up to its full 2048");

bool memlego_send_is_open(const struct memlego_peer *peer, u32 membership)
{
	const struct memlego_member_header *header = &peer->pipes->region->headers[peer->slot];

	/* The peer table may be stale, and the slot another's by now. */
	return READ_ONCE(header->membership) == membership && memlego_sender_is_heard(&peer->tx) &&
	       !READ_ONCE(peer->pipes->leaving);
}

static void ring_doorbell(struct memlego_peer *peer)
{
	memlego_region_ring(peer->pipes->region, peer->slot, MEMLEGO_VECTOR_PIPES);
}

enum hrtimer_restart memlego_send_doorbells(struct hrtimer *timer)
{
	struct memlego_pipes *pipes = container_of(timer, struct memlego_pipes, doorbell_timer);
	unsigned long owed = xchg(&pipes->doorbells_owed, 0);
	unsigned int slot, corks = skb_queue_len_lockless(&pipes->corks);

	for_each_set_bit(slot, &owed, MEMLEGO_SLOTS) {
		WRITE_ONCE(pipes->peers[slot].rung_at, ktime_get());
		ring_doorbell(&pipes->peers[slot]);
	}
	/* Whoever adds one meanwhile starts the timer again. */
	while (corks--)
		dev_consume_skb_any(skb_dequeue(&pipes->corks));
	return HRTIMER_NORESTART;
}

/*
 * What looks like a stream may be a request in many pieces, whose sender is about to wait for
 * the answer. So a batch lasts at most a quarter of the time for which there has been none.
 */
static void start_timer(struct memlego_peer *peer)
{
	struct hrtimer *timer = &peer->pipes->doorbell_timer;
	ktime_t now = ktime_get();
	ktime_t due = now + min_t(u64, peer->batch_ns, (now - peer->unanswered_since) / 4);

	/* All peers share it. */
	if (!hrtimer_is_queued(timer) || ktime_before(due, hrtimer_get_expires(timer)))
		hrtimer_start(timer, due, HRTIMER_MODE_ABS);
}

static bool is_streaming(const struct memlego_peer *peer)
{
	return READ_ONCE(peer->unanswered) > STREAM_FRAMES;
}

/* After a frame of @bytes. A receiver that is awake needs no doorbell at all. */
static void notify(struct memlego_peer *peer, unsigned int bytes)
{
	struct memlego_pipes *pipes = peer->pipes;

	if (memlego_sender_owes_doorbell(&peer->tx)) {
		if (bytes < SMALL_BYTES && is_streaming(peer) &&
		    ktime_get() - READ_ONCE(peer->rung_at) < peer->batch_ns) {
			peer->batch_frames = 1;
			peer->batch_bytes = bytes;
			if (!test_and_set_bit(peer->slot, &pipes->doorbells_owed))
				start_timer(peer);
			return;
		}
	} else if (test_bit(peer->slot, &pipes->doorbells_owed)) {
		peer->batch_bytes += bytes;
		if (++peer->batch_frames < BATCH_FRAMES && peer->batch_bytes < BATCH_BYTES)
			return;
	} else {
		return;
	}
	clear_bit(peer->slot, &pipes->doorbells_owed);
	WRITE_ONCE(peer->rung_at, ktime_get());
	ring_doorbell(peer);
}

static bool grow(struct memlego_peer *peer)
{
	int chunk;

	if (memlego_sender_chunks(&peer->tx) == MEMLEGO_RING_CHUNKS)
		return false;
	chunk = memlego_chunks_alloc(peer->pipes->region, 1, 0);
	if (chunk >= 0)
		memlego_sender_grow(&peer->tx, chunk);
	return chunk >= 0;
}

static void *reserve(struct memlego_peer *peer, u32 length)
{
	void *room;

	do
		room = memlego_sender_reserve(&peer->tx, length);
	while (!room && grow(peer));
	if (room)
		return room;
	memlego_sender_stall(&peer->tx);
	notify(peer, BATCH_BYTES);
	return memlego_sender_reserve(&peer->tx, length);
}

static bool put_frame(struct memlego_peer *peer, struct sk_buff *skb)
{
	struct memlego_frame_head head = { .is_bare_ack = skb_is_tcp_pure_ack(skb) };
	u32 length = sizeof(head) + skb->len;
	void *room = reserve(peer, length);

	if (!room)
		return false;
	sk_pacing_shift_update(skb->sk, PACING_SHIFT);
	skb_tx_timestamp(skb);
	if (dev_nit_active(skb->dev))
		dev_queue_xmit_nit(skb, skb->dev);
	if (virtio_net_hdr_from_skb(skb, &head.offloads, true, true, 0) ||
	    skb_copy_bits(skb, 0, room + sizeof(head), skb->len))
		return true;
	memcpy(room, &head, sizeof(head));
	memlego_sender_commit(&peer->tx, length);

	peer->tx_packets++;
	peer->tx_bytes += skb->len;
	if (!READ_ONCE(peer->unanswered))
		peer->unanswered_since = ktime_get();
	WRITE_ONCE(peer->unanswered, peer->unanswered + 1);
	peer->peak_unread = max(peer->peak_unread, peer->tx.head - peer->tx.tail);
	notify(peer, skb->len);
	if (!is_streaming(peer))
		memlego_busy_poll_kick(&peer->pipes->busy_poll);
	return true;
}

/* Whether to wait for room. A ring that is empty and has none can get no chunk. */
static bool is_worth_waiting(struct memlego_peer *peer)
{
	return memlego_sender_unread(&peer->tx) || memlego_sender_chunks(&peer->tx);
}

/*
 * TCP joins small writes only while more of its earlier segments is still with the NIC than
 * it has joined. So those of a stream complete a little late. Returns @skb if it can go now.
 */
static struct sk_buff *cork(struct memlego_peer *peer, struct sk_buff *skb)
{
	u64 rtts_us;

	if (skb->len >= FULL_BYTES || !is_streaming(peer) ||
	    !skb->sk || !sk_fullsock(skb->sk) || !sk_is_tcp(skb->sk) ||
	    sk_wmem_alloc_get(skb->sk) > CORKED_BYTES)
		return skb;
	/* Where the peer must wait for a CPU, hurrying it would only cost more switches. */
	rtts_us = (u64)BATCH_RTTS * tcp_min_rtt(tcp_sk(skb->sk));
	peer->batch_ns = NSEC_PER_USEC * clamp_t(u64, rtts_us, BATCH_MIN_US, BATCH_MAX_US);
	skb_queue_tail(&peer->pipes->corks, skb);
	start_timer(peer);
	return NULL;
}

static unsigned int send_frame(struct memlego_peer *peer, u32 membership, struct sk_buff *skb)
{
	unsigned int verdict = NF_STOLEN;
	struct sk_buff *sent = NULL;

	spin_lock(&peer->lock);
	if (!memlego_send_is_open(peer, membership)) {
		verdict = NF_ACCEPT;
	} else if (skb_queue_empty(&peer->backlog) && put_frame(peer, skb)) {
		sent = cork(peer, skb);
	} else if (!is_worth_waiting(peer)) {
		verdict = NF_ACCEPT;
	} else if (skb_queue_len(&peer->backlog) == MAX_BACKLOG) {
		/* Only forwarded frames, which have no socket to hold back, come to this. */
		verdict = NF_DROP;
	} else {
		skb_dst_force(skb);
		peer->membership = membership;
		__skb_queue_tail(&peer->backlog, skb);
	}
	spin_unlock(&peer->lock);
	consume_skb(sent);
	return verdict;
}

/* The caller's read side of RCU keeps the frames' NICs from vanishing. */
void memlego_send_backlog(struct memlego_peer *peer)
{
	struct sk_buff_head sent, refused;
	struct sk_buff *skb;
	bool open;

	__skb_queue_head_init(&sent);
	__skb_queue_head_init(&refused);
	spin_lock(&peer->lock);
	open = memlego_send_is_open(peer, peer->membership);
	while (open && (skb = skb_peek(&peer->backlog)) && put_frame(peer, skb))
		__skb_queue_tail(&sent, __skb_dequeue(&peer->backlog));
	if (!open || !is_worth_waiting(peer))
		skb_queue_splice_init(&peer->backlog, &refused);
	spin_unlock(&peer->lock);

	while ((skb = __skb_dequeue(&sent)))
		consume_skb(skb);
	while ((skb = __skb_dequeue(&refused)))
		dev_queue_xmit(skb);
}

static const struct memlego_route *find_route(const struct memlego_routes *routes,
					      const struct sk_buff *skb)
{
	const struct ethhdr *eth = (const struct ethhdr *)skb->data;
	unsigned int i;

	for (i = 0; routes && i < routes->count; i++) {
		const struct memlego_route *route = &routes->route[i];

		if (ether_addr_equal(eth->h_dest, route->link.theirs) && route->dev == skb->dev &&
		    ether_addr_equal(eth->h_source, route->link.ours))
			return route;
	}
	return NULL;
}

/* Frames that have lost their route go to their NIC now, which may be about to vanish. */
void memlego_send_reroute(struct memlego_peer *peer, const struct memlego_routes *routes)
{
	struct sk_buff_head lost;
	struct sk_buff *skb, *next;

	__skb_queue_head_init(&lost);
	spin_lock(&peer->lock);
	skb_queue_walk_safe(&peer->backlog, skb, next) {
		if (!find_route(routes, skb)) {
			__skb_unlink(skb, &peer->backlog);
			__skb_queue_tail(&lost, skb);
		}
	}
	spin_unlock(&peer->lock);
	while ((skb = __skb_dequeue(&lost)))
		dev_queue_xmit(skb);
}

static bool is_for_a_pipe(struct sk_buff *skb)
{
	__be16 protocol = ((const struct ethhdr *)skb->data)->h_proto;

	/* tc's filters come after this hook, and may be the guest's firewall. */
	return (protocol == htons(ETH_P_IP) || protocol == htons(ETH_P_IPV6)) &&
	       !skb_vlan_tag_present(skb) && !skb_csum_is_sctp(skb) &&
	       netif_running(skb->dev) && netif_carrier_ok(skb->dev) &&
	       !memlego_has_tc_egress(skb->dev);
}

/* For large segments that the frame's head cannot describe. The pieces come by again. */
static unsigned int segment_in_software(struct sk_buff *skb)
{
	struct sk_buff *pieces = skb_gso_segment(skb, NETIF_F_SG | NETIF_F_HW_CSUM), *piece, *next;

	if (IS_ERR_OR_NULL(pieces))
		return NF_ACCEPT;
	consume_skb(skb);
	skb_list_walk_safe(pieces, piece, next) {
		skb_mark_not_on_list(piece);
		dev_queue_xmit(piece);
	}
	return NF_STOLEN;
}

unsigned int memlego_send_hook(void *data, struct sk_buff *skb, const struct nf_hook_state *state)
{
	struct memlego_pipes *pipes = data;
	const struct memlego_route *route;
	struct memlego_peer *peer;
	bool fits;

	if (skb_headlen(skb) < ETH_HLEN)
		return NF_ACCEPT;
	route = find_route(rcu_dereference_bh(pipes->routes), skb);
	if (!route || !is_for_a_pipe(skb))
		return NF_ACCEPT;

	peer = &pipes->peers[route->link.slot];
	fits = skb->len <= ETH_HLEN + SZ_64K;
	if (skb_is_gso(skb) && (!fits || skb_shinfo(skb)->gso_type & ~PLAIN_GSO))
		return memlego_send_is_open(peer, route->link.membership) ? segment_in_software(skb) : NF_ACCEPT;
	return fits ? send_frame(peer, route->link.membership, skb) : NF_ACCEPT;
}

static void restart(struct memlego_peer *peer)
{
	memlego_sender_restart(&peer->tx, get_random_u32() | 1);
	peer->moved_at = jiffies;
}

/* Keep what the last period needed, and no more. */
static void resize(struct memlego_peer *peer, bool wanted)
{
	unsigned int least = wanted * (READ_ONCE(ring_least_kb) >> (MEMLEGO_REGION_SHIFT - 10));
	unsigned int needed = DIV_ROUND_UP(peer->peak_unread, ring_chunk_bytes(&peer->tx.ring));
	int chunk;

	needed += !!needed;
	while (memlego_sender_chunks(&peer->tx) < least && grow(peer))
		;
	while (memlego_sender_chunks(&peer->tx) > max(least, needed) &&
	       (chunk = memlego_sender_shrink(&peer->tx)) >= 0)
		memlego_chunks_free(peer->pipes->region, chunk, 1);
	peer->peak_unread = 0;
}

/* Returns whether the ring has memory. */
bool memlego_send_maintain(struct memlego_peer *peer, bool wanted)
{
	struct memlego_sender *tx = &peer->tx;
	bool unread, busy;

	spin_lock(&peer->lock);
	unread = memlego_sender_unread(tx);
	if (!unread || tx->tail != peer->seen_tail) {
		peer->seen_tail = tx->tail;
		peer->moved_at = jiffies;
	}
	/* The NIC takes over until the peer has joined the new session. */
	if (time_after(jiffies, peer->moved_at + HUNG_AFTER)) {
		WRITE_ONCE(peer->pipes->stalls, peer->pipes->stalls + memlego_sender_is_heard(tx));
		restart(peer);
	} else if (READ_ONCE(tx->ring.out->session) != tx->session) {
		restart(peer);
	}
	if (wanted && (unread || !memlego_sender_is_heard(tx)))
		ring_doorbell(peer);
	resize(peer, wanted);
	busy = memlego_sender_chunks(tx);
	spin_unlock(&peer->lock);

	memlego_send_backlog(peer);
	return busy;
}

void memlego_send_init(struct memlego_peer *peer)
{
	spin_lock_init(&peer->lock);
	__skb_queue_head_init(&peer->backlog);
	peer->batch_ns = NSEC_PER_USEC * BATCH_MIN_US;
	peer->tx.stalls = get_random_u32();
	restart(peer);
}
