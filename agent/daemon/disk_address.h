/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_DISK_ADDRESS_H
#define GUESTD_DISK_ADDRESS_H

#include <stdbool.h>
#include <memlego/wire.h>

/*
 * The address of the disk whose link in /sys/block leads to @path. Returns false
 * unless it is a virtio or SCSI disk that hangs directly on a PCI function.
 */
bool disk_address(const char *path, char address[MEMLEGO_ADDRESS_BYTES]);

#endif
