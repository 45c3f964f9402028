/* SPDX-License-Identifier: Apache-2.0 */
#ifndef LIBMEMLEGO_PAGE_H
#define LIBMEMLEGO_PAGE_H

#include <stdint.h>

/* Guests are x86-64. */
#define PAGE ((uintptr_t)4096)

static inline uintptr_t page_down(uintptr_t address)
{
	return address & ~(PAGE - 1);
}

static inline uintptr_t page_up(uintptr_t address)
{
	return page_down(address + PAGE - 1);
}

#endif
