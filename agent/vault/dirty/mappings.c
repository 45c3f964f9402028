// SPDX-License-Identifier: Apache-2.0
/* Reading a process's mappings, and gathering the ranges that are found in them. */

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "page.h"
#include "internal.h"

static int make_room(struct ranges *ranges)
{
	size_t old = ranges->room * sizeof(*ranges->items);
	size_t room = ranges->room ? 2 * ranges->room : PAGE, size = room * sizeof(*ranges->items);
	void *items =
		old ? mremap(ranges->items, old, size, MREMAP_MAYMOVE) :
		      mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (items == MAP_FAILED)
		return errno;
	/* That also keeps it from merging with a neighbour, which would then look all written. */
	madvise(items, size, MADV_DONTDUMP);
	ranges->items = items;
	ranges->room = room;
	return 0;
}

int dirty_add(struct ranges *ranges, uintptr_t start, uintptr_t end, bool is_assumed)
{
	struct memlego_dirty_range *last = ranges->count ? &ranges->items[ranges->count - 1] : NULL;
	int error;

	/* A mapping that changes while the list is read may come twice. */
	if (last && start < last->end)
		start = last->end;
	if (start >= end)
		return 0;
	if (last && last->end == start && last->is_assumed == is_assumed) {
		last->end = end;
		return 0;
	}
	error = ranges->count < ranges->room ? 0 : make_room(ranges);
	if (!error)
		ranges->items[ranges->count++] =
			(struct memlego_dirty_range){ start, end, is_assumed };
	return error;
}

static bool parse_heading(const char *line, struct mapping *mapping)
{
	char *rest;
	uintptr_t start = strtoul(line, &rest, 16), end;

	if (*rest != '-')
		return false;
	end = strtoul(rest + 1, &rest, 16);
	*mapping = (struct mapping){
		.start = start,
		.end = end,
		.is_writable = rest[2] == 'w',
		.is_shared = rest[4] == 's',
	};
	return true;
}

static void parse_detail(const char *line, struct mapping *mapping)
{
	if (!strncmp(line, "Anonymous:", 10) || !strncmp(line, "Swap:", 5))
		mapping->has_own_pages |= !!strpbrk(line, "123456789");
	/* hugetlbfs has no such bits, and KSM drops them. */
	else if (!strncmp(line, "VmFlags:", 8))
		mapping->hides_writes = strstr(line, " ht") || strstr(line, " mg");
}

static int read_mappings(struct memlego_dirty *dirty, int fd, dirty_visitor *visit, int pagemap)
{
	struct mapping mapping = { 0 }, next;
	size_t kept = 0;
	ssize_t got;

	/* The longest line has a path, and is well below the buffer's size. */
	while ((got = read(fd, dirty->text + kept, sizeof(dirty->text) - kept)) > 0) {
		char *line = dirty->text, *end = line + kept + got, *stop;

		for (; (stop = memchr(line, '\n', end - line)); line = stop + 1) {
			int error;

			*stop = '\0';
			if (!parse_heading(line, &next)) {
				parse_detail(line, &mapping);
				continue;
			}
			error = mapping.end ? visit(dirty, &mapping, pagemap) : 0;
			if (error)
				return error;
			mapping = next;
		}
		kept = end - line;
		memmove(dirty->text, line, kept);
	}
	if (got < 0 || kept)
		return got < 0 ? errno : ENAMETOOLONG;
	return mapping.end ? visit(dirty, &mapping, pagemap) : ESRCH;
}

int dirty_visit(struct memlego_dirty *dirty, const char *file, dirty_visitor *visit)
{
	/* Opened each time, as they would not follow an exec. */
	int pagemap = openat(dirty->directory, "pagemap", O_RDONLY | O_CLOEXEC), fd, error;

	if (pagemap < 0)
		return errno;
	fd = openat(dirty->directory, file, O_RDONLY | O_CLOEXEC);
	error = fd < 0 ? errno : read_mappings(dirty, fd, visit, pagemap);
	if (fd >= 0)
		close(fd);
	close(pagemap);
	return error;
}
