/* SPDX-License-Identifier: GPL-2.0-only */
/* The swap brick: the window as a tier in front of the swap disk. */
#ifndef MEMLEGO_SWAP_H
#define MEMLEGO_SWAP_H

#include <linux/types.h>

int memlego_swap_init(void);
void memlego_swap_exit(void);
int memlego_swap_ioctl(unsigned int cmd, void __user *user);

#endif
