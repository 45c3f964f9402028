/* SPDX-License-Identifier: Apache-2.0 */
/* Reporting errors, from where the heap and stdio cannot be used. */
#ifndef LIBMEMLEGO_MESSAGE_H
#define LIBMEMLEGO_MESSAGE_H

#include <errno.h>
#include <sysexits.h>
#include <unistd.h>

#define fail(error, result) (errno = (error), (result))

/* Writes a line to standard error. */
__attribute__((format(printf, 1, 2))) void memlego_warn(const char *format, ...);
/* It does not abort, as a core dump could hold a secret. */
#define memlego_fatal(...) (memlego_warn(__VA_ARGS__), _exit(EX_SOFTWARE))

#endif
