/* SPDX-License-Identifier: GPL-2.0-only */
/* The pipe brick: Ethernet frames between members, in one ring for each direction. */
#ifndef MEMLEGO_PIPE_H
#define MEMLEGO_PIPE_H

#include <linux/types.h>

int memlego_pipe_init(void);
void memlego_pipe_exit(void);
int memlego_pipe_ioctl(unsigned int cmd, void __user *user);

#endif
