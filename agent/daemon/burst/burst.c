// SPDX-License-Identifier: Apache-2.0
/* The burst brick's side of the daemon. The stock virtio-mem driver does the rest. */

#include <glob.h>

#include "core/core.h"

/* The driver may be loaded at any time, so this is tried until it works. */
static void burst_prepare(void)
{
	glob_t devices;

	if (guest.can_burst || !(guest.terms.flags & MEMLEGO_TERMS_BURST) ||
	    glob("/sys/bus/virtio/drivers/virtio_mem/virtio*", GLOB_NOSORT, NULL, &devices))
		return;
	globfree(&devices);
	/* In any other zone, one kernel allocation would keep a block from ever going back. */
	guest.can_burst = write_setting("/sys/devices/system/memory/auto_online_blocks", "online_movable");
}

/* At once, so that the first answer to the terms has the outcome. */
static bool burst_receive(const struct message *message)
{
	if (message->type == MEMLEGO_TERMS)
		burst_prepare();
	return message->type == MEMLEGO_TERMS;
}

static struct brick_status burst_status(struct status *status)
{
	status_add(status->text, "burst   %u MiB beyond that", guest.pressure.movable_mb);
	status_add(status->json, "\"burst_mb\": %u, ", guest.pressure.movable_mb);
	status_add_ceiling(status, "burst", guest.terms.burst_mb);
	status_add(status->text, "\n");
	return (struct brick_status){
		guest.terms.flags & MEMLEGO_TERMS_BURST,
		guest.can_burst ? NULL : "virtio_mem is not loaded, or memory cannot be hot-plugged",
	};
}

const struct brick burst_brick = {
	.name = "burst",
	.receive = burst_receive,
	.run = burst_prepare,
	.status = burst_status,
};
