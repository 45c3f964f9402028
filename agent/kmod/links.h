/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_LINKS_H
#define MEMLEGO_LINKS_H

#include <memlego/ioctl.h>

struct memlego_pipes;

/* The peer table and the region come in either order. */
int memlego_links_set_peer_table(const struct memlego_peer_table *peer_table);
int memlego_links_start(struct memlego_pipes *pipes);
void memlego_links_stop(void);

void memlego_links_get_traffic(struct memlego_traffic *traffic);

#endif
