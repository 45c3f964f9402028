// SPDX-License-Identifier: GPL-2.0-only
/* Loading and unloading: the parts start in the order of the table, and stop in reverse. */

#include <linux/module.h>

#include "cache/cache.h"
#include "control.h"
#include "core/core.h"
#include "pipe/pipe.h"
#include "region/region.h"
#include "shm/shm.h"
#include "swap/swap.h"

static const struct {
	int (*init)(void);
	void (*exit)(void);
} parts[] = {
	{ memlego_core_init, memlego_core_exit },
	{ memlego_cache_init, memlego_cache_exit },
	{ memlego_swap_init, memlego_swap_exit },
#ifdef CONFIG_NETFILTER_EGRESS
	{ memlego_pipe_init, memlego_pipe_exit },
	{ memlego_shm_init, memlego_shm_exit },
	/* After its users, as it may find a device at once. */
	{ memlego_region_init, memlego_region_exit },
#endif
	/* Last, as the daemon takes /dev/memlego to mean that all is ready. */
	{ memlego_control_init, memlego_control_exit },
};

static void exit_parts(unsigned int count)
{
	while (count--)
		parts[count].exit();
}

static int __init memlego_init(void)
{
	unsigned int i;
	int err;

	for (i = 0; i < ARRAY_SIZE(parts); i++) {
		err = parts[i].init();
		if (err) {
			exit_parts(i);
			return err;
		}
	}
	return 0;
}

static void __exit memlego_exit(void)
{
	exit_parts(ARRAY_SIZE(parts));
}

module_init(memlego_init);
module_exit(memlego_exit);

MODULE_DESCRIPTION("Swap and cache in memory that the host lends, and talk to a trust group through it");
MODULE_LICENSE("GPL");
