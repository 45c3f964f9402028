// SPDX-License-Identifier: Apache-2.0
/*
 * The kernel and systemd hibernate only if /sys/power/resume names an active swap area, and
 * the initramfs has put the swap disk there. Our device passes the image down to the same
 * offsets, so the next boot finds it on the disk, by its name or UUID, without the module.
 *
 * A write to that file also makes the kernel look for an image to resume. It finds none,
 * as it cannot open a device that swap or the module holds.
 */

#include <err.h>

#include "swap.h"

#define RESUME_PATH	"/sys/power/resume"
#define OURS_PATH	"/sys/block/" MEMLEGO_SWAP_NAME "/dev"
#define DISK_PATH	"/sys/block/" MEMLEGO_SWAP_NAME "/backing_dev"

static void replace(const char *old_path, const char *new_path)
{
	char named[32], old[32], new[32];	/* MAJOR:MINOR and a newline */

	if (read_setting(named, sizeof(named), RESUME_PATH) &&
	    read_setting(old, sizeof(old), "%s", old_path) && !strcmp(named, old) &&
	    read_setting(new, sizeof(new), "%s", new_path) && !write_setting(RESUME_PATH, new))
		warn(RESUME_PATH);
}

void resume_device_take(void)
{
	replace(DISK_PATH, OURS_PATH);
}

void resume_device_give_back(void)
{
	replace(OURS_PATH, DISK_PATH);
}
