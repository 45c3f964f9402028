/* SPDX-License-Identifier: Apache-2.0 */
/* What a brick is, and all that the daemon provides for one. */
#ifndef GUESTD_CORE_H
#define GUESTD_CORE_H

#include <poll.h>
#include <sys/param.h>
#include <time.h>

#include "frame.h"

#define STATUS_BYTES 4096

/* What 'memlego-guest status' prints, in both of its forms. */
struct status {
	bool has_terms;
	char text[STATUS_BYTES], json[STATUS_BYTES];
};

struct brick_status {
	bool is_offered;
	const char *inactive_reason;	/* NULL if it works */
};

/* None of these may block, and all but status are optional. A list of bricks ends with NULL. */
struct brick {
	const char *name;
	void (*start)(void);
	/* It sees every message, and returns whether it took it. New terms are in guest.terms. */
	bool (*receive)(const struct message *message);
	/* Each time that the daemon wakes: do what is due, report, and say when to wake next. */
	void (*run)(void);
	/* Add its lines to the text, and its fields to the JSON, each followed by ", ". */
	struct brick_status (*status)(struct status *status);
};

/* events.c. A request to wake holds for the next wait only. */
void wake_at(int64_t at_ms);
/* Sets *@flag, unless that is NULL, if @fd has had one of @events. @fd may be -1. */
void wake_on(int fd, short events, bool *flag);
void wait_for_events(void);

/* channel.c. When one kind of report is sent: soon after a change, and ever more rarely without. */
struct report_timer {
	int64_t gap_ms, sent_at_ms, heartbeat_ms;
	bool has_changed;
	unsigned int epoch;
};

/* A report in which only counters have moved waits this long. */
#define COUNTERS_GAP_MS 1000

/* If so, the caller sends it. It asks to be woken for the next. */
bool report_is_due(struct report_timer *timer, bool has_changed);
/* None of these blocks. An unplugged port is closed, and channel_watch() opens it again. */
void channel_watch(void);
void channel_receive(const struct brick *const *bricks);
void channel_send(enum memlego_type type, const void *payload, size_t length);
/* As open(), for the virtio-serial port of that name. */
int port_open(const char *name, int flags);
/* Forget what has been read from the port but not yet received, and have every report sent. */
void channel_reset(void);

/* status.c */
void status_listen(void);
void status_watch(void);
void status_answer(const struct brick *const *bricks);
__attribute__((format(printf, 2, 3)))
void status_add(char to[STATUS_BYTES], const char *format, ...);
/* Continues a brick's line with the most that its flavor allows, unless that is nothing. */
void status_add_ceiling(struct status *status, const char *brick, uint32_t most_mb);
/* The command: asks the daemon that is running, and prints its answer. */
void status_show(bool as_json);

/* module.c */
#define CONTROL_PATH "/dev/" MEMLEGO_CONTROL_NAME
#define MODULE_MISSING "memlego.ko is not loaded, or too old: see 'journalctl -u memlego-module'"

/* Unless it is loaded. Returns an errno that explains a failure, or zero if there is none to give. */
int module_load(unsigned int window_mb);
/* As ioctl(). A module that is too old for @request gives ENOTTY. */
int module_ioctl(unsigned long request, void *argument);

/* child_job.c */
struct outcome {
	int status;		/* as the brick reports it */
	int error;
};

struct child_job {
	int fd;			/* polls readable when the child ends; -1 if there is none */
	pid_t pid;
	struct outcome outcome;	/* of the last one */
	int64_t retry_at_ms;
	int64_t retry_gap_ms;	/* zero unless the last one failed */
};

bool child_job_may_start(const struct child_job *job);
void child_job_start(struct child_job *job, struct outcome (*run)(const void *), const void *argument);
/* Returns whether a child has ended. One that was killed has the status @if_killed. */
bool child_job_collect(struct child_job *job, int if_killed);
/* After each failure in a row, the next try waits longer. */
void child_job_back_off(struct child_job *job, bool failed);

/* system.c */
int64_t clock_ms(clockid_t clock);

static inline int64_t now_ms(void)
{
	return clock_ms(CLOCK_MONOTONIC);
}

/* The start of a file, as a string. Returns false if it is missing or empty. */
__attribute__((format(printf, 3, 4)))
bool read_setting(char *text, size_t size, const char *path_format, ...);
/* For sysfs and its like. Returns false, with errno set, if the kernel refuses. */
bool write_setting(const char *path, const char *value);
/* Start a detached thread with a stack small enough to lock in RAM. */
bool start_thread(void *(*run)(void *argument), void *argument);
void set_thread_niceness(int niceness);

/* memstat.c */
#define PAGES_PER_MB	256
#define MAX_ZONES	64

/* All in pages. The last three only ever rise. */
struct memory {
	int64_t free, available, anon, file;
	int64_t swap_free;
	int64_t swapped;	/* in swap, and not in RAM as well */
	int64_t ballooned;
	int64_t swap_ins, swap_outs, file_refaults;
};

/* Open for good, so that a reading needs no memory. One for each thread. */
struct memstat {
	int meminfo, vmstat;
};

/* Usable pages. The kernel cannot put its own data in movable zones. */
struct zone_sizes {
	int64_t movable, kernel;
	int64_t movable_free;
	int64_t kernel_room;	/* what is free in those, or page cache */
	int64_t kernel_held;	/* what is in those, but neither room nor programs' memory */
};

struct zones {
	int count;
	struct {
		uint64_t first, pages;
	} spans[MAX_ZONES];
	struct zone_sizes sizes;
};

void memstat_open(struct memstat *memstat);
struct memory memstat_read(const struct memstat *memstat);
/* How long some task has waited for memory since boot, by @fd of /proc/pressure/memory. */
int64_t stalls_read_us(int fd);
/* How long a CPU has been idle since boot, on average, by @fd of /proc/uptime. */
int64_t idle_read_ms(int fd);
void zones_read(struct zones *zones);

struct reading {
	int64_t at_ms;
	struct memory memory;
	struct zone_sizes zones;	/* zero unless it can burst */
	int64_t size;			/* pages of RAM, less the balloon, plus burst */
	int64_t prefetched;
	int64_t stalled_us, idle_ms;
};

/* All that bricks learn from one another. Each field has one writer. */
extern struct guest {
	struct memlego_terms terms;	/* zero until the host has sent some */
	uint64_t readings;		/* rises whenever the next three are renewed */
	struct reading now;
	struct memlego_pressure pressure;
	bool is_faulting;		/* its programs wait for pages in earnest */
	bool can_burst;			/* RAM that is plugged comes online */
	bool bursts_for_kernel;		/* and in a zone that the kernel can use */
	int64_t own_kernel_pages;	/* its kernel zones without burst; zero until they have had some */
	_Atomic int64_t prefetched;	/* pages swapped in ahead of their faults, so far */
} guest;

#endif
