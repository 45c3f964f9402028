// SPDX-License-Identifier: Apache-2.0
/* What the vault has once in a process: the device, and the functions that are trusted. */

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "message.h"
#include "internal.h"

#define DEVICE "/dev/" MEMLEGO_VAULT_NAME

/* One executable's or shared object's. Never freed, as it is read without a lock. */
struct trusted {
	struct trusted *next;
	const uintptr_t *source;
	size_t count;
	uintptr_t functions[];
};

int vault_vectors;

static struct trusted *all_trusted;
static int device = -1;

/* A file of the child's own, so that what it has hidden is freed when it dies. */
static void after_fork(void)
{
	int error = errno;
	/* That drops nothing. It shows that the program has not reused the descriptor. */
	bool is_ours = device >= 0 && !ioctl(device, MEMLEGO_VAULT_DROP, ULONG_MAX);
	int own = is_ours ? open(DEVICE, O_RDWR | O_CLOEXEC) : -1;

	if (own >= 0) {
		dup3(own, device, O_CLOEXEC);
		close(own);
	}
	vault_lock_again();
	errno = error;
}

__attribute__((constructor)) static void start(void)
{
	pthread_atfork(NULL, NULL, after_fork);
	__builtin_cpu_init();
	if (__builtin_cpu_supports("avx"))
		vault_vectors = __builtin_cpu_supports("avx512vl") ? VAULT_AVX512 : VAULT_AVX;
}

int vault_device(int stale)
{
	int known = __atomic_load_n(&device, __ATOMIC_RELAXED), opened;

	if (known >= 0 && known != stale)
		return known;
	opened = open(DEVICE, O_RDWR | O_CLOEXEC);
	if (opened < 0)
		return fail(errno == ENOENT ? ENODEV : errno, -1);
	if (__atomic_compare_exchange_n(&device, &known, opened, false, __ATOMIC_RELAXED,
					__ATOMIC_RELAXED))
		return opened;
	close(opened);
	return known;
}

void vault_fatal_device(void)
{
	if (errno == ENODEV)
		memlego_fatal("%s needs the vault, and there is no " DEVICE ": "
			     "run 'sudo memlego-guest vault add'", program_invocation_short_name);
	memlego_fatal("%s needs the vault, and cannot open " DEVICE ": %m",
		     program_invocation_short_name);
}

static int compare(const void *a, const void *b)
{
	uintptr_t x = *(const uintptr_t *)a, y = *(const uintptr_t *)b;

	return (x > y) - (x < y);
}

void __memlego_vault_start(uint32_t version, const uintptr_t *first, const uintptr_t *end)
{
	size_t count = end - first;
	struct trusted *table;

	if (version != VAULT_ABI_VERSION)
		memlego_fatal("%s was built for version %u of the vault, and libmemlego has %u: "
			     "run 'sudo memlego-guest upgrade'", program_invocation_short_name,
			     version, VAULT_ABI_VERSION);
	if (vault_device(-1) < 0)
		vault_fatal_device();
	table = malloc(sizeof(*table) + count * sizeof(*first));
	if (!table)
		memlego_fatal("the vault has no memory for its table of functions");
	table->source = first;
	table->count = count;
	memcpy(table->functions, first, count * sizeof(*first));
	qsort(table->functions, count, sizeof(*first), compare);
	/* The loader runs one constructor at a time. */
	table->next = all_trusted;
	__atomic_store_n(&all_trusted, table, __ATOMIC_RELEASE);
}

void __memlego_vault_finish(const uintptr_t *first)
{
	for (struct trusted *table = all_trusted; table; table = table->next)
		if (table->source == first)
			__atomic_store_n(&table->count, 0, __ATOMIC_RELAXED);
}

bool vault_trusts(const void *function)
{
	const struct trusted *table = __atomic_load_n(&all_trusted, __ATOMIC_ACQUIRE);
	uintptr_t key = (uintptr_t)function;

	for (; table; table = table->next)
		if (bsearch(&key, table->functions,
			    __atomic_load_n(&table->count, __ATOMIC_RELAXED), sizeof(key), compare))
			return true;
	return false;
}
