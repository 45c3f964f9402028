// SPDX-License-Identifier: GPL-2.0-only
/*
 * The window: an ivshmem-plain device whose BAR is a sparse file on the host.
 * Only granted chunks keep what is written to them. The host punches any other
 * out, at any time.
 */

#include <linux/delay.h>
#include <linux/module.h>
#include <linux/sizes.h>

#include "core.h"

#define for_each_user(user) list_for_each_entry(user, &memlego_window.users, link)

static int window_mb;
module_param(window_mb, int, 0444);
MODULE_PARM_DESC(window_mb, "size of the ivshmem device to take (default: any; -1: none)");

struct memlego_window memlego_window = {
	.lock = __MUTEX_INITIALIZER(memlego_window.lock),
	.users = LIST_HEAD_INIT(memlego_window.users),
};

static DECLARE_WAIT_QUEUE_HEAD(changed_wait);
static atomic_t changed;

void memlego_window_notify(void)
{
	if (!atomic_xchg(&changed, 1))
		wake_up_interruptible(&changed_wait);
}

__poll_t memlego_window_poll(struct file *file, poll_table *wait)
{
	poll_wait(file, &changed_wait, wait);
	return atomic_read(&changed) ? EPOLLIN | EPOLLRDNORM : 0;
}

void memlego_window_add_user(struct memlego_window_user *user)
{
	mutex_lock(&memlego_window.lock);
	list_add_tail(&user->link, &memlego_window.users);
	mutex_unlock(&memlego_window.lock);
}

void memlego_window_remove_user(struct memlego_window_user *user)
{
	mutex_lock(&memlego_window.lock);
	user->release();
	list_del(&user->link);
	mutex_unlock(&memlego_window.lock);
}

void memlego_window_get_state(struct memlego_state *state)
{
	struct memlego_window_user *user;

	/* Cleared first, so that a change from here on wakes the daemon again. */
	atomic_xchg(&changed, 0);
	memset(state, 0, sizeof(*state));
	state->window_mb = memlego_window.bytes / SZ_1M;
	for_each_user(user)
		user->get_state(state);
}

void memlego_window_reserve(u32 chunks)
{
	struct memlego_window_user *user;

	memlego_window.reserved_chunks = chunks;
	for_each_user(user)
		if (user->make_room)
			user->make_room();
	memlego_window_notify();
}

void memlego_window_release(void)
{
	struct memlego_window_user *user;

	for_each_user(user)
		user->release();
	memlego_window_notify();
}

struct memlego_drain memlego_window_get_drain(void)
{
	struct memlego_window_user *user;
	struct memlego_drain drain = { };

	for_each_user(user)
		if (user->get_drain)
			user->get_drain(&drain);
	return drain;
}

static void window_set(void *base, size_t bytes)
{
	memlego_window.base = base;
	memlego_window.bytes = bytes;
	memlego_window.chunks = min_t(size_t, bytes >> MEMLEGO_CHUNK_SHIFT, MEMLEGO_MAX_CHUNKS);
}

static int window_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	resource_size_t bytes = pci_resource_len(pdev, IVSHMEM_MEMORY_BAR);
	void *base;
	int err;

	/* Doorbell devices, and plain ones of another size, are no window. */
	if (pci_resource_len(pdev, IVSHMEM_MSIX_BAR) || !bytes || window_mb < 0 ||
	    (window_mb && bytes != (resource_size_t)window_mb * SZ_1M))
		return -ENODEV;

	err = memlego_ivshmem_move_high(pdev);
	if (err)
		return err;
	base = memlego_ivshmem_map(pdev);
	if (IS_ERR(base))
		return PTR_ERR(base);

	mutex_lock(&memlego_window.lock);
	/* A swap device that lost its window stays a plain pass-through. */
	if (memlego_window.base || memlego_window.reserved_chunks)
		err = -EBUSY;
	else
		window_set(base, bytes);
	mutex_unlock(&memlego_window.lock);
	return err;
}

/* On return nothing touches the window any more, however long that takes. */
static void window_remove(struct pci_dev *pdev)
{
	mutex_lock(&memlego_window.lock);
	memlego_window_release();
	/* No grant gets past the lock, so the count only falls. */
	while (memlego_window_get_drain().pages)
		msleep(20);
	window_set(NULL, 0);
	mutex_unlock(&memlego_window.lock);
	memlego_window_notify();
}

/* The store is empty after a hibernation, but the domain may have been redefined meanwhile. */
static int window_restore(struct device *dev)
{
	if (!memlego_ivshmem_is_unchanged(to_pci_dev(dev))) {
		dev_warn(dev, "the window has changed during hibernation: reboot to use the pool again\n");
		window_remove(to_pci_dev(dev));
	}
	return 0;
}

/* The PCI core saves and restores the BAR, wherever it has been moved. */
static const struct dev_pm_ops window_pm_ops = { .restore = window_restore };

struct pci_driver memlego_window_driver = {
	.name = KBUILD_MODNAME,
	.id_table = memlego_ivshmem_ids,
	.probe = window_probe,
	.remove = window_remove,
	.driver.pm = &window_pm_ops,
};
