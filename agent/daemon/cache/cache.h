/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_CACHE_H
#define GUESTD_CACHE_H

#include "core/core.h"
#include "messages.h"

/* The tenant's own choices, which 'memlego-guest cache' keeps: lines of +LABEL and -LABEL. */
#define CHOICES_PATH "/etc/memlego-cache"
/* For that command: a line with the diskseq and the label of each disk that may be cached. */
#define LABELS_PATH "/run/memlego-disks"

struct cache {
	bool has_message;		/* until then, the module keeps the disks that it has */
	bool is_synced;			/* the module has the disks that it should */
	struct cache_offer offer;
	uint32_t checked_seq;		/* the offer is true of disks up to this diskseq */
	int64_t check_due_ms;		/* zero unless there is a newer one */
	bool is_check_overdue;
	struct timespec choices_changed;
	struct child_job syncing;
	struct cache_report report;
	struct memlego_cache_disks disks;
	int64_t poll_at_ms;
	struct report_timer timer;
};

/* disks.c. The highest diskseq of any disk with a device behind it. Waits for no disk. */
uint32_t disks_newest_seq(void);
/* For a child job: @argument is a struct cache. */
struct outcome disks_sync(const void *argument);

/* remote.c. These two are called as a brick's receive and run are. */
bool remote_receive(const struct message *message);
void remote_run(struct memlego_remote_report *report);

/*
 * disk_address.c. The address of the disk whose link in /sys/block leads to @path.
 * Returns false unless it is a virtio or SCSI disk that hangs directly on a PCI function.
 */
bool disk_address(const char *path, char address[MEMLEGO_ADDRESS_BYTES]);

#endif
