/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_WINDOW_H
#define MEMLEGO_WINDOW_H

int memlego_window_register(void);
void memlego_window_unregister(void);

#endif
