// SPDX-License-Identifier: GPL-2.0-only
/* The module's life, and /dev/memlego, through which the daemon drives it. */

#include <linux/capability.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/sizes.h>
#include <linux/uaccess.h>
#include <memlego/ioctl.h>

#include "cached_disk.h"
#include "catalogue.h"
#include "control.h"
#include "hibernation.h"
#include "links.h"
#include "region.h"
#include "segment.h"
#include "swap.h"
#include "window.h"

static DEFINE_MUTEX(control_lock);

/* All under control_lock. */
static void *window_base;
static size_t window_bytes;
static struct memlego_swap *swap;
static u32 swap_chunks;
static enum { GRANTS_TAKEN, GRANTS_STOPPED, GRANTS_AWAIT_DAEMON } grants;
/* Not allocated per call: the daemon calls most when memory is shortest. */
static union {
	struct memlego_state state;
	struct memlego_swap_offer offer;
	struct memlego_peer_table peer_table;
	struct memlego_cache_answer cache;
} argument;

static DECLARE_WAIT_QUEUE_HEAD(changed_wait);
static atomic_t changed;

void memlego_control_notify(void)
{
	if (!atomic_xchg(&changed, 1))
		wake_up_interruptible(&changed_wait);
}

int memlego_control_add_window(void *base, size_t bytes)
{
	int err = -EBUSY;

	mutex_lock(&control_lock);
	/* A swap device that lost its window stays a plain pass-through. */
	if (!window_base && !swap) {
		window_base = base;
		window_bytes = bytes;
		err = 0;
	}
	mutex_unlock(&control_lock);
	return err;
}

void memlego_control_remove_window(void)
{
	mutex_lock(&control_lock);
	memlego_index_resize(NULL, 0, 0);
	if (swap)
		memlego_swap_drain(swap);
	window_base = NULL;
	window_bytes = 0;
	mutex_unlock(&control_lock);
	memlego_control_notify();
}

void memlego_control_stop_grants(void)
{
	mutex_lock(&control_lock);
	grants = GRANTS_STOPPED;
	memlego_index_resize(NULL, 0, 0);
	if (swap)
		memlego_swap_begin_drain(swap);
	mutex_unlock(&control_lock);
	memlego_control_notify();
}

struct memlego_drain memlego_control_get_drain(void)
{
	struct memlego_drain drain = { };

	mutex_lock(&control_lock);
	if (swap)
		drain = memlego_swap_get_drain(swap);
	mutex_unlock(&control_lock);
	return drain;
}

void memlego_control_allow_resume(void)
{
	mutex_lock(&control_lock);
	if (grants == GRANTS_STOPPED)
		grants = GRANTS_AWAIT_DAEMON;
	mutex_unlock(&control_lock);
	memlego_control_notify();
}

static int control_resume(void)
{
	if (grants != GRANTS_AWAIT_DAEMON)
		return 0;
	grants = GRANTS_TAKEN;
	return 1;
}

static u32 window_chunks(void)
{
	return min_t(size_t, window_bytes >> MEMLEGO_CHUNK_SHIFT, MEMLEGO_MAX_CHUNKS);
}

/* The host takes cache chunks unasked, so swap must never come to have one. */
static u32 cache_room_chunks(void)
{
	return window_chunks() - min(swap ? swap_chunks : 0, window_chunks());
}

static void resize_cache(u32 chunks, u32 most)
{
	void *end = window_base + ((size_t)window_chunks() << MEMLEGO_CHUNK_SHIFT);

	most = min(most, cache_room_chunks());
	memlego_index_resize(end, min(chunks, most), most);
}

static int control_get_state(void __user *user)
{
	struct memlego_state *state = &argument.state;
	u32 chunk;

	/* Cleared first, so that a change from here on wakes the daemon again. */
	atomic_xchg(&changed, 0);
	memset(state, 0, sizeof(*state));
	state->window_mb = window_bytes / SZ_1M;
	if (swap)
		memlego_swap_get_state(swap, state);
	for (chunk = window_chunks() - memlego_index_chunks(); chunk < window_chunks(); chunk++)
		state->held[chunk / 8] |= BIT(chunk % 8);
	return copy_to_user(user, state, sizeof(*state)) ? -EFAULT : 0;
}

static int control_swap_attach(const void __user *user)
{
	struct memlego_swap_attach attach;
	struct memlego_swap *created;

	if (copy_from_user(&attach, user, sizeof(attach)))
		return -EFAULT;
	if (!window_base)
		return -ENODEV;
	if (swap)
		return -EEXIST;
	if (attach.reserved || !attach.chunks ||
	    attach.chunks > MEMLEGO_MAX_CHUNKS ||
	    attach.chunks > window_bytes >> MEMLEGO_CHUNK_SHIFT)
		return -EINVAL;

	created = memlego_swap_create(MKDEV(attach.disk_major, attach.disk_minor),
				      window_base, attach.chunks);
	if (IS_ERR(created))
		return PTR_ERR(created);
	swap = created;
	swap_chunks = attach.chunks;
	if (memlego_index_chunks() > cache_room_chunks())
		resize_cache(0, 0);
	memlego_control_notify();
	return 0;
}

