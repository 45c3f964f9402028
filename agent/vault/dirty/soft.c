// SPDX-License-Identifier: Apache-2.0
/* Soft-dirty bits. Reading and clearing them are two steps, and a write between is lost. */

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "page.h"
#include "internal.h"

/* See the kernel's admin-guide/mm/pagemap.rst. */
#define SOFT_DIRTY	(1ULL << 55)
#define FILE_PAGE	(1ULL << 61)
#define SWAPPED		(1ULL << 62)
#define PRESENT		(1ULL << 63)
#define CLEAR_SOFT_DIRTY "4"

static off_t offset_of(uintptr_t address)
{
	return address / PAGE * sizeof(uint64_t);
}

/* A kernel without the bits would show every page as clean. This stack has just been written. */
int dirty_soft_start(void)
{
	int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
	uint64_t entry = 0;
	ssize_t got;

	if (pagemap < 0)
		return errno;
	got = pread(pagemap, &entry, sizeof(entry), offset_of((uintptr_t)&entry));
	close(pagemap);
	return got == sizeof(entry) && entry & SOFT_DIRTY ? 0 : ENOTSUP;
}

static bool was_written(uint64_t entry)
{
	/* In a new mapping even the holes have the bit. */
	return (entry & (SOFT_DIRTY | FILE_PAGE)) == SOFT_DIRTY && entry & (PRESENT | SWAPPED);
}

static int visit(struct memlego_dirty *dirty, const struct mapping *mapping, int pagemap)
{
	uintptr_t address = mapping->start;
	int error = 0;

	if (mapping->is_shared && !mapping->is_writable)
		return 0;
	if (mapping->is_shared || mapping->hides_writes)
		return dirty_add(&dirty->ranges, address, mapping->end, true);
	while (mapping->has_own_pages && address < mapping->end && !error) {
		size_t left = offset_of(mapping->end - address);
		ssize_t got = pread(pagemap, dirty->entries,
				    left < sizeof(dirty->entries) ? left : sizeof(dirty->entries),
				    offset_of(address));

		if (got <= 0)
			return got ? errno : ESRCH;
		for (size_t i = 0; i < got / sizeof(uint64_t) && !error; i++, address += PAGE)
			if (was_written(dirty->entries[i]))
				error = dirty_add(&dirty->ranges, address, address + PAGE, false);
	}
	return error;
}

int dirty_soft(struct memlego_dirty *dirty)
{
	int error = dirty_visit(dirty, "smaps", visit);

	return error ?: write(dirty->clear_refs, CLEAR_SOFT_DIRTY, 1) < 0 ? errno : 0;
}
