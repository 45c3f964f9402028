// SPDX-License-Identifier: Apache-2.0
/* The kernel's counts of memory. */

#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core.h"

#define TEXT_BYTES (12 << 10)

static int open_counts(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		err(EXIT_FAILURE, "%s", path);
	return fd;
}

void memstat_open(struct memstat *memstat)
{
	memstat->meminfo = open_counts("/proc/meminfo");
	memstat->vmstat = open_counts("/proc/vmstat");
}

static void read_text(int fd, char text[TEXT_BYTES])
{
	ssize_t length = 0, more;

	while ((more = pread(fd, text + length, TEXT_BYTES - 1 - length, length)) > 0)
		length += more;
	text[length] = 0;
}

/* Zero for a counter that this kernel lacks. */
static int64_t field(const char *text, const char *name)
{
	const char *at = strstr(text, name);

	return at ? strtoll(at + strlen(name), NULL, 10) : 0;
}

struct memory memstat_read(const struct memstat *memstat)
{
	char text[TEXT_BYTES];
	struct memory now;

	read_text(memstat->meminfo, text);
	now.free = field(text, "\nMemFree:") / 4;
	now.available = field(text, "\nMemAvailable:") / 4;
	now.anon = (field(text, "\nActive(anon):") + field(text, "\nInactive(anon):")) / 4;
	now.file = (field(text, "\nActive(file):") + field(text, "\nInactive(file):")) / 4;
	now.swap_free = field(text, "\nSwapFree:") / 4;
	now.swapped = (field(text, "\nSwapTotal:") - field(text, "\nSwapCached:")) / 4 -
		      now.swap_free;

	read_text(memstat->vmstat, text);
	now.ballooned = field(text, "\nballoon_inflate ") - field(text, "\nballoon_deflate ");
	now.swap_ins = field(text, "\npswpin ");
	now.swap_outs = field(text, "\npswpout ");
	now.file_refaults = field(text, "\nworkingset_refault_file ");
	return now;
}

int64_t stalls_read_us(int fd)
{
	char text[128] = "";

	return pread(fd, text, sizeof(text) - 1, 0) > 0 ? field(text, "total=") : 0;
}

int64_t idle_read_ms(int fd)
{
	static long cpus;
	char text[64] = "";

	if (!cpus)
		cpus = sysconf(_SC_NPROCESSORS_ONLN);
	return pread(fd, text, sizeof(text) - 1, 0) > 0 ?
	       (field(text, " ") * 1000 + field(strchrnul(text, ' '), ".") * 10) / cpus : 0;
}

static bool has_name(const char *word, const char *name)
{
	return !strncmp(word, name, strlen(name));
}

static bool is_room(const char *word)
{
	return has_name(word, "nr_free_pages ") || has_name(word, "nr_zone_inactive_file ") ||
	       has_name(word, "nr_zone_active_file ");
}

static bool is_programs(const char *word)
{
	return has_name(word, "nr_mlock ") || has_name(word, "nr_zone_inactive_anon ") ||
	       has_name(word, "nr_zone_active_anon ");
}

void zones_read(struct zones *zones)
{
	FILE *list = fopen("/proc/zoneinfo", "re");
	int64_t spanned = 0, managed = 0, programs = 0;
	bool movable = false;
	char line[128];

	if (!list)
		return;
	zones->count = 0;
	zones->sizes = (struct zone_sizes){ 0 };
	while (fgets(line, sizeof(line), list)) {
		const char *word = line + strspn(line, " ");

		if (word == line) {
			movable = strstr(line, "Movable");
		} else if (movable && has_name(word, "nr_free_pages ")) {
			zones->sizes.movable_free += field(word, " ");
		} else if (is_room(word)) {
			zones->sizes.kernel_room += movable ? 0 : field(word, " ");
		} else if (is_programs(word)) {
			programs += movable ? 0 : field(word, " ");
		} else if (has_name(word, "spanned")) {
			spanned = field(word, "spanned");
		} else if (has_name(word, "managed")) {
			managed = field(word, "managed");
		} else if (has_name(word, "start_pfn:") && zones->count < MAX_ZONES) {
			/* Only a zone with memory has this line, which is its last. */
			zones->spans[zones->count].first = field(word, "start_pfn:");
			zones->spans[zones->count++].pages = spanned;
			*(movable ? &zones->sizes.movable : &zones->sizes.kernel) += managed;
		}
	}
	fclose(list);
	zones->sizes.kernel_held = zones->sizes.kernel - zones->sizes.kernel_room - programs;
}
