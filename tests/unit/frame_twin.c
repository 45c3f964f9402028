// SPDX-License-Identifier: Apache-2.0
/* The daemon's framing on standard I/O: each offer is echoed as a report. */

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
}

int main(int argc, char **argv)
{
	static struct frame_reader reader;
	static struct offer offer;
	static uint8_t frame[FRAME_MAX];
	int byte;

	if (argc > 1 && !strcmp(argv[1], "constants")) {
		show_constants();
		return 0;
	}
	while ((byte = getchar()) != EOF) {
		reader.bytes[reader.length++] = byte;
		while (frame_take_offer(&reader, &offer)) {
			struct memlego_report report = {
				.token = offer.fields.token,
				.status = MEMLEGO_SWAP_NO_DISK,
				.error = 16,
				.want = offer.fields.limit,
				.stored_pages = offer.grant[0] & 1,
				.written_through_pages = offer.fields.window_mb,
				.demoted_pages = offer.fields.swap_chunks,
			};

			fwrite(frame, frame_put_report(frame, &report, offer.grant), 1, stdout);
		}
	}
	return 0;
}
