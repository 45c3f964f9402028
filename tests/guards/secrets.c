// SPDX-License-Identifier: Apache-2.0
/*
 * Holds a secret while it calls the spy in one of many ways, and prints how many pieces of it
 * the spy has seen. It fails if its secret or a result comes back wrong.
 */

#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <memlego.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spy.h"

#define APART __attribute__((noinline))
#define SECRET(name) volatile unsigned char name[SECRET_BYTES]; make(name)

static jmp_buf landing;
static volatile int seen_in_handler, handled;

APART static void make(volatile unsigned char *secret)
{
	for (int i = 0; i < SECRET_BYTES; i++)
		secret[i] = secret_byte(i);
}

APART static int intact(const volatile unsigned char *secret, int result)
{
	for (int i = 0; i < SECRET_BYTES; i++)
		assert(secret[i] == secret_byte(i));
	return result;
}

/* Not static, or the optimiser would put each callee in its place. */
APART int hold_during(int (*function)(void))
{
	SECRET(secret);

	return intact(secret, function());
}

static int hold_direct(void)
{
	SECRET(secret);

	return intact(secret, spy_look());
}

static inline __attribute__((always_inline)) int look_inline(void)
{
	return spy_look();
}

static inline __attribute__((always_inline)) int hold_inline(void)
{
	SECRET(secret);

	return intact(secret, look_inline());
}

static int inlined(void)
{
	return hold_inline();
}

int look_from_another_file(void);

static int hold_chain(void)
{
	SECRET(secret);

	return intact(secret, look_from_another_file());
}

static int pointer(void)
{
	return hold_during(spy_look);
}

static int looked_up(void)
{
	return hold_during((int (*)(void))dlsym(RTLD_DEFAULT, "spy_look"));
}

static const volatile unsigned char *behind_its_back;

static int check_and_look(void)
{
	return intact(behind_its_back, spy_look());
}

/* A pointer to the program's own function is trusted, and so that function sees the frame. */
static int hold_trusted_pointer(void)
{
	int (*volatile check)(void) = check_and_look;
	SECRET(secret);

	behind_its_back = secret;
	return check();
}

static int hold_sorting(void)
{
	int numbers[] = { 3, 1, 2 };
	SECRET(secret);

	qsort(numbers, 3, sizeof(int), spy_compare);
	assert(numbers[0] == 1 && numbers[1] == 2 && numbers[2] == 3);
	return intact(secret, spy_seen_comparing);
}

APART static uint64_t piece(int first)
{
	uint64_t value = 0;

	for (int i = 7; i >= 0; i--)
		value = value << 8 | secret_byte(first + i);
	return value;
}

static int hold_registers(void)
{
	static volatile int zero;
	uint64_t a = piece(zero), b = piece(zero + 8), c = piece(zero + 16);
	int seen = look_from_another_file();

	assert(a == piece(zero) && b == piece(zero + 8) && c == piece(zero + 16));
	return seen;
}

APART static void leave_a_copy(void)
{
	volatile unsigned char deep[2048];

	make(deep);
}

static int hold_dead_stack(void)
{
	leave_a_copy();
	return spy_look();
}

static int hold_arguments(void)
{
	char in[] = "text", out[64], far[8];
	struct stream near = { in, out }, *heap = malloc(sizeof(*heap));
	struct big big = { { 1, 2, 3, 4, 5 } };
	SECRET(secret);
	int seen = spy_copy(&near);

	*heap = (struct stream){ out + 1, far };
	seen += spy_copy(heap);
	assert(!strcmp(out, "text") && !strcmp(far, "ext"));
	errno = 41;
	seen += spy_format(out, "%s %d %.1f %d %d %d %s", in, 1, 2.5, 3, 4, 5, far);
	assert(errno == 42 && !strcmp(out, "text 1 2.5 3 4 5 ext"));
	seen += spy_format(out, "%s%s%s%s%s%s", (char[]){ "a" }, (char[]){ "b" }, (char[]){ "c" },
			   (char[]){ "d" }, (char[]){ "e" }, far);
	assert(!strcmp(out, "abcdeext"));
	big = spy_reverse(big, 2);
	assert(big.values[1] == 8 && big.values[4] == 2);
	return intact(secret, seen + big.values[0]);
}

APART static int hold_lending(int is_listed)
{
	char buffer[16];
	SECRET(secret);
	int seen;

	if (is_listed)
		spy_keep(buffer);
	else
		spy_note(buffer);
	seen = spy_fill();
	assert(!strcmp(buffer, "filled"));
	return intact(secret, seen);
}

