// SPDX-License-Identifier: Apache-2.0
/* The burst brick's side of the daemon. The stock virtio-mem driver does the rest. */

#include <glob.h>
#include <stddef.h>

#include "burst.h"
#include "system.h"

bool burst_prepare(void)
{
	glob_t devices;

	if (glob("/sys/bus/virtio/drivers/virtio_mem/virtio*", GLOB_NOSORT, NULL, &devices))
		return false;
	globfree(&devices);
	/* In any other zone, one kernel allocation would keep a block from ever going back. */
	return write_setting("/sys/devices/system/memory/auto_online_blocks", "online_movable");
}
