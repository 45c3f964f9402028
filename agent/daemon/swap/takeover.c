// SPDX-License-Identifier: Apache-2.0
/*
 * Putting the swap device in front of the swap disk, and taking it away.
 *
 * This runs in a child of the daemon. So the daemon stays responsive, killing
 * it cannot leave the guest between a swapoff and a swapon, and if swapoff
 * runs out of memory the kernel kills the child and leaves the disk on.
 */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/swap.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "swap.h"

#define LOCK_PATH	"/run/memlego-guestd.lock"

/* udev and its like hold a disk for a moment when it changes hands. */
#define BUSY_TRIES	50
#define BUSY_PAUSE_US	100000

static bool again(int result, int *tries)
{
	if (!result || errno != EBUSY || ++*tries == BUSY_TRIES)
		return false;
	usleep(BUSY_PAUSE_US);
	return true;
}

static int ioctl_retrying(int control, unsigned long request, void *argument)
{
	int result, tries = 0;

	do
		result = ioctl(control, request, argument);
	while (again(result, &tries));
	return result;
}

static int swapon_retrying(const char *path, int priority)
{
	int flags = priority < 0 ? 0 : SWAP_FLAG_PREFER | priority;
	int result, tries = 0;

	do
		result = swapon(path, flags);
	while (again(result, &tries));
	return result;
}

static unsigned long available_kb(void)
{
	struct memstat memstat;

	memstat_open(&memstat);
	return memstat_read(&memstat).available * 4;
}

static struct outcome take_disk(int control, const struct swaps *disk,
				unsigned int chunks)
{
	struct memlego_swap_attach attach = {
		.disk_major = major(disk->device),
		.disk_minor = minor(disk->device),
		.chunks = chunks,
	};
	struct outcome failed = { MEMLEGO_SWAP_TAKEOVER_FAILED, 0 };

	/* swapoff reads it all back; the guest must have plenty left after. */
	if (disk->used_kb > available_kb() / 2)
		return (struct outcome){ MEMLEGO_SWAP_DISK_IN_USE, 0 };
	if (swapoff(disk->path))
		return (struct outcome){ MEMLEGO_SWAP_DISK_IN_USE, errno };

	if (ioctl_retrying(control, MEMLEGO_SWAP_ATTACH, &attach)) {
		failed.error = errno;
	} else if (swapon_retrying(OUR_SWAP_PATH, disk->priority)) {
		failed.error = errno;
		if (ioctl_retrying(control, MEMLEGO_SWAP_DETACH, NULL))
			warn("letting go of %s", disk->path);
	} else {
		resume_device_take();
		warnx("swapping to the pool, in front of %s", disk->path);
		return (struct outcome){ MEMLEGO_SWAP_ON, 0 };
	}

	if (swapon_retrying(disk->path, disk->priority))
		warn("turning %s back on", disk->path);
	return failed;
}

/* The descriptors opened here, the lock too, last until the child exits. */
struct outcome takeover_run(const void *argument)
{
	const struct memlego_offer *offer = argument;
	static struct memlego_state state;
	static int lock, control;
	struct swaps swaps;
	int error;

	/* The child of a daemon that was killed may still be at work. */
	lock = open(LOCK_PATH, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (lock < 0 || flock(lock, LOCK_EX) || !swaps_read(&swaps))
		return (struct outcome){ MEMLEGO_SWAP_TAKEOVER_FAILED, errno };
	if (swaps.ours_on)
		return (struct outcome){ MEMLEGO_SWAP_ON, 0 };

	error = module_load(offer->window_mb);
	control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
	if (control < 0 || ioctl(control, MEMLEGO_GET_STATE, &state))
		return (struct outcome){ MEMLEGO_SWAP_NO_MODULE, error };

	resume_device_give_back();
	if (state.swap_chunks && ioctl_retrying(control, MEMLEGO_SWAP_DETACH, NULL))
		return (struct outcome){ MEMLEGO_SWAP_TAKEOVER_FAILED, errno };
	if (!offer->swap_chunks)
		return (struct outcome){ MEMLEGO_SWAP_OFF, 0 };
	if (state.window_mb != offer->window_mb)
		return (struct outcome){ MEMLEGO_SWAP_NO_WINDOW, 0 };
	if (!swaps.has_disk)
		return (struct outcome){ MEMLEGO_SWAP_NO_DISK, 0 };
	return take_disk(control, &swaps, offer->swap_chunks);
}
