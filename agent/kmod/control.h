/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_CONTROL_H
#define MEMLEGO_CONTROL_H

#include <linux/types.h>

#include "swap.h"

/* Wake the daemon. Does not sleep. */
void memlego_control_notify(void);

int memlego_control_add_window(void *base, size_t bytes);
/* On return nothing touches the window any more. */
void memlego_control_remove_window(void);

/* Drop the cache, begin to move swap's pages to the disk, and take no chunk from now on. */
void memlego_control_stop_grants(void);
struct memlego_drain memlego_control_get_drain(void);
/* Chunks are taken again once the daemon has called MEMLEGO_RESUME. */
void memlego_control_allow_resume(void);

#endif
