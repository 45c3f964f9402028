// SPDX-License-Identifier: Apache-2.0
/* Misuses the heap or a segment in the way that it is told, and says how far it gets. */

#include <assert.h>
#include <errno.h>
#include <malloc.h>
#include <memlego.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(word) (!strcmp(argv[1], word))

/* Not static, so that reports can name them. */
__attribute__((noipa)) char *make_buffer(size_t size)
{
	char *volatile buffer = malloc(size);

	return buffer;
}

__attribute__((noipa)) void run_over(volatile char *buffer, size_t size)
{
	for (size_t i = 0; i < size; i++)
		buffer[i] = 'x';
}

static void on_fault(int number)
{
	_exit(number);
}

/* Every size and alignment, with all bytes written and then found again. */
static void *churn(void *seed)
{
	unsigned int state = (uintptr_t)seed;
	unsigned char *held[64] = { 0 };

	for (int round = 0; round < 20000; round++) {
		unsigned char **slot = &held[rand_r(&state) % 64], mark = slot - held + 1;
		size_t size = rand_r(&state) % (1 << rand_r(&state) % 19),
		       old = malloc_usable_size(*slot);
		size_t alignment = 8 << rand_r(&state) % 12, kept = old < size ? old : size;
		int way = rand_r(&state) % 3;

		assert(!old || (**slot == mark && !memcmp(*slot, *slot + 1, old - 1)));
		if (way)
			free(*slot);
		*slot = !way	 ? realloc(*slot, size) :
			way == 1 ? calloc(size, 1) :
				   memalign(alignment, size);
		assert(malloc_usable_size(*slot) == size && (uintptr_t)*slot % 16 == 0);
		assert(way || !kept || ((*slot)[0] == mark && (*slot)[kept - 1] == mark));
		assert(way != 1 || !size || (!**slot && !memcmp(*slot, *slot + 1, size - 1)));
		assert(way != 2 || (uintptr_t)*slot % alignment == 0);
		if (size)
			memset(*slot, mark, size);
	}
	return NULL;
}

static void use_rightly(void)
{
	volatile size_t huge = SIZE_MAX / 2;
	pthread_t threads[3];
	int status;

	for (uintptr_t i = 0; i < 3; i++)
		assert(!pthread_create(&threads[i], NULL, churn, (void *)i));
	for (int i = 0; i < 20; i++) {
		if (!fork())
			_exit(!make_buffer(16 * i));
		assert(wait(&status) > 0 && !status);
	}
	for (int i = 0; i < 3; i++)
		pthread_join(threads[i], NULL);
	assert(!make_buffer(huge) && errno == ENOMEM && !calloc(huge, 4));
}

/* How many of that many allocations end at a page that cannot be read. */
static int count_guarded(int count)
{
	int ends[2], guarded = 0;
	char byte;

	assert(!pipe(ends));
	while (count--) {
		if (write(ends[1], make_buffer(64) + 64, 1) < 0)
			guarded++;
		else
			assert(read(ends[0], &byte, 1) == 1);
	}
	return guarded;
}

int main(int argc, char **argv)
{
	size_t size = argc > 2 ? atol(argv[2]) : 0,
	       written = argc > 3 ? (size_t)atol(argv[3]) : size;
	char *volatile buffer =
		IS("segment") ? memlego_shm_malloc("ledger\033", size) : make_buffer(size);

	assert(buffer);
	setvbuf(stdout, NULL, _IONBF, 0);
	if (IS("handler") || IS("crash"))
		signal(SIGSEGV, on_fault);
	if (IS("crash") || IS("wild"))
		run_over(NULL, 1);
	if (IS("rightly"))
		use_rightly();
	if (IS("count"))
		printf("%d ", count_guarded(size));
	run_over(buffer, written);
	printf("written");
	if (IS("check"))
		printf(" %d", memlego_guard_check());
	if (IS("check") || IS("leak"))
		return 0;
	if (IS("segment"))
		memlego_shm_free(buffer);
	else
		free(buffer + IS("inside"));
	if (IS("twice"))
		free(buffer);
	printf(" freed");
	return 0;
}
