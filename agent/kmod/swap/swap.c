// SPDX-License-Identifier: GPL-2.0-only
/* The swap brick's dealings with the daemon and with the window. */

#include <linux/uaccess.h>

#include "core/core.h"
#include "device.h"
#include "swap.h"

/* Under the window's lock. */
static struct memlego_swap *swap;

static int swap_attach(const void __user *user)
{
	struct memlego_swap_attach attach;
	struct memlego_swap *created;

	if (copy_from_user(&attach, user, sizeof(attach)))
		return -EFAULT;
	if (!memlego_window.base)
		return -ENODEV;
	if (swap)
		return -EEXIST;
	if (attach.reserved || !attach.chunks || attach.chunks > memlego_window.chunks)
		return -EINVAL;

	created = memlego_swap_create(MKDEV(attach.disk_major, attach.disk_minor),
				      memlego_window.base, attach.chunks);
	if (IS_ERR(created))
		return PTR_ERR(created);
	swap = created;
	memlego_window_reserve(attach.chunks);
	return 0;
}

static int swap_detach(void)
{
	int err = swap ? memlego_swap_destroy(swap) : -ENXIO;

	if (err)
		return err;
	swap = NULL;
	memlego_window_reserve(0);
	return 0;
}

static int swap_offer(const void __user *user)
{
	/* Not allocated per call: the daemon calls most when memory is shortest. */
	static struct memlego_swap_offer offer;

	if (copy_from_user(&offer, user, sizeof(offer)))
		return -EFAULT;
	if (offer.reserved)
		return -EINVAL;
	if (!swap || !memlego_window.base)
		return -ENXIO;
	if (memlego_window.grants == MEMLEGO_GRANTS_TAKEN)
		memlego_chunks_offer(&swap->store.chunks, offer.limit, offer.grant);
	return 0;
}

int memlego_swap_ioctl(unsigned int cmd, void __user *user)
{
	int err;

	if (mutex_lock_killable(&memlego_window.lock))
		return -EINTR;
	if (cmd == MEMLEGO_SWAP_ATTACH)
		err = swap_attach(user);
	else if (cmd == MEMLEGO_SWAP_DETACH)
		err = swap_detach();
	else
		err = swap_offer(user);
	mutex_unlock(&memlego_window.lock);
	return err;
}

static void swap_get_state(struct memlego_state *state)
{
	if (swap)
		memlego_store_get_state(&swap->store, state);
}

/* Every page moves to the disk, until the next offer. */
static void swap_release(void)
{
	if (swap)
		memlego_chunks_offer(&swap->store.chunks, 0, NULL);
}

static void swap_get_drain(struct memlego_drain *drain)
{
	if (!swap)
		return;
	drain->pages += memlego_chunks_count_pages(&swap->store.chunks);
	drain->failed_writes += READ_ONCE(swap->evictor.failed_writes);
}

static struct memlego_window_user swap_user = {
	.get_state = swap_get_state,
	.release = swap_release,
	.get_drain = swap_get_drain,
};

int memlego_swap_init(void)
{
	memlego_window_add_user(&swap_user);
	return 0;
}

void memlego_swap_exit(void)
{
	/* An open swap device pins the module, so this cannot be busy. */
	mutex_lock(&memlego_window.lock);
	swap_detach();
	mutex_unlock(&memlego_window.lock);
	memlego_window_remove_user(&swap_user);
}