static int control_swap_detach(void)
{
	int err;

	if (!swap)
		return -ENXIO;
	err = memlego_swap_destroy(swap);
	if (err)
		return err;
	swap = NULL;
	memlego_control_notify();
	return 0;
}

static int control_swap_offer(const void __user *user)
{
	struct memlego_swap_offer *offer = &argument.offer;

	if (copy_from_user(offer, user, sizeof(*offer)))
		return -EFAULT;
	if (offer->reserved)
		return -EINVAL;
	if (!swap || !window_base)
		return -ENXIO;
	if (grants == GRANTS_TAKEN)
		memlego_swap_offer(swap, offer);
	return 0;
}

static int control_set_peer_table(const void __user *user)
{
	if (copy_from_user(&argument.peer_table, user, sizeof(argument.peer_table)))
		return -EFAULT;
	return memlego_links_set_peer_table(&argument.peer_table);
}

static int control_get_traffic(void __user *user)
{
	struct memlego_traffic traffic = { .segment_kb = memlego_segments_kb() };

	memlego_links_get_traffic(&traffic);
	return copy_to_user(user, &traffic, sizeof(traffic)) ? -EFAULT : 0;
}

static int control_cache_resize(const void __user *user)
{
	struct memlego_cache_size size;

	if (copy_from_user(&size, user, sizeof(size)))
		return -EFAULT;
	if (grants == GRANTS_TAKEN)
		resize_cache(size.chunks, size.most_chunks);
	return 0;
}

static int control_cache_set_disks(const void __user *user)
{
	struct memlego_cache_disks disks;

	if (copy_from_user(&disks, user, sizeof(disks)))
		return -EFAULT;
	return memlego_cache_set_disks(&disks);
}

static int control_get_cache(void __user *user)
{
	struct memlego_cache_answer *answer = &argument.cache;

	memset(answer, 0, sizeof(*answer));
	answer->state.room_chunks = cache_room_chunks();
	memlego_index_get_state(&answer->state);
	memlego_cache_get_counts(&answer->state);
	memlego_cache_get_disks(&answer->state, &answer->disks);
	return copy_to_user(user, answer, sizeof(*answer)) ? -EFAULT : 0;
}

static long control_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	void __user *user = (void __user *)arg;
	int err;

	/* A slow disk must not hold up swap's grants. */
	if (cmd == MEMLEGO_CACHE_SET_DISKS)
		return control_cache_set_disks(user);
	if (mutex_lock_killable(&control_lock))
		return -EINTR;
	switch (cmd) {
	case MEMLEGO_GET_STATE:
		err = control_get_state(user);
		break;
	case MEMLEGO_SWAP_ATTACH:
		err = control_swap_attach(user);
		break;
	case MEMLEGO_SWAP_DETACH:
		err = control_swap_detach();
		break;
	case MEMLEGO_SWAP_OFFER:
		err = control_swap_offer(user);
		break;
	case MEMLEGO_SET_PEER_TABLE:
		err = control_set_peer_table(user);
		break;
	case MEMLEGO_GET_TRAFFIC:
		err = control_get_traffic(user);
		break;
	case MEMLEGO_CACHE_RESIZE:
		err = control_cache_resize(user);
		break;
	case MEMLEGO_GET_CACHE:
		err = control_get_cache(user);
		break;
	case MEMLEGO_RESUME:
		err = control_resume();
		break;
	default:
		err = -ENOTTY;
	}
	mutex_unlock(&control_lock);
	return err;
}

static __poll_t control_poll(struct file *file, poll_table *wait)
{
	poll_wait(file, &changed_wait, wait);
	return atomic_read(&changed) ? EPOLLIN | EPOLLRDNORM : 0;
}

static int control_open(struct inode *inode, struct file *file)
{
	return capable(CAP_SYS_ADMIN) ? nonseekable_open(inode, file) : -EPERM;
}

static const struct file_operations control_fops = {
	.owner = THIS_MODULE,
	.open = control_open,
	.poll = control_poll,
	.unlocked_ioctl = control_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice control_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = MEMLEGO_CONTROL_NAME,
	.fops = &control_fops,
	.mode = 0600,
};

static int __init memlego_init(void)
{
	int err;

	err = memlego_hibernation_register();
	if (err)
		return err;
	err = memlego_window_register();
	if (err)
		goto hibernation;
	err = memlego_region_register();
	if (err)
		goto window;
	err = memlego_segments_register();
	if (err)
		goto region;
	err = misc_register(&control_device);
	if (!err)
		return 0;

	memlego_segments_unregister();
region:
	memlego_region_unregister();
window:
	memlego_window_unregister();
hibernation:
	memlego_hibernation_unregister();
	return err;
}

static void __exit memlego_exit(void)
{
	static const struct memlego_cache_disks none;

	misc_deregister(&control_device);
	memlego_cache_set_disks(&none);
	memlego_segments_unregister();
	memlego_region_unregister();
	/* An open swap device pins the module, so this cannot be busy. */
	mutex_lock(&control_lock);
	control_swap_detach();
	mutex_unlock(&control_lock);
	memlego_window_unregister();
	memlego_hibernation_unregister();
}

module_init(memlego_init);
module_exit(memlego_exit);

MODULE_DESCRIPTION("Swap and cache in memory that the host lends, and talk to a trust group through it");
MODULE_LICENSE("GPL");
