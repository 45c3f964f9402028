/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_PEERS_H
#define MEMLEGO_PEERS_H

#include <linux/hrtimer.h>
#include <linux/netdevice.h>
#include <linux/netfilter.h>
#include <linux/virtio_net.h>

#include "region/region.h"

/* A ring's record is this, and then the frame. */
struct memlego_frame_head {
	struct virtio_net_hdr offloads;	/* little-endian */
	__u8 is_bare_ack;		/* so it is no part of a conversation */
	__u8 reserved[3];		/* so that the IP header is aligned */
};

#define MEMLEGO_FRAGS	16

/* A link of the peer table whose NIC has been found. */
struct memlego_route {
	struct memlego_link link;
	struct net_device *dev;
};

struct memlego_routes {
	u32 membership;
	unsigned long slots;		/* a bit for each that some route leads to */
	unsigned int count;
	struct memlego_route route[];
};

struct memlego_peer {
	struct memlego_pipes *pipes;
	unsigned int slot;

	spinlock_t lock;		/* for all down to the receiver */
	struct memlego_sender tx;
	struct sk_buff_head backlog;
	u32 membership;			/* that the backlog is meant for */
	unsigned int unanswered;	/* frames sent since one came that was no bare ACK */
	ktime_t unanswered_since;
	unsigned int batch_frames, batch_bytes, batch_ns;
	ktime_t rung_at;
	u32 peak_unread;		/* since the last maintenance */
	u32 seen_tail;
	unsigned long moved_at;
	u64 tx_packets, tx_bytes;

	struct memlego_receiver rx ____cacheline_aligned;	/* NAPI's own */
	u64 rx_packets, rx_bytes;
};

struct memlego_busy_poll {
	struct task_struct *thread;
	unsigned int skips;		/* chances to let pass before the next try */
	unsigned int backoff;
};

struct memlego_pipes {
	struct memlego_region *region;
	struct memlego_routes __rcu *routes;	/* changed under the RTNL */
	bool leaving;
	u32 stalls;

	struct memlego_busy_poll busy_poll;
	struct hrtimer doorbell_timer;
	unsigned long doorbells_owed;	/* a bit for each slot */
	struct sk_buff_head corks;	/* sent, and completed by that timer */

	struct net_device *napi_dev;
	struct napi_struct napi;
	/* NAPI's own: */
	unsigned long polled_slots;
	unsigned int first_slot;
	unsigned int frag;		/* the one being filled */
	struct page_frag frags[MEMLEGO_FRAGS];

	struct memlego_peer peers[MEMLEGO_SLOTS];
};

/* peers.c */
struct memlego_pipes *memlego_pipes_create(struct memlego_region *region);
void memlego_pipes_destroy(struct memlego_pipes *pipes);
/* On return nothing refers to the devices of the old routes, which are freed. */
void memlego_pipes_set_routes(struct memlego_pipes *pipes, struct memlego_routes *routes);
/* Returns whether any ring has memory. */
bool memlego_pipes_maintain(struct memlego_pipes *pipes);
/* Send all traffic by the NIC until pipes->leaving is cleared, and let the rings run empty. */
void memlego_pipes_drain(struct memlego_pipes *pipes);
void memlego_pipes_get_traffic(struct memlego_pipes *pipes, struct memlego_traffic *traffic);

/* send.c. Those that take a peer need bottom halves off. */
unsigned int memlego_send_hook(void *pipes, struct sk_buff *skb, const struct nf_hook_state *state);
bool memlego_send_is_open(const struct memlego_peer *peer, u32 membership);
void memlego_send_backlog(struct memlego_peer *peer);
void memlego_send_reroute(struct memlego_peer *peer, const struct memlego_routes *routes);
bool memlego_send_maintain(struct memlego_peer *peer, bool wanted);
void memlego_send_init(struct memlego_peer *peer);
enum hrtimer_restart memlego_send_doorbells(struct hrtimer *timer);

/* busy_poll.c */
int memlego_busy_poll_start(struct memlego_pipes *pipes);
void memlego_busy_poll_stop(struct memlego_busy_poll *busy_poll);
/* An answer may be about to come. */
void memlego_busy_poll_kick(struct memlego_busy_poll *busy_poll);

/* receive.c */
int memlego_receive_poll(struct napi_struct *napi, int budget);

#endif
