// SPDX-License-Identifier: Apache-2.0
/*
 * The daemon's framing on standard I/O: each message is echoed as its brick's answer.
 * With arguments, it shows its constants or the address for a path in sysfs.
 */

#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <memlego/layout.h>

#include "cache/cache.h"
#include "pipe/messages.h"
#include "swap/messages.h"

#define SHOW(name) printf(#name " %d\n", name)

static void show_constants(void)
{
	printf("MEMLEGO_PORT_NAME %s\n", MEMLEGO_PORT_NAME);
	SHOW(MEMLEGO_MAX_PAYLOAD);
	SHOW(MEMLEGO_MAX_CHUNKS);
	SHOW(MEMLEGO_CHUNK_SHIFT);
	SHOW(MEMLEGO_SWAP_OFF);
	SHOW(MEMLEGO_SWAP_ON);
	SHOW(MEMLEGO_SWAP_STARTING);
	SHOW(MEMLEGO_SWAP_NO_MODULE);
	SHOW(MEMLEGO_SWAP_NO_WINDOW);
	SHOW(MEMLEGO_SWAP_NO_DISK);
	SHOW(MEMLEGO_SWAP_DISK_IN_USE);
	SHOW(MEMLEGO_SWAP_TAKEOVER_FAILED);
	SHOW(MEMLEGO_SWAP_UNKNOWN);
	SHOW(MEMLEGO_TERMS_DEMAND);
	SHOW(MEMLEGO_TERMS_PREFETCH);
	SHOW(MEMLEGO_TERMS_BURST);
	SHOW(MEMLEGO_TERMS_BOOST);
	SHOW(MEMLEGO_TERMS_REST);
	SHOW(MEMLEGO_TERMS_TRIM);
	SHOW(MEMLEGO_PRESSURE_HAS_TERMS);
	SHOW(MEMLEGO_PRESSURE_ASKS);
	SHOW(MEMLEGO_PRESSURE_HAS_PSI);
	SHOW(MEMLEGO_PRESSURE_SCANNED);
	SHOW(MEMLEGO_PRESSURE_CAN_BURST);
	SHOW(MEMLEGO_PIPE_OFF);
	SHOW(MEMLEGO_PIPE_READY);
	SHOW(MEMLEGO_PIPE_STARTING);
	SHOW(MEMLEGO_PIPE_NO_MODULE);
	SHOW(MEMLEGO_PIPE_OLD_MODULE);
	SHOW(MEMLEGO_CACHE_OFF);
	SHOW(MEMLEGO_CACHE_READY);
	SHOW(MEMLEGO_CACHE_NO_MODULE);
	SHOW(MEMLEGO_CACHE_OLD_MODULE);
	SHOW(MEMLEGO_CACHE_NO_WINDOW);
	SHOW(MEMLEGO_CACHE_NO_DISK);
	SHOW(MEMLEGO_MAX_DISKS);
	SHOW(MEMLEGO_SERIAL_BYTES);
	SHOW(MEMLEGO_ADDRESS_BYTES);
	SHOW(MEMLEGO_MAX_LINKS);
	SHOW(MEMLEGO_SLOTS);
	SHOW(MEMLEGO_FIRST_PEER);
	SHOW(MEMLEGO_VECTORS);
	printf("HEADER_BYTES %zu\n", sizeof(struct memlego_member_header));
	printf("LAST_PAGE %zu\n", offsetof(struct memlego_member_header, magic));
	printf("MOST_REGION_MB %d\n", MEMLEGO_REGION_CHUNKS >> (20 - MEMLEGO_REGION_SHIFT));
}

static size_t echo_offer(uint8_t *frame, const struct offer *offer)
{
	struct swap_report report = { .fields = {
		.token = offer->fields.token,
		.status = MEMLEGO_SWAP_NO_DISK,
		.error = 16,
		.want = offer->fields.limit,
		.stored_pages = offer->grant[0] & 1,
		.written_through_pages = offer->fields.window_mb,
		.demoted_pages = offer->fields.swap_chunks,
	} };

	memcpy(report.held, offer->grant, sizeof(report.held));
	return frame_put(frame, MEMLEGO_REPORT, &report, swap_report_length(&report));
}

