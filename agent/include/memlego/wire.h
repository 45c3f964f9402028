/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The channel between memlego-guestd and memlego-agent:
 * see docs/contributor/formats.md.
 * Its twins are memlego_plugin/host/channel/protocol.py and memlego_plugin/bricks/NAME/messages.py.
 * Integers are little-endian.
 */
#ifndef MEMLEGO_WIRE_H
#define MEMLEGO_WIRE_H

#include <stdint.h>

#define MEMLEGO_PORT_NAME	"org.memlego.agent.0"
#define MEMLEGO_REMOTE_PORT_NAME "org.memlego.remote.0"
#define MEMLEGO_WIRE_MAGIC	"MLGO"
#define MEMLEGO_WIRE_VERSION	1
#define MEMLEGO_MAX_PAYLOAD	8192

struct memlego_header {
	char magic[4];
	uint32_t crc;		/* CRC-32 of all that follows, payload included */
	uint8_t version;
	uint8_t type;		/* a receiver skips types that it does not know */
	uint16_t length;	/* of the payload */
};

enum memlego_type {
	MEMLEGO_OFFER = 1,
	MEMLEGO_REPORT = 2,
	MEMLEGO_FETCH = 3,	/* sent by install/bootstrap, never by the daemon */
	MEMLEGO_TERMS = 4,
	MEMLEGO_PRESSURE = 5,
	MEMLEGO_GROUP = 6,
	MEMLEGO_PIPES = 7,
	MEMLEGO_CACHE = 8,
	MEMLEGO_CACHING = 9,
	MEMLEGO_CACHE_BY_ADDRESS = 10,
	MEMLEGO_REMOTE = 11,
};

/* Host to guest, followed by a map of the chunks newly granted. */
struct memlego_offer {
	uint64_t token;		/* never zero */
	uint32_t window_mb;	/* zero if the guest has no window */
	uint32_t swap_chunks;	/* zero if it is not to start swapping there */
	uint32_t limit;
	uint32_t reserved;
};

enum memlego_swap_status {
	MEMLEGO_SWAP_OFF = 0,
	MEMLEGO_SWAP_ON = 1,
	MEMLEGO_SWAP_STARTING = 2,
	MEMLEGO_SWAP_NO_MODULE = 3,
	MEMLEGO_SWAP_NO_WINDOW = 4,
	MEMLEGO_SWAP_NO_DISK = 5,
	MEMLEGO_SWAP_DISK_IN_USE = 6,
	MEMLEGO_SWAP_TAKEOVER_FAILED = 7,
	/* The module is loaded but does not answer: the map means nothing. */
	MEMLEGO_SWAP_UNKNOWN = 8,
};

/* Guest to host, followed by a map of all the chunks held, the cache's too. */
struct memlego_report {
	uint64_t token;		/* of the last offer applied; zero if none */
	uint32_t status;	/* enum memlego_swap_status */
	uint32_t error;		/* the errno behind that status, or zero */
	uint32_t want;
	uint32_t stored_pages;
	uint64_t written_through_pages;
	uint64_t demoted_pages;
};

enum memlego_terms_flag {
	MEMLEGO_TERMS_DEMAND = 1,
	MEMLEGO_TERMS_PREFETCH = 2,
	MEMLEGO_TERMS_BURST = 4,
	MEMLEGO_TERMS_BOOST = 8,	/* raise the balloon's priority: a request waits for it */
	MEMLEGO_TERMS_REST = 16,	/* look seldom: the guest has all the RAM that it can have */
	MEMLEGO_TERMS_TRIM = 32,	/* drop cold page cache: the host is running short */
};

/* Host to guest, and only to one that has sent its pressure. More fields may follow. */
struct memlego_terms {
	uint32_t flags;
	uint32_t ram_mb;
	uint32_t scan_ms;	/* between two scans of the working set */
	uint16_t low_percent;	/* of its size: with less to spare, a growing guest asks */
	uint16_t spare_percent;	/* of its size: what swap-in must leave free */
	uint32_t min_mb;	/* its floor, for its users to see; earlier hosts end before this */
	uint32_t burst_mb;	/* its ceilings, likewise; earlier hosts end before these too */
	uint32_t swap_mb;
};

enum memlego_pressure_flag {
	MEMLEGO_PRESSURE_HAS_TERMS = 1,
	MEMLEGO_PRESSURE_ASKS = 2,
	MEMLEGO_PRESSURE_HAS_PSI = 4,
	MEMLEGO_PRESSURE_SCANNED = 8,	/* without it, the hot and cold sizes are zero */
	MEMLEGO_PRESSURE_CAN_BURST = 16,
};

