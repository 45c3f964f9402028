// SPDX-License-Identifier: Apache-2.0
/*
 * Finding the disks to cache. Only those that the host has listed qualify, as it
 * alone knows which have one writer. Reading a serial waits for the disk.
 */

#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cache.h"

#define VPD_HEADER_BYTES 4

/* What the guest has for one entry of the host's list. */
struct match {
	uint32_t count;		/* of disks that fit it */
	uint32_t seq;
	struct memlego_device device;
};

static uint32_t queue_inode(const char *disk)
{
	char path[PATH_MAX];
	struct stat queue;

	snprintf(path, sizeof(path), "/sys/block/%s/queue", disk);
	return stat(path, &queue) ? 0 : queue.st_ino;
}

/*
 * Zero if it has gone. Linux has no diskseq before 5.15, but sysfs too numbers its inodes in
 * order. A disk's queue shows only while all of its own attributes do.
 */
static uint32_t read_seq(const char *disk)
{
	uint32_t inode = queue_inode(disk);
	char text[24];

	if (read_setting(text, sizeof(text), "/sys/block/%s/diskseq", disk))
		return strtoul(text, NULL, 10);
	return errno == ENOENT && queue_inode(disk) == inode ? inode : 0;
}

uint32_t disks_newest_seq(void)
{
	DIR *disks = opendir("/sys/block");
	struct dirent *disk;
	uint32_t newest = 0;

	if (!disks)
		return 0;
	while ((disk = readdir(disks))) {
		char path[PATH_MAX];
		uint32_t seq;

		snprintf(path, sizeof(path), "/sys/block/%s/device", disk->d_name);
		seq = access(path, F_OK) ? 0 : read_seq(disk->d_name);
		newest = MAX(newest, seq);
	}
	closedir(disks);
	return newest;
}

static bool is_chosen(const struct memlego_addressed_disk *disk)
{
	FILE *choices = fopen(CHOICES_PATH, "re");
	bool chosen = disk->is_chosen;
	char line[128];

	if (!choices)
		return chosen;
	while (fgets(line, sizeof(line), choices)) {
		line[strcspn(line, "\r\n")] = 0;
		if (line[0] && !strncmp(line + 1, disk->label, MEMLEGO_SERIAL_BYTES))
			chosen = line[0] == '+';
	}
	fclose(choices);
	return chosen;
}

static void match_disk(const struct cache_offer *offer, const char *name, struct match *matches)
{
	char serial[MEMLEGO_SERIAL_BYTES + 1] = "", address[MEMLEGO_ADDRESS_BYTES], numbers[32];
	char link[PATH_MAX], path[PATH_MAX] = "", vpd[VPD_HEADER_BYTES + sizeof(serial)] = "";
	struct memlego_device device;
	uint32_t seq;

	snprintf(link, sizeof(link), "/sys/block/%s", name);
	if (readlink(link, path, sizeof(path) - 1) < 0)
		return;
	if (!disk_address(path, address))
		address[0] = 0;
	if (!read_setting(serial, sizeof(serial), "%s/serial", link) &&
	    read_setting(vpd, sizeof(vpd), "%s/device/vpd_pg80", link))
		memcpy(serial, vpd + VPD_HEADER_BYTES, sizeof(serial));
	if (!read_setting(numbers, sizeof(numbers), "%s/dev", link) ||
	    sscanf(numbers, "%u:%u", &device.major, &device.minor) != 2)
		return;
	/* Last, so that a disk which has taken the name meanwhile shows as new. */
	seq = read_seq(name);

	for (uint32_t i = 0; seq && i < offer->count; i++) {
		const struct memlego_addressed_disk *disk = &offer->disks[i];
		bool is_there = disk->address[0] ? !strncmp(address, disk->address, sizeof(address)) :
						   disk->serial[0] != 0;

		if (is_there && !strncmp(serial, disk->serial, MEMLEGO_SERIAL_BYTES))
			matches[i] = (struct match){ matches[i].count + 1, seq, device };
	}
}

static void match_disks(const struct cache_offer *offer, struct match *matches)
{
	DIR *disks = opendir("/sys/block");
	struct dirent *disk;

	if (!disks)
		return;
	while ((disk = readdir(disks)))
		match_disk(offer, disk->d_name, matches);
	closedir(disks);
}

static bool is_listed(const struct memlego_cache_disks *list, const struct memlego_device *device)
{
	for (uint32_t i = 0; i < list->count; i++)
		if (!memcmp(&list->devices[i], device, sizeof(*device)))
			return true;
	return false;
}

/* What is cached stays so while the host is asked, or a new daemon would empty the cache. */
static bool is_allowed(const struct cache *cache, const struct match *match)
{
	return match->count == 1 && !cache->is_check_overdue &&
	       (match->seq <= cache->checked_seq || is_listed(&cache->disks, &match->device));
}

static void publish_labels(const struct cache *cache, const struct match *matches)
{
	FILE *labels = fopen(LABELS_PATH ".new", "we");

	for (uint32_t i = 0; labels && i < cache->offer.count; i++)
		if (is_allowed(cache, &matches[i]))
			fprintf(labels, "%u %.*s\n", matches[i].seq, MEMLEGO_SERIAL_BYTES,
				cache->offer.disks[i].label);
	if (!labels || fclose(labels) || rename(LABELS_PATH ".new", LABELS_PATH))
		warn(LABELS_PATH);
}

/* Returns how many disks are chosen, whether or not they are found. */
static uint32_t find_wanted(const struct cache *cache, struct memlego_cache_disks *list)
{
	struct match matches[MEMLEGO_MAX_DISKS] = { 0 };
	uint32_t chosen = 0;

	match_disks(&cache->offer, matches);
	publish_labels(cache, matches);
	for (uint32_t i = 0; i < cache->offer.count; i++) {
		if (!is_chosen(&cache->offer.disks[i]))
			continue;
		chosen++;
		if (is_allowed(cache, &matches[i]))
			list->devices[list->count++] = matches[i].device;
	}
	return chosen;
}

struct outcome disks_sync(const void *argument)
{
	const struct cache *cache = argument;
	const struct cache_offer *offer = &cache->offer;
	bool is_on = offer->fields.most_chunks;
	int error = is_on ? module_load(offer->fields.window_mb) : 0;
	struct memlego_cache_answer answer = { 0 };
	struct memlego_cache_disks list = { 0 };
	uint32_t chosen = 0;

	if (module_ioctl(MEMLEGO_GET_CACHE, &answer)) {
		int status = errno == ENOTTY ? MEMLEGO_CACHE_OLD_MODULE : MEMLEGO_CACHE_NO_MODULE;

		return (struct outcome){ is_on ? status : MEMLEGO_CACHE_OFF, error };
	}
	if (is_on && !answer.state.room_chunks)
		return (struct outcome){ MEMLEGO_CACHE_NO_WINDOW, 0 };
	if (is_on)
		chosen = find_wanted(cache, &list);
	if (module_ioctl(MEMLEGO_CACHE_SET_DISKS, &list))
		return (struct outcome){ MEMLEGO_CACHE_NO_DISK, errno };
	if (list.count < chosen && cache->check_due_ms)
		return (struct outcome){ MEMLEGO_CACHE_OFF, EAGAIN };
	/* One that has just been plugged in may take a moment to show. */
	if (list.count < chosen)
		return (struct outcome){ MEMLEGO_CACHE_NO_DISK, ENODEV };
	return (struct outcome){ is_on ? MEMLEGO_CACHE_READY : MEMLEGO_CACHE_OFF, 0 };
}
