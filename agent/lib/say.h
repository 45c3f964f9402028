/* SPDX-License-Identifier: Apache-2.0 */
/* Lines for standard error, from where the heap and stdio cannot be used. */
#ifndef LIBMEMLEGO_SAY_H
#define LIBMEMLEGO_SAY_H

#pragma GCC visibility push(hidden)

__attribute__((format(printf, 1, 2))) void memlego_say(const char *format, ...);
/* Says it and exits with EX_SOFTWARE, leaving no core dump that could hold a secret. */
__attribute__((format(printf, 1, 2), noreturn)) void memlego_stop(const char *format, ...);

#pragma GCC visibility pop

#endif
