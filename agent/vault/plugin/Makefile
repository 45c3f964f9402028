# SPDX-License-Identifier: Apache-2.0
# Builds $(O)/memlego-vault.so, for clang's -fpass-plugin. It needs clang-14 and llvm-14-dev.
O ?= .
LLVM_CONFIG ?= llvm-config-14
CXX := $(shell $(LLVM_CONFIG) --bindir)/clang++
CXXFLAGS ?= -O1
STRICT := -Wall -Wextra -Werror
LLVM := $(subst -I,-isystem ,$(shell $(LLVM_CONFIG) --cxxflags)) -std=c++17
OBJECTS := $(patsubst %.cpp,$(O)/%.o,$(wildcard *.cpp))

ifeq ($(filter 14.%,$(shell $(LLVM_CONFIG) --version)),)
$(error the plugin is for LLVM 14: install clang-14 and llvm-14-dev, or set LLVM_CONFIG)
endif

$(O)/memlego-vault.so: $(OBJECTS)
	$(CXX) -shared -o $@ $^

$(O)/%.o: %.cpp $(wildcard *.h)
	$(CXX) $(LLVM) $(CXXFLAGS) $(STRICT) -fPIC -c -o $@ $<
