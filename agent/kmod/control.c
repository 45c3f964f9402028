// SPDX-License-Identifier: GPL-2.0-only
/* /dev/memlego, through which the daemon drives the module: each ioctl goes to its part. */

#include <linux/capability.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>

#include "cache/cache.h"
#include "control.h"
#include "core/core.h"
#include "pipe/pipe.h"
#include "swap/swap.h"

static long control_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	void __user *user = (void __user *)arg;

	switch (cmd) {
	case MEMLEGO_GET_STATE:
	case MEMLEGO_RESUME:
		return memlego_core_ioctl(cmd, user);
	case MEMLEGO_SWAP_ATTACH:
	case MEMLEGO_SWAP_DETACH:
	case MEMLEGO_SWAP_OFFER:
		return memlego_swap_ioctl(cmd, user);
	case MEMLEGO_CACHE_RESIZE:
	case MEMLEGO_CACHE_SET_DISKS:
	case MEMLEGO_GET_CACHE:
	case MEMLEGO_REMOTE_OPEN:
	case MEMLEGO_GET_REMOTE:
		return memlego_cache_ioctl(cmd, user);
	case MEMLEGO_SET_PEER_TABLE:
	case MEMLEGO_GET_TRAFFIC:
		return IS_ENABLED(CONFIG_NETFILTER_EGRESS) ? memlego_pipe_ioctl(cmd, user) : -EOPNOTSUPP;
	default:
		return -ENOTTY;
	}
}

static int control_open(struct inode *inode, struct file *file)
{
	return capable(CAP_SYS_ADMIN) ? nonseekable_open(inode, file) : -EPERM;
}

static const struct file_operations control_fops = {
	.owner = THIS_MODULE,
	.open = control_open,
	.poll = memlego_window_poll,
	.unlocked_ioctl = control_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice control_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = MEMLEGO_CONTROL_NAME,
	.fops = &control_fops,
	.mode = 0600,
};

int memlego_control_init(void)
{
	return misc_register(&control_device);
}

void memlego_control_exit(void)
{
	misc_deregister(&control_device);
}
