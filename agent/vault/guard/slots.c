// SPDX-License-Identifier: Apache-2.0

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "page.h"
#include "message.h"
#include "slots.h"

/* 16 to 128 bytes in steps of 16, and then four sizes to each doubling. */
#define SIZES (8 + 4 * (36 - 7))
#define BINS (2 * SIZES)
#define RANGE (2 * SLOT_MOST)
#define GROWTH ((size_t)64 << 10)

_Static_assert(sizeof(struct record) == 16, "it is the cost of each allocation");

static struct bin bins[BINS];
static unsigned char *heap;
static long guards_left;

static size_t size_at(unsigned int index)
{
	return index < 8 ? 16 * (index + 1) : (size_t)(5 + index % 4) << (index / 4 + 3);
}

static unsigned int index_for(size_t size)
{
	unsigned int shift;

	if (size <= 128)
		return size ? (size - 1) / 16 : 0;
	shift = 61 - __builtin_clzl(size - 1);
	return 4 * (shift - 3) + ((size - 1) >> shift) % 4;
}

static size_t most_mappings(void)
{
	int fd = open("/proc/sys/vm/max_map_count", O_RDONLY | O_CLOEXEC);
	char text[24] = "";
	bool is_known = fd >= 0 && read(fd, text, sizeof(text) - 1) > 0;

	if (fd >= 0)
		close(fd);
	return is_known ? strtoul(text, NULL, 10) : 65530;
}

static void reserve(void)
{
	size_t size = (BINS + 1) * RANGE;
	unsigned char *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (start == MAP_FAILED)
		memlego_fatal("the guarded heap needs %zu TiB of addresses: lift 'ulimit -v'",
			     size >> 40);
	madvise(start, size, MADV_DONTDUMP);
	start += -(uintptr_t)start % RANGE;
	for (unsigned int i = 0; i < BINS; i++) {
		bins[i] = (struct bin){
			.lock = PTHREAD_MUTEX_INITIALIZER,
			.size = size_at(i % SIZES),
			.is_guarded = i >= SIZES,
			.base = start + i * RANGE,
		};
	}
	/* Each guard costs the kernel two mappings, and a third of them is left to the program. */
	guards_left = most_mappings() / 3;
	__atomic_store_n(&heap, start, __ATOMIC_RELEASE);
}

static void reserve_once(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (!__atomic_load_n(&heap, __ATOMIC_ACQUIRE))
		pthread_once(&once, reserve);
}

struct bin *slots_bin(size_t size, size_t alignment, bool is_guarded)
{
	unsigned int index;

	reserve_once();
	alignment = is_guarded ? PAGE : alignment;
	index = index_for(size > alignment ? size : alignment);
	while (bins[index].size & (alignment - 1))
		index++;
	return &bins[index + is_guarded * SIZES];
}

static size_t stride(const struct bin *bin)
{
	return bin->size + bin->is_guarded * PAGE;
}

static struct slot slot_at(struct bin *bin, size_t index)
{
	/* The last page stays unmapped, against an underflow of the next bin's first slot. */
	struct record *top = (struct record *)(bin->base + RANGE - PAGE);

	return (struct slot){ bin, bin->base + index * stride(bin), top - 1 - index };
}

static bool map(unsigned char *start, size_t size)
{
	if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
		 -1, 0) == start)
		return true;
	/* A failure may leave a hole, which another mapping must not get. */
	mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	return false;
}

static bool may_guard(void)
{
	long left = __atomic_fetch_sub(&guards_left, 1, __ATOMIC_RELAXED);

	if (!left)
		memlego_warn(
			"no more guard pages, so the rest get canaries: raise vm.max_map_count");
	return left > 0;
}

static bool grow(struct bin *bin)
{
	struct slot next = slot_at(bin, bin->used);
	size_t end = (bin->used + 1) * stride(bin);

	if (end + bin->record_bytes + 4 * GROWTH > RANGE)
		return false;
	if ((bin->used + 1) * sizeof(struct record) > bin->record_bytes) {
		if (!map((unsigned char *)(next.record + 1) - GROWTH, GROWTH))
			return false;
		bin->record_bytes += GROWTH;
	}
	if (bin->is_guarded)
		return may_guard() && map(next.start, bin->size);
	if (end > bin->slot_bytes) {
		end += -end % GROWTH;
		if (!map(bin->base + bin->slot_bytes, end - bin->slot_bytes))
			return false;
		bin->slot_bytes = end;
	}
	return true;
}

bool slot_take(struct bin *bin, struct slot *slot)
{
	pthread_mutex_lock(&bin->lock);
	if (bin->first_free) {
		*slot = slot_at(bin, bin->first_free - 1);
		bin->first_free = slot->record->size;
	} else if (grow(bin)) {
		*slot = slot_at(bin, bin->used++);
	} else {
		pthread_mutex_unlock(&bin->lock);
		return false;
	}
	return true;
}

bool slot_find(const void *address, struct slot *slot)
{
	unsigned char *start = __atomic_load_n(&heap, __ATOMIC_ACQUIRE);
	uintptr_t offset = (uintptr_t)address - (uintptr_t)start;
	struct bin *bin;
	size_t index;

	if (!start || offset >= BINS * RANGE)
		return false;
	bin = &bins[offset / RANGE];
	index = offset % RANGE / stride(bin);
	pthread_mutex_lock(&bin->lock);
	if (index >= bin->used) {
		pthread_mutex_unlock(&bin->lock);
		return false;
	}
	*slot = slot_at(bin, index);
	return true;
}

void slot_release(const struct slot *slot)
{
	struct bin *bin = slot->bin;

	/* That fails for locked memory. */
	if (bin->size >= SLOT_LARGE && madvise(slot->start, bin->size, MADV_DONTNEED))
		__builtin_memset(slot->start, 0, bin->size);
	slot->record->is_live = false;
	slot->record->size = bin->first_free;
	bin->first_free = slot_at(bin, 0).record - slot->record + 1;
}

int slots_visit(int (*visit)(const struct slot *))
{
	int sum = 0;

	reserve_once();
	for (struct bin *bin = bins; bin < bins + BINS; bin++) {
		pthread_mutex_lock(&bin->lock);
		for (size_t i = 0; i < bin->used; i++) {
			struct slot slot = slot_at(bin, i);

			sum += slot.record->is_live ? visit(&slot) : 0;
		}
		pthread_mutex_unlock(&bin->lock);
	}
	return sum;
}

void slots_lock_all(void)
{
	reserve_once();
	for (struct bin *bin = bins; bin < bins + BINS; bin++)
		pthread_mutex_lock(&bin->lock);
}

void slots_unlock_all(void)
{
	for (struct bin *bin = bins; bin < bins + BINS; bin++)
		pthread_mutex_unlock(&bin->lock);
}
