# SPDX-License-Identifier: Apache-2.0
# The package memlego-vault: the vault, guarded allocation and dirty-page tracking.
# The guest builds kmod/ and plugin/ itself.
include ../lib/common.mk

RUNTIME := $(call objects,$(addprefix runtime/,call gate given process thread))
DIRTY := $(call objects,$(addprefix dirty/,freeze mappings scan soft tracker))
LIBRARY := $(call objects,message guard/guard guard/segments) $(RUNTIME) $(DIRTY)

all install: $(addprefix $(O)/,libmemlego-vault.so.0 libmemlego-vault.a libmemlego-guard.so \
	memlego-dirty memlego-vault.pc)

# Programs link with -lmemlego, which loads this: see ../lib/stubs.c.
$(O)/libmemlego-vault.so.0: $(LIBRARY)
	$(LINK_LIBRARY) -o $@ $^

$(O)/libmemlego-vault.a: $(LIBRARY)

$(O)/libmemlego-guard.so: $(call objects,message $(addprefix guard/,guard heap preload slots))
	$(LINK) -shared -o $@ $^

# Static, as the daemon is, to run in any guest.
$(O)/memlego-dirty: $(call objects,dirty/command message) $(DIRTY)
	$(LINK) -static -o $@ $^

install:
	$(install-common)
	install -D -t '$(TO)/lib/memlego' $(O)/memlego-dirty
	install -D -m 644 -t '$(TO)/share/memlego/vault-plugin' $(addprefix plugin/,Makefile *.cpp *.h)
