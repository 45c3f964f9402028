/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_CONTROL_H
#define MEMLEGO_CONTROL_H

int memlego_control_init(void);
void memlego_control_exit(void);

#endif