static int kept(void)
{
	return hold_lending(1);
}

static int not_kept(void)
{
	return hold_lending(0);
}

static int hold_deep(int depth)
{
	SECRET(secret);

	return intact(secret,
		      depth ? hold_deep(depth - 1) + (depth % 200 ? 0 : spy_look()) : spy_look());
}

static int recursion(void)
{
	return hold_deep(1000);
}

static int hold_callback(void)
{
	SECRET(secret);

	return intact(secret, spy_call(hold_direct));
}

APART static int hold_and_return(void)
{
	volatile unsigned char deep[16 << 10];

	make(deep);
	return intact(deep, 0);
}

static int after_return(void)
{
	hold_and_return();
	return spy_look();
}

static void *work(void *seen)
{
	for (int i = 0; i < 10; i++)
		*(int *)seen += hold_callback();
	return NULL;
}

static int threads(void)
{
	pthread_t ids[4];
	int seen[4] = { 0 };

	for (int i = 0; i < 4; i++)
		assert(!pthread_create(&ids[i], NULL, work, &seen[i]));
	for (int i = 0; i < 4; i++)
		pthread_join(ids[i], NULL);
	return seen[0] + seen[1] + seen[2] + seen[3];
}

static void *hold_to_the_end(void *where)
{
	volatile unsigned char deep[16 << 10];

	make(deep);
	*(volatile void **)where = deep;
	spy_exit_thread();
	return NULL;
}

static int thread_exit(void)
{
	pthread_t id;
	void *where;

	assert(!pthread_create(&id, NULL, hold_to_the_end, &where));
	pthread_join(id, NULL);
	/* The C library keeps the stack for another thread, though it may discard its pages. */
	return spy_look_in(where, SECRET_BYTES) + hold_direct();
}

static void on_signal(int number)
{
	seen_in_handler += number == SIGUSR1 ? hold_direct() : 0;
}

static int hold_signalled(void)
{
	SECRET(secret);

	signal(SIGUSR1, on_signal);
	return intact(secret, spy_raise(SIGUSR1) + seen_in_handler);
}

APART static int hold_briefly(void)
{
	SECRET(secret);

	spy_note(NULL);
	return intact(secret, 1);
}

static void on_tick(int number)
{
	handled += hold_briefly();
	if (handled == 1000)
		signal(number, SIG_IGN);
}

/* Signals at any instruction, on a stack of their own, whose handler uses the vault too. */
static int hold_in_a_storm(void)
{
	static char stack[64 << 10];
	struct itimerval often = { { 0, 1000 }, { 0, 1000 } };
	SECRET(secret);

	sigaltstack(&(stack_t){ stack, 0, sizeof(stack) }, NULL);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_tick, .sa_flags = SA_ONSTACK },
		  NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	while (handled < 1000)
		hold_briefly();
	return intact(secret, spy_look());
}

static int status_of(pid_t child)
{
	int status;

	assert(waitpid(child, &status, 0) == child && WIFEXITED(status));
	return WEXITSTATUS(status);
}

static int hold_forking(void)
{
	SECRET(secret);
	pid_t child = fork();
	int seen = intact(secret, spy_look());

	if (!child)
		_exit(!!seen);
	return seen + status_of(child);
}

static int hold_spy_forking(void)
{
	SECRET(secret);
	pid_t child = spy_fork();

	if (!child)
		_exit(0);
	return intact(secret, status_of(child));
}

APART static int hold_and_jump(int from_the_spy)
{
	volatile unsigned char deep[16 << 10];

	make(deep);
	if (from_the_spy)
		spy_jump(&landing);
	longjmp(landing, 1);
}

APART static int jump(int from_the_spy)
{
	/* Often enough to use up the quota, if what was hidden stayed so. */
	for (volatile int i = 0; i < 100; i++)
		if (!setjmp(landing))
			hold_and_jump(from_the_spy);
	return spy_look() + hold_direct();
}

static int own_jump(void)
{
	return jump(0);
}

static int jump_from_the_spy(void)
{
	return jump(1);
}

static int jump_under_a_frame(void)
{
	return hold_during(own_jump);
}

static int jump_loses_a_frame(void)
{
	return hold_during(jump_from_the_spy);
}

/* By its name this is untrusted, so the frame is hidden before the setjmp() and not after. */
static int spy_that_catches(void)
{
	return jump(1);
}

