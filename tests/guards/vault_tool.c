// SPDX-License-Identifier: Apache-2.0
/* Asks the vault's module directly, rightly and wrongly. It fails at the first wrong answer. */

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <memlego/vault.h>

#define NOBODY 65534

static char text[] = "abcdef", large[2 << 20];
static int vault;

/* One instruction for every request, with the stack pointer that it is told. */
__attribute__((noipa)) static long ask(int site, unsigned long command, const void *argument)
{
	static char stacks[4][64];
	long result = SYS_ioctl;
	char *sp = stacks[site];

	asm volatile("xchg %1, %%rsp; syscall; xchg %1, %%rsp" : "+a"(result), "+b"(sp)
		     : "D"(vault), "S"(command), "d"(argument) : "rcx", "r11", "memory");
	return result;
}

static long hide(int site, const void *start, uint64_t size, const void *second)
{
	struct memlego_vault_span spans[] = { { (uintptr_t)start, size },
					      { (uintptr_t)second, 1 } };
	struct memlego_vault_hide request = { (uintptr_t)spans, second ? 2 : 1, site + 1 };

	return ask(site, MEMLEGO_VAULT_HIDE, &request);
}

static long restore(int site)
{
	return ask(site, MEMLEGO_VAULT_RESTORE, NULL);
}

static void *restore_in_thread(void *unused)
{
	assert(restore(0) == -ENOENT);
	return unused;
}

static void only_the_last_comes_back_and_only_to_its_site(void)
{
	pthread_t thread;
	int status;

	assert(!hide(0, text, 3, NULL) && !hide(1, text + 2, 3, text + 3));
	assert(!memcmp(text, "\0\0\0\0\0f", 6));
	assert(restore(0) == -EPERM && restore(2) == -EPERM);
	assert(restore(1) == MEMLEGO_VAULT_RESTORED && !memcmp(text, "\0\0\0def", 6));
	assert(ioctl(vault, MEMLEGO_VAULT_RESTORE) && errno == EPERM);
	assert(!pthread_create(&thread, NULL, restore_in_thread, NULL) &&
	       !pthread_join(thread, NULL));
	if (!fork())
		_exit(restore(0) != -ENOENT);
	assert(wait(&status) > 0 && !status);
	text[1] = 'x';
	assert(restore(0) == MEMLEGO_VAULT_OVERWRITTEN && !strcmp(text, "abcdef"));
	assert(restore(0) == -ENOENT);
}

static void a_bad_request_changes_nothing(void)
{
	struct memlego_vault_hide countless = { (uintptr_t)large, UINT32_MAX, 1 };

	assert(hide(0, text, 6, "read-only") == -EFAULT && hide(0, text, 6, (void *)8) == -EFAULT);
	assert(hide(0, text, 6, (void *)-4096L) == -EFAULT);
	assert(hide(0, text, UINT64_MAX, text) == -EDQUOT);
	assert(ask(0, MEMLEGO_VAULT_HIDE, &countless) == -EDQUOT);
	assert(ask(0, MEMLEGO_VAULT_HIDE, NULL) == -EFAULT &&
	       ask(0, _IO('M', 0x7f), NULL) == -ENOTTY);
	assert(!strcmp(text, "abcdef") && restore(0) == -ENOENT);
}

static void a_thread_has_a_quota_which_a_drop_frees(void)
{
	assert(!hide(0, text, 6, NULL) && !hide(1, large, 600 << 10, NULL));
	assert(hide(2, large, 600 << 10, NULL) == -EDQUOT);
	assert(ioctl(vault, MEMLEGO_VAULT_DROP, 1UL) == 1);
	assert(!hide(2, large, 600 << 10, NULL) && restore(2) > 0 && restore(0) > 0);
}

static void open_vault(void)
{
	vault = open("/dev/" MEMLEGO_VAULT_NAME, O_RDWR);
	assert(vault >= 0);
}

static void a_user_has_one_over_all_its_files(void)
{
	int first;

	assert(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 1 << 20, 1 << 20 }) && !setuid(NOBODY));
	open_vault();
	assert(!hide(0, large, 600 << 10, NULL));
	first = vault;
	open_vault();
	assert(hide(0, large, 600 << 10, NULL) == -EDQUOT);
	close(first);
	assert(!hide(0, large, 600 << 10, NULL));
}

int main(void)
{
	open_vault();
	only_the_last_comes_back_and_only_to_its_site();
	a_bad_request_changes_nothing();
	a_thread_has_a_quota_which_a_drop_frees();
	a_user_has_one_over_all_its_files();
	return 0;
}
