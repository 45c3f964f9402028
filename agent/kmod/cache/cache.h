/* SPDX-License-Identifier: GPL-2.0-only */
/* The cache brick: clean disk blocks in the window's last chunks. */
#ifndef MEMLEGO_CACHE_H
#define MEMLEGO_CACHE_H

#include <linux/types.h>

int memlego_cache_init(void);
void memlego_cache_exit(void);
int memlego_cache_ioctl(unsigned int cmd, void __user *user);

#endif
