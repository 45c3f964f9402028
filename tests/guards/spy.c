// SPDX-License-Identifier: Apache-2.0

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>
#include <memlego/vault.h>

#include "spy.h"

#define PIECE 8
#define DEAD_BYTES (48 << 10)

extern void *__libc_stack_end;

int spy_seen_comparing;
static char *kept;
static jmp_buf caught;

int spy_look_in(const void *start, size_t size)
{
	const volatile unsigned char *bytes = start;
	int found = 0;

	for (size_t at = 0; at + PIECE <= size; at++) {
		for (int piece = 0; bytes[at] & 0x80 && piece < SECRET_BYTES; piece += PIECE) {
			int same = 0;

			while (same < PIECE && bytes[at + same] == secret_byte(piece + same))
				same++;
			found += same == PIECE;
		}
	}
	return found;
}

int spy_look(void)
{
	static __thread char vectors[512] __attribute__((aligned(16)));
	char *here = __builtin_frame_address(0);
	/* A thread's descriptor lies above its stack. */
	char *top = gettid() == getpid() ? __libc_stack_end : (void *)pthread_self();

	/* That makes it push the registers that callees save. */
	asm volatile("fxsave %0" : "=m"(vectors) : : "rbx", "r12", "r13", "r14", "r15");
	return spy_look_in(here - DEAD_BYTES, top - here + DEAD_BYTES) +
	       spy_look_in(vectors, sizeof(vectors));
}

int spy_compare(const void *a, const void *b)
{
	spy_seen_comparing += spy_look();
	return *(const int *)a - *(const int *)b;
}

int spy_copy(struct stream *stream)
{
	strcpy(stream->out, stream->in);
	return spy_look();
}

int spy_format(char *out, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsprintf(out, format, arguments);
	va_end(arguments);
	errno++;
	return spy_look();
}

struct big spy_reverse(struct big big, double factor)
{
	struct big reversed = { { spy_look() } };

	for (int i = 1; i < 5; i++)
		reversed.values[i] = big.values[4 - i] * factor;
	return reversed;
}

void spy_keep(char *buffer)
{
	kept = buffer;
}

void spy_note(char *buffer)
{
	kept = buffer;
}

int spy_fill(void)
{
	strcpy(kept, "filled");
	return spy_look();
}

int spy_call(int (*function)(void))
{
	int seen = spy_look();

	seen += function();
	return seen + spy_look();
}

int spy_raise(int number)
{
	raise(number);
	return spy_look();
}

int spy_restore(void)
{
	for (int fd = 3; fd < 20; fd++) {
		char link[32], target[32] = "";

		sprintf(link, "/proc/self/fd/%d", fd);
		if (readlink(link, target, sizeof(target) - 1) > 0 &&
		    strstr(target, MEMLEGO_VAULT_NAME))
			return ioctl(fd, MEMLEGO_VAULT_RESTORE) < 0 && !spy_look() ? errno : 0;
	}
	return 0;
}

int spy_fork(void)
{
	pid_t child = fork();

	if (!child && spy_look())
		_exit(1);
	return child;
}

void spy_jump(jmp_buf *to)
{
	longjmp(*to, 1);
}

int plain_catch(int (*function)(void))
{
	return setjmp(caught) ? 0 : function();
}

void plain_throw(void)
{
	longjmp(caught, 1);
}

int spy_catch(int (*function)(void))
{
	return plain_catch(function);
}

void spy_throw(void)
{
	plain_throw();
}

void spy_exit_thread(void)
{
	pthread_exit(NULL);
}

/* All of the stack that can be is swapped out meanwhile. */
int spy_wait(void)
{
	char *page = (char *)((size_t)__builtin_frame_address(0) & -4096L), line;

	for (; page < (char *)__libc_stack_end; page += 4096)
		madvise(page, 4096, MADV_PAGEOUT);
	return write(STDOUT_FILENO, "waiting\n", 8) != 8 || read(STDIN_FILENO, &line, 1) != 1;
}