/* Guest to host. More fields may follow. */
struct memlego_pressure {
	uint32_t flags;
	uint32_t ballooned_mb;
	uint32_t burst_mb;
	uint32_t free_mb;
	uint32_t available_mb;
	uint32_t swap_free_mb;
	uint32_t hot_anon_mb;
	uint32_t hot_file_mb;
	uint32_t cold_anon_mb;
	uint32_t refault_kb_s;
	uint32_t swap_out_kb_s;
	uint32_t prefetched_mb;	/* since the daemon started */
	uint32_t growth_kb_s;	/* of what its programs hold */
	uint32_t swapped_mb;
	uint32_t stall_percent;	/* of the time, waiting for memory; zero without PSI */
};

/* In a report: the module has a peer table that this daemon has not been sent. */
#define MEMLEGO_NO_TOKEN	UINT32_MAX

/* Host to guest, followed by a struct memlego_link of ioctl.h for each link. */
struct memlego_group {
	uint32_t token;		/* zero if the guest is in no group */
	uint32_t window_mb;	/* as in an offer, for loading the module */
	uint32_t membership;	/* zero until it has the region */
	uint32_t reserved;
};

enum memlego_pipe_status {
	MEMLEGO_PIPE_OFF = 0,
	MEMLEGO_PIPE_READY = 1,
	MEMLEGO_PIPE_STARTING = 2,
	MEMLEGO_PIPE_NO_MODULE = 3,
	MEMLEGO_PIPE_OLD_MODULE = 4,
};

/* Guest to host, followed by a struct memlego_traffic of ioctl.h. More fields may follow. */
struct memlego_pipe_report {
	uint32_t status;	/* enum memlego_pipe_status */
	uint32_t error;		/* the errno behind that status, or zero */
};

#define MEMLEGO_SERIAL_BYTES	20
#define MEMLEGO_ADDRESS_BYTES	48

/*
 * Host to guest, followed by an entry for each disk that may be cached: a struct
 * memlego_addressed_disk in MEMLEGO_CACHE_BY_ADDRESS, and a struct memlego_offered_disk
 * in MEMLEGO_CACHE. A host that sets disk_seq sends both, and a daemon takes one.
 * An offer comes next, whose token thus stands for this message too.
 */
struct memlego_cache_offer {
	uint32_t window_mb;
	uint32_t most_chunks;	/* zero if the brick is off */
	uint32_t chunks;	/* the last of the window, to use from now on */
	uint32_t disk_seq;	/* of a report that came before the host listed the disks */
};

struct memlego_offered_disk {
	char serial[MEMLEGO_SERIAL_BYTES];	/* its start, with no NUL if that fills this */
	uint32_t is_chosen;			/* unless the tenant says otherwise */
};

struct memlego_addressed_disk {
	char serial[MEMLEGO_SERIAL_BYTES];	/* likewise, and empty if it has none */
	uint32_t is_chosen;
	char label[MEMLEGO_SERIAL_BYTES];	/* what the tenant's choice is saved under */
	char address[MEMLEGO_ADDRESS_BYTES];	/* empty if the serial alone tells it apart */
};

enum memlego_cache_status {
	MEMLEGO_CACHE_OFF = 0,		/* with EAGAIN: the host has yet to answer disk_seq */
	MEMLEGO_CACHE_READY = 1,
	MEMLEGO_CACHE_NO_MODULE = 2,
	MEMLEGO_CACHE_OLD_MODULE = 3,
	MEMLEGO_CACHE_NO_WINDOW = 4,
	MEMLEGO_CACHE_NO_DISK = 5,	/* one of those chosen; the others are cached */
};

/*
 * Guest to host, followed by a struct memlego_cache_state of ioctl.h, and in all but earlier
 * daemons' by a struct memlego_remote_report. More fields may follow.
 */
struct memlego_cache_report {
	uint32_t status;	/* enum memlego_cache_status */
	uint32_t error;		/* the errno behind that status, or zero */
	uint32_t want;
	uint32_t disk_seq;	/* rises with each new disk; zero if the daemon knows no addresses */
};

/* Host to guest. The daemon writes the session to the remote port, and then the commands. */
struct memlego_remote_offer {
	uint64_t session;	/* zero ends the last one */
	uint32_t slots;
	uint32_t reserved;
};

/* Followed by a struct memlego_remote_state of ioctl.h. */
struct memlego_remote_report {
	uint64_t session;	/* of the last offer; zero if none */
	uint32_t has_ended;
	uint32_t error;		/* the errno that ended it, or zero */
};

#endif
