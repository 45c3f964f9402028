// SPDX-License-Identifier: Apache-2.0
/* From a disk's path in sysfs to the host's name for it. The twin of host/libvirt/disk_address.py. */

#include <stdio.h>

#include "cache.h"

/* Linux keeps the addressing method in the top bits of a LUN from 256 on. */
#define LUN_MASK 0x3fff

static bool append(char address[MEMLEGO_ADDRESS_BYTES], const char *part)
{
	if (strlen(address) + strlen(part) >= MEMLEGO_ADDRESS_BYTES)
		return false;
	strcat(address, part);
	return true;
}

bool disk_address(const char *path, char address[MEMLEGO_ADDRESS_BYTES])
{
	unsigned int bus, slot, function, channel, target, lun;
	bool is_virtio;
	char part[40];
	int length;

	if (sscanf(path, "../devices/pci0000:%2x%n", &bus, &length) != 1)
		return false;
	snprintf(address, MEMLEGO_ADDRESS_BYTES, "%02x", bus);
	path += length;
	while (sscanf(path, "/0000:%*2x:%2x.%1x%n", &slot, &function, &length) == 2) {
		snprintf(part, sizeof(part), "/%02x.%x", slot, function);
		if (!append(address, part))
			return false;
		path += length;
	}

	length = 0;
	sscanf(path, "/virtio%*u%n", &length);
	is_virtio = length;
	path += length;
	if (sscanf(path, "/host%*u/target%*u:%*u:%*u/%*u:%u:%u:%u%n", &channel, &target, &lun,
		   &length) == 3) {
		snprintf(part, sizeof(part), "/%u:%u:%u", channel, target, lun & LUN_MASK);
		if (!append(address, part))
			return false;
		path += length;
	} else if (!is_virtio) {
		return false;
	}
	return !strncmp(path, "/block/", strlen("/block/"));
}