static size_t echo_terms(uint8_t *frame, const struct memlego_terms *terms)
{
	struct memlego_pressure pressure = {
		.flags = terms->flags,
		.ballooned_mb = terms->ram_mb,
		.burst_mb = terms->scan_ms,
		.free_mb = terms->low_percent,
		.available_mb = terms->spare_percent,
		.swap_free_mb = terms->min_mb,
		.hot_anon_mb = terms->burst_mb,
		.hot_file_mb = terms->swap_mb,
		.cold_anon_mb = 4,
		.refault_kb_s = 5,
		.swap_out_kb_s = 6,
		.prefetched_mb = 7,
		.growth_kb_s = 8,
		.swapped_mb = 9,
		.stall_percent = 10,
	};

	return frame_put(frame, MEMLEGO_PRESSURE, &pressure, sizeof(pressure));
}

static size_t echo_group(uint8_t *frame, const struct group *group)
{
	const struct memlego_link *last = &group->peer_table.links[MAX(group->peer_table.count, 1) - 1];
	struct pipe_report report = {
		.fields = { .status = MEMLEGO_PIPE_NO_MODULE, .error = 65 },
		.traffic = {
			.token = group->peer_table.token,
			.region_mb = group->window_mb,
			.peers = group->peer_table.membership,
			.ring_kb = group->peer_table.count,
			.segment_kb = last->slot,
			.stalls = last->membership,
			.rx_packets = 1,
			.rx_bytes = 2,
		},
	};

	memcpy(&report.traffic.tx_packets, last->theirs, sizeof(last->theirs));
	memcpy(&report.traffic.tx_bytes, last->ours, sizeof(last->ours));
	return frame_put(frame, MEMLEGO_PIPES, &report, sizeof(report));
}

static size_t echo_cache(uint8_t *frame, const struct cache_offer *offer)
{
	const struct memlego_addressed_disk *last = &offer->disks[MAX(offer->count, 1) - 1];
	struct cache_report report = {
		.fields = { MEMLEGO_CACHE_NO_DISK, 19, offer->fields.most_chunks, offer->fields.disk_seq },
		.state = {
			.chunks = offer->fields.chunks,
			.room_chunks = offer->fields.window_mb,
			.stored_blocks = last->serial[MEMLEGO_SERIAL_BYTES - 1],
			.disks = offer->count,
			.disks_aside = last->is_chosen,
			.hits = last->label[MEMLEGO_SERIAL_BYTES - 1],
			.misses = last->address[MEMLEGO_ADDRESS_BYTES - 2],
			.bypassed = 3,
			.lost_blocks = 4,
		},
	};

	return frame_put(frame, MEMLEGO_CACHING, &report, sizeof(report));
}

static size_t echo_remote(uint8_t *frame, const struct memlego_remote_offer *offer)
{
	struct cache_report report = { .remote = { { offer->session, 1, 5 }, { offer->slots, 6, 7, 8, 9, 10 } } };

	return frame_put(frame, MEMLEGO_CACHING, &report, sizeof(report));
}

static size_t echo(uint8_t *frame, const struct message *message)
{
	struct memlego_remote_offer remote;
	struct memlego_terms terms;
	struct cache_offer cache;
	struct group group;
	struct offer offer;

	if (parse_cache(message, &cache))
		return echo_cache(frame, &cache);
	if (parse_remote(message, &remote))
		return echo_remote(frame, &remote);
	if (parse_group(message, &group))
		return echo_group(frame, &group);
	if (parse_terms(message, &terms))
		return echo_terms(frame, &terms);
	return parse_offer(message, &offer) ? echo_offer(frame, &offer) : 0;
}

int main(int argc, char **argv)
{
	static struct frame_reader reader;
	static struct message message;
	static uint8_t frame[FRAME_MAX];
	int byte;

	if (argc > 1 && !strcmp(argv[1], "constants")) {
		show_constants();
		return 0;
	}
	if (argc > 2 && !strcmp(argv[1], "address")) {
		char address[MEMLEGO_ADDRESS_BYTES];

		puts(disk_address(argv[2], address) ? address : "");
		return 0;
	}
	while ((byte = getchar()) != EOF) {
		reader.bytes[reader.length++] = byte;
		while (frame_take(&reader, &message))
			fwrite(frame, echo(frame, &message), 1, stdout);
	}
	return 0;
}
