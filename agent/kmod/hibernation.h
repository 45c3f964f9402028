/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_HIBERNATION_H
#define MEMLEGO_HIBERNATION_H

int memlego_hibernation_register(void);
void memlego_hibernation_unregister(void);

#endif
