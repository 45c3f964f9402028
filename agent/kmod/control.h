/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_CONTROL_H
#define MEMLEGO_CONTROL_H

#include <linux/types.h>

/* Wake the daemon. Does not sleep. */
void memlego_control_notify(void);

int memlego_control_add_window(void *base, size_t bytes);
/* On return nothing touches the window any more. */
void memlego_control_remove_window(void);

#endif
