/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_SEGMENT_H
#define MEMLEGO_SEGMENT_H

#include <linux/interrupt.h>

#include "region.h"

int memlego_segments_register(void);
void memlego_segments_unregister(void);

void memlego_segments_start(struct memlego_region *region);
/* On return no program touches the region any more. */
void memlego_segments_stop(void);
/* For a hibernation: memory for each segment's copy, filled once programs are frozen. */
int memlego_segments_reserve_copies(void);
void memlego_segments_fill_copies(void);
void memlego_segments_release_copies(void);
/* Write our directory entries anew. */
void memlego_segments_publish(void);
irqreturn_t memlego_segments_interrupt(int irq, void *unused);
unsigned int memlego_segments_kb(void);

#endif