static int jump_within_a_call(void)
{
	return hold_during(spy_that_catches);
}

static int hold_and_throw(void)
{
	SECRET(secret);

	spy_throw();
	return intact(secret, 0);
}

static int hold_catching(void)
{
	SECRET(secret);

	spy_catch(hold_and_throw);
	return intact(secret, spy_look());
}

static int hold_and_throw_plainly(void)
{
	plain_throw();
	return 0;
}

static int hold_catching_plainly(void)
{
	return plain_catch(hold_and_throw_plainly);
}

/* The vault's descriptor then belongs to the program, and must be left alone. */
static int hold_closing(void)
{
	SECRET(secret);
	pid_t child;

	closefrom(3);
	assert(dup(STDOUT_FILENO) == 3);
	child = fork();
	if (!child)
		_exit(write(3, "", 0));
	assert(!status_of(child));
	return intact(secret, spy_look());
}

static int restore(void)
{
	return hold_during(spy_restore);
}

static int hold_too_much(void)
{
	volatile unsigned char large[2 << 20];

	make(large);
	return intact(large, spy_look());
}

static unsigned char *on_heap;

static void look_at_both(void *seen)
{
	*(int *)seen = spy_look() + spy_look_in(on_heap, SECRET_BYTES);
}

static int look_at_heap(void)
{
	return on_heap[0] == secret_byte(0);
}

static int heap(void)
{
	int seen;

	on_heap = malloc(SECRET_BYTES);
	assert(!memlego_vault_register(on_heap, SECRET_BYTES));
	make(on_heap);
	/* What it is given, it sees. */
	assert(spy_look_in(on_heap + 8, 8) == 1);
	seen = spy_call(look_at_heap);
	intact(on_heap, 0);
	assert(!memlego_vault_unregister(on_heap) && !on_heap[0]);
	return seen;
}

APART static int by_hand(void)
{
	int seen = -1;
	SECRET(secret);

	on_heap = malloc(SECRET_BYTES);
	assert(!memlego_vault_register(on_heap, SECRET_BYTES));
	assert(memlego_vault_register(on_heap + 1, 1) && errno == EEXIST);
	make(on_heap);
	assert(!memlego_vault_call(look_at_both, &seen, sizeof(seen), __builtin_frame_address(0)));
	return intact(secret, intact(on_heap, seen));
}

static int by_hand_and_wiped(void)
{
	int seen = by_hand();

	memlego_vault_wipe(8 << 10);
	return seen + spy_look();
}

/* In the middle of a large frame, so that no page of the secret is in use meanwhile. */
static int hold_waiting(void)
{
	volatile unsigned char large[32 << 10];

	on_heap = aligned_alloc(4096, 4096);
	assert(!memlego_vault_register(on_heap, SECRET_BYTES));
	make(on_heap);
	make(large + (16 << 10));
	/* Nor may it be swapped out just before it is hidden. */
	madvise(on_heap, 4096, MADV_PAGEOUT);
	madvise((void *)((uintptr_t)large & -4096L), sizeof(large), MADV_PAGEOUT);
	return intact(large + (16 << 10), spy_wait());
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		int (*run)(void);
	} ways[] = {
#define WAY(name) { #name, name }
#define HELD(name) { #name, hold_##name }
		HELD(direct),
		WAY(inlined),
		HELD(chain),
		WAY(pointer),
		WAY(looked_up),
		HELD(trusted_pointer),
		HELD(sorting),
		HELD(registers),
		HELD(dead_stack),
		HELD(arguments),
		WAY(kept),
		WAY(not_kept),
		WAY(recursion),
		HELD(callback),
		WAY(after_return),
		WAY(threads),
		WAY(thread_exit),
		HELD(signalled),
		HELD(in_a_storm),
		HELD(forking),
		HELD(spy_forking),
		WAY(own_jump),
		WAY(jump_from_the_spy),
		WAY(jump_under_a_frame),
		WAY(jump_loses_a_frame),
		WAY(jump_within_a_call),
		HELD(catching),
		HELD(catching_plainly),
		HELD(closing),
		WAY(restore),
		HELD(too_much),
		WAY(heap),
		WAY(by_hand_and_wiped),
		HELD(waiting),
	};

	for (size_t i = 0; argc == 2 && i < sizeof(ways) / sizeof(*ways); i++)
		if (!strcmp(argv[1], ways[i].name))
			return printf("%d\n", ways[i].run()) < 0;
	return 2;
}
