// SPDX-License-Identifier: Apache-2.0
/*
 * Holding a process still, with ptrace: its parent would see a SIGSTOP, and it would stay
 * stopped if we were killed. A process cannot trace its own threads, so a helper does it, which
 * shares our memory. When the helper ends, in whatever way, the kernel lets the threads go on.
 */

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "internal.h"

/* A thread in uninterruptible sleep does not stop, and the others wait meanwhile. */
#define TIMEOUT_S 5

static bool has_ended(int tasks, const char *name)
{
	char path[NAME_MAX + 8], text[128] = "", *after_name;
	bool is_gone;
	int fd;

	snprintf(path, sizeof(path), "%s/stat", name);
	fd = openat(tasks, path, O_RDONLY);
	if (fd < 0)
		return errno == ENOENT || errno == ESRCH;
	is_gone = read(fd, text, sizeof(text) - 1) <= 0;
	close(fd);
	after_name = strrchr(text, ')');
	return is_gone || (after_name && strchr("ZX", after_name[2]));
}

static int stop_thread(int tasks, const char *name, pid_t caller, bool *was_running)
{
	pid_t thread = atoi(name);
	unsigned long message;
	siginfo_t info;

	/* That request works only on a thread that we have stopped. */
	if (!thread || thread == caller || !ptrace(PTRACE_GETEVENTMSG, thread, NULL, &message))
		return 0;
	if (ptrace(PTRACE_SEIZE, thread, NULL, NULL))
		return has_ended(tasks, name) ? 0 : EPERM;
	*was_running = true;
	ptrace(PTRACE_INTERRUPT, thread, NULL, NULL);
	/* If it stopped for a signal, collecting that status would lose the signal. */
	return waitid(P_PID, thread, &info, WSTOPPED | WEXITED | WNOWAIT | __WALL) ? errno : 0;
}

static int stop_threads(struct memlego_dirty *dirty, bool *were_running)
{
	int tasks = openat(dirty->directory, "task", O_RDONLY | O_DIRECTORY), error = 0;
	char *list = (char *)dirty->entries;
	ssize_t got = 0;

	if (tasks < 0)
		return ESRCH;
	while (!error && (got = getdents64(tasks, list, sizeof(dirty->entries))) > 0) {
		for (ssize_t at = 0; at < got && !error;) {
			const struct dirent64 *entry = (void *)(list + at);

			error = stop_thread(tasks, entry->d_name, dirty->caller, were_running);
			at += entry->d_reclen;
		}
	}
	close(tasks);
	return got < 0 ? ESRCH : error;
}

static int helper_main(void *argument)
{
	struct memlego_dirty *dirty = argument;
	bool were_running = true;
	sigset_t alarm_only;
	int error = 0;

	signal(SIGALRM, SIG_DFL);
	sigemptyset(&alarm_only);
	sigaddset(&alarm_only, SIGALRM);
	sigprocmask(SIG_UNBLOCK, &alarm_only, NULL);
	alarm(TIMEOUT_S);
	/* Until it is stopped, a thread may start another. */
	while (were_running && !error) {
		were_running = false;
		error = stop_threads(dirty, &were_running);
	}
	alarm(0);
	return error ?: dirty_soft(dirty);
}

static int run_helper(struct memlego_dirty *dirty)
{
	char *stack = dirty->helper_stack + sizeof(dirty->helper_stack);
	/* With no signal at its end, the program's own wait() never sees it. */
	pid_t helper = clone(helper_main, stack, CLONE_VM | CLONE_VFORK, dirty);
	int status;

	if (helper < 0 || waitpid(helper, &status, __WCLONE) < 0)
		return errno;
	return WIFEXITED(status) ? WEXITSTATUS(status) : ETIMEDOUT;
}

int dirty_soft_frozen(struct memlego_dirty *dirty)
{
	sigset_t all, before;
	int error, cancellation;

	dirty->caller = gettid();
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	error = run_helper(dirty);
	/* Yama lets a child trace its parent only if that has said so. */
	if (error == EPERM && dirty->pid == getpid() && !prctl(PR_SET_PTRACER, dirty->pid)) {
		error = run_helper(dirty);
		prctl(PR_SET_PTRACER, 0);
	}
	pthread_setcancelstate(cancellation, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error;
}
