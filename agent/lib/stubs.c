// SPDX-License-Identifier: Apache-2.0
/*
 * The functions that come with the package memlego-vault. With these, -lmemlego links any program.
 * libmemlego.so is an auxiliary filter: if that package's library is there, its functions win.
 */

#include <errno.h>

#include "message.h"

static void missing(void)
{
	memlego_fatal("%s needs the package memlego-vault: run 'sudo memlego-guest vault install'",
		      program_invocation_short_name);
}

__attribute__((alias("missing"), visibility("default")))
void memlego_guard_check(void),
     memlego_dirty_open(void), memlego_dirty_collect(void), memlego_dirty_close(void),
     memlego_vault_register(void), memlego_vault_unregister(void),
     memlego_vault_call(void), memlego_vault_wipe(void),
     __memlego_vault_start(void), __memlego_vault_finish(void),
     __memlego_vault_enter(void), __memlego_vault_leave(void),
     __memlego_vault_needed(void), __memlego_vault_call(void),
     __memlego_vault_mark(void), __memlego_vault_landed(void);
