// SPDX-License-Identifier: Apache-2.0
/* The balloon brick's side of the daemon. The stock virtio-balloon driver does the work. */

#include <unistd.h>

#include "core/core.h"

static struct brick_status balloon_status(struct status *status)
{
	uint32_t ram_mb = guest.terms.ram_mb, current_mb = ram_mb - guest.pressure.ballooned_mb;
	bool has_driver = !access("/sys/bus/virtio/drivers/virtio_balloon", F_OK);

	status_add(status->text, "RAM     %u MiB now, of %u\n", current_mb, ram_mb);
	status_add(status->json, "\"ram_mb\": %u, ", ram_mb);
	if (guest.terms.min_mb) {
		status_add(status->text, "floor   %u MiB, which is never taken away\n", guest.terms.min_mb);
		status_add(status->json, "\"min_mb\": %u, ", guest.terms.min_mb);
	} else {
		status_add(status->text, "floor   not told by this host\n");
		status_add(status->json, "\"min_mb\": null, ");
	}
	status_add(status->json, "\"current_mb\": %u, ", current_mb);
	return (struct brick_status){ true, has_driver ? NULL : "virtio_balloon is not loaded" };
}

const struct brick balloon_brick = { .name = "balloon", .status = balloon_status };
