// SPDX-License-Identifier: Apache-2.0
/*
 * Finding the disks to cache. Only those that the host has listed qualify, by their
 * serials, as it alone knows which are shared. Reading a serial waits for the disk.
 */

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "cache.h"
#include "module.h"

#define VPD_HEADER_BYTES 4

/* @text has room for a NUL after the @room bytes. */
static bool read_attribute(const char *disk, const char *name, off_t offset, char *text, size_t room)
{
	char path[PATH_MAX];
	ssize_t length;
	int fd;

	snprintf(path, sizeof(path), "/sys/block/%s/%s", disk, name);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	length = pread(fd, text, room, offset);
	close(fd);
	text[length > 0 ? length : 0] = 0;
	return length > 0;
}

static bool is_chosen(const struct memlego_offered_disk *disk)
{
	FILE *choices = fopen(CHOICES_PATH, "re");
	bool chosen = disk->is_chosen;
	char line[128];

	if (!choices)
		return chosen;
	while (fgets(line, sizeof(line), choices)) {
		line[strcspn(line, "\r\n")] = 0;
		if (line[0] && !strncmp(line + 1, disk->serial, MEMLEGO_SERIAL_BYTES))
			chosen = line[0] == '+';
	}
	fclose(choices);
	return chosen;
}

static void add_if_wanted(const struct cache_offer *offer, const char *name,
			  struct memlego_cache_disks *list)
{
	char serial[MEMLEGO_SERIAL_BYTES + 1], numbers[32];
	struct memlego_device *device = &list->devices[list->count];

	if (!read_attribute(name, "serial", 0, serial, MEMLEGO_SERIAL_BYTES) &&
	    !read_attribute(name, "device/vpd_pg80", VPD_HEADER_BYTES, serial, MEMLEGO_SERIAL_BYTES))
		return;
	for (uint32_t i = 0; i < offer->count; i++) {
		if (strncmp(serial, offer->disks[i].serial, MEMLEGO_SERIAL_BYTES))
			continue;
		if (is_chosen(&offer->disks[i]) &&
		    read_attribute(name, "dev", 0, numbers, sizeof(numbers) - 1) &&
		    sscanf(numbers, "%u:%u", &device->major, &device->minor) == 2)
			list->count++;
		return;
	}
}

static void find_wanted(const struct cache_offer *offer, struct memlego_cache_disks *list)
{
	DIR *disks = opendir("/sys/block");
	struct dirent *disk;

	if (!disks)
		return;
	while (list->count < MEMLEGO_MAX_DISKS && (disk = readdir(disks)))
		add_if_wanted(offer, disk->d_name, list);
	closedir(disks);
}

/* The descriptor lasts until the child exits. */
struct outcome disks_sync(const void *argument)
{
	const struct cache_offer *offer = argument;
	bool is_on = offer->fields.most_chunks;
	int error = is_on ? module_load(offer->fields.window_mb) : 0;
	static struct memlego_cache_answer answer;
	struct memlego_cache_disks list = { 0 };
	uint32_t chosen = 0;
	static int control;

	control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
	if (control < 0)
		return (struct outcome){ is_on ? MEMLEGO_CACHE_NO_MODULE : MEMLEGO_CACHE_OFF, error };
	if (ioctl(control, MEMLEGO_GET_CACHE, &answer))
		return (struct outcome){ is_on ? MEMLEGO_CACHE_OLD_MODULE : MEMLEGO_CACHE_OFF, 0 };
	if (is_on && !answer.state.room_chunks)
		return (struct outcome){ MEMLEGO_CACHE_NO_WINDOW, 0 };
	if (is_on)
		find_wanted(offer, &list);
	if (ioctl(control, MEMLEGO_CACHE_SET_DISKS, &list))
		return (struct outcome){ MEMLEGO_CACHE_NO_DISK, errno };
	for (uint32_t i = 0; is_on && i < offer->count; i++)
		chosen += is_chosen(&offer->disks[i]);
	/* One that has just been plugged in may take a moment to show. */
	if (list.count < chosen)
		return (struct outcome){ MEMLEGO_CACHE_NO_DISK, ENODEV };
	return (struct outcome){ is_on ? MEMLEGO_CACHE_READY : MEMLEGO_CACHE_OFF, 0 };
}
