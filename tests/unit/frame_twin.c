// SPDX-License-Identifier: Apache-2.0
/* The daemon's framing on standard I/O: each offer is echoed as a report, and terms as pressure. */

#include <stdio.h>
#include <string.h>

#include "frame.h"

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
	SHOW(MEMLEGO_TERMS_HURRY);
	SHOW(MEMLEGO_PRESSURE_HAS_TERMS);
	SHOW(MEMLEGO_PRESSURE_ASKS);
	SHOW(MEMLEGO_PRESSURE_HAS_PSI);
	SHOW(MEMLEGO_PRESSURE_SCANNED);
	SHOW(MEMLEGO_PRESSURE_CAN_BURST);
}

static size_t echo_offer(uint8_t *frame, const struct offer *offer)
{
	struct memlego_report report = {
		.token = offer->fields.token,
		.status = MEMLEGO_SWAP_NO_DISK,
		.error = 16,
		.want = offer->fields.limit,
		.stored_pages = offer->grant[0] & 1,
		.written_through_pages = offer->fields.window_mb,
		.demoted_pages = offer->fields.swap_chunks,
	};

	return frame_put_report(frame, &report, offer->grant);
}

static size_t echo_terms(uint8_t *frame, const struct memlego_terms *terms)
{
	struct memlego_pressure pressure = {
		.flags = terms->flags,
		.ballooned_mb = terms->ram_mb,
		.movable_mb = terms->scan_ms,
		.free_mb = terms->low_percent,
		.available_mb = terms->spare_percent,
		.swap_free_mb = 1,
		.hot_anon_mb = 2,
		.hot_file_mb = 3,
		.cold_anon_mb = 4,
		.refault_kb_s = 5,
		.swap_out_kb_s = 6,
		.prefetched_mb = 7,
		.growth_kb_s = 8,
		.swapped_mb = 9,
		.stall_percent = 10,
	};

	return frame_put_pressure(frame, &pressure);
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
	while ((byte = getchar()) != EOF) {
		reader.bytes[reader.length++] = byte;
		while (frame_take(&reader, &message))
			fwrite(frame, message.type == MEMLEGO_TERMS ?
			       echo_terms(frame, &message.terms) : echo_offer(frame, &message.offer),
			       1, stdout);
	}
	return 0;
}
