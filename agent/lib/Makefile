# SPDX-License-Identifier: Apache-2.0
# libmemlego: segments and channels.
include common.mk

LIBRARY := $(call objects,channel message segment)

all install: $(addprefix $(O)/,libmemlego.so.0 libmemlego.a memlego.pc)

$(O)/libmemlego.so.0: $(LIBRARY) $(call objects,stubs)
	$(LINK_LIBRARY) -Wl,--auxiliary=libmemlego-vault.so.0 -o $@ $^

$(O)/libmemlego.a: $(LIBRARY)

install:
	$(install-common)
	ln -sf libmemlego.so.0 '$(TO)/lib/libmemlego.so'
	install -D -m 644 -t '$(TO)/include' memlego.h
