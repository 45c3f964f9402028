/* SPDX-License-Identifier: Apache-2.0 */
/* What code from the vault's compiler plugin calls. Programs depend on all of it. */
#ifndef LIBMEMLEGO_VAULT_ABI_H
#define LIBMEMLEGO_VAULT_ABI_H

#include <stdint.h>

#define VAULT_ABI_VERSION 1

/*
 * The locals of a sensitive function whose addresses it gives away. They lie in one area, in
 * this order and with gaps between them, after one byte each that says "kept by a library".
 */
struct vault_layout {
	uint32_t count;
	struct vault_local {
		uint32_t offset, size, has_pointers;
	} locals[];
};

/* An untrusted call, whose arguments and result lie in a closure. */
struct vault_site {
	uint32_t size;
	uint32_t keeps;
	/* The arguments that point at structures with pointers, and those structures' sizes. */
	uint32_t count;
	struct vault_hint {
		uint32_t offset, size;
	} hints[];
};

#pragma GCC visibility push(default)
/* By each executable and shared object, with the trusted functions whose addresses it takes. */
void __memlego_vault_start(uint32_t version, const uintptr_t *first, const uintptr_t *end);
void __memlego_vault_finish(const uintptr_t *first);

/* A sensitive function's wrapper gives its return address's place to its body, which enters. */
void __memlego_vault_enter(uintptr_t *return_slot, char *area, const struct vault_layout *layout);
void __memlego_vault_leave(uintptr_t *return_slot);

/* Whether a call must go through the gate. The callee is NULL if it is listed as untrusted. */
int __memlego_vault_needed(const void *callee);
void __memlego_vault_call(void (*thunk)(void *), void *closure, const struct vault_site *site);

/* Before setjmp(), and after each of its returns. */
uint64_t __memlego_vault_mark(void);
void __memlego_vault_landed(uint64_t mark);
#pragma GCC visibility pop

#endif
