/* SPDX-License-Identifier: GPL-2.0-only */
/* Shared segments. They have a device of their own, and so no ioctl on /dev/memlego. */
#ifndef MEMLEGO_SHM_H
#define MEMLEGO_SHM_H

int memlego_shm_init(void);
void memlego_shm_exit(void);

#endif
