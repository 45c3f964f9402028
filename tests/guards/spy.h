/* SPDX-License-Identifier: Apache-2.0 */
/* A library that looks for its caller's secret. It is built without the plugin. */
#include <setjmp.h>
#include <stddef.h>

#define SECRET_BYTES 32

struct stream {
	const char *in;
	char *out;
};

struct big {
	long values[5];
};

/* Worked out a byte at a time, so that looking for a secret leaves no copy of it. */
static inline unsigned char secret_byte(int index)
{
	return 0x80 | (index * index * 7 + index * 29 + 3);
}

/* How many pieces of the secret are on this thread's stack, live or dead, or in its registers. */
int spy_look(void);
int spy_look_in(const void *start, size_t size);
int spy_compare(const void *a, const void *b);
extern int spy_seen_comparing;
int spy_copy(struct stream *stream);
int spy_format(char *out, const char *format, ...);
struct big spy_reverse(struct big big, double factor);
void spy_keep(char *buffer);
void spy_note(char *buffer);
int spy_fill(void);
int spy_call(int (*function)(void));
int spy_raise(int number);
/* Asks the kernel to restore. Returns the errno of its refusal, or zero. */
int spy_restore(void);
int spy_fork(void);
void spy_jump(jmp_buf *to);
int spy_catch(int (*function)(void));
void spy_throw(void);
void spy_exit_thread(void);
/* Says so, and then waits for a line. */
int spy_wait(void);
/* For code that has no gates to call. */
int plain_catch(int (*function)(void));
void plain_throw(void);
