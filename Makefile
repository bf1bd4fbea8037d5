# `make` builds build/memspy and installs nothing. tests/tests.mk has test, demo, bench, soak, fuzz and lint.

PREFIX ?= /usr/local
BUILD ?= build
CFLAGS ?= -O2 -g
OBJCOPY ?= objcopy
PKG_CONFIG ?= pkg-config

LIBRARIES := glib-2.0 libdw libelf jansson libzstd ncursesw libprotobuf-c
WARNINGS := -Wall -Wextra -Wshadow -Wformat=2 -Wundef -Wvla -Wwrite-strings -Wstrict-prototypes \
	-Wmissing-prototypes -Wpointer-arith -Wsign-conversion -Wimplicit-fallthrough $(WERROR)
BASE_FLAGS = -std=gnu23 -mpopcnt -D_GNU_SOURCE -Isrc -I. -isystem $(BUILD)/generated --embed-dir=$(BUILD)
LIBRARY_FLAGS = $(patsubst -I%,-isystem %,$(filter -I%,$(shell $(PKG_CONFIG) --cflags $(LIBRARIES))))
LIBRARY_LIBS = $(shell $(PKG_CONFIG) --libs $(LIBRARIES)) -lZydis -ldeflate -liberty -lm -pthread

# The recorder runs inside the target, so neither CFLAGS nor a distribution's defaults may reach it.
RECORDER_FLAGS := -O2 -ffreestanding -fno-builtin -fPIE -mgeneral-regs-only -fno-stack-protector \
	-fcf-protection=none -fno-asynchronous-unwind-tables -fno-jump-tables -fomit-frame-pointer -U_FORTIFY_SOURCE

RECORDER_SOURCES := $(wildcard src/recorder/*.c)
SOURCES := $(filter-out $(RECORDER_SOURCES),$(wildcard src/*/*.c src/arch/*/*.[cS] ui/*.c))
OBJECTS := $(SOURCES:%=$(BUILD)/%.o) $(BUILD)/generated/profile.pb-c.o
RECORDER_OBJECTS := $(RECORDER_SOURCES:%=$(BUILD)/%.o)

.PHONY: all install uninstall clean
.DELETE_ON_ERROR:

all: $(BUILD)/memspy

$(BUILD)/memspy: $(OBJECTS)
	$(CC) $(CFLAGS) $(SANITIZE) $(LDFLAGS) $^ $(LIBRARY_LIBS) $(LDLIBS) -o $@

$(OBJECTS) $(RECORDER_OBJECTS): | $(BUILD)/compiler.ok

$(BUILD)/compiler.ok:
	@printf '#if __GNUC__ < 16 && __clang_major__ < 22\n#error\n#endif\n' | $(CC) -E - >/dev/null 2>&1 || \
		{ echo "memspy needs GCC 16 or Clang 22, which '$(CC)' is not; name one with make CC=..." >&2; exit 1; }
	@mkdir -p $(@D) && touch $@

$(BUILD)/%.c.o: %.c Makefile
	@mkdir -p $(@D)
	$(CC) $(BASE_FLAGS) $(LIBRARY_FLAGS) $(WARNINGS) $(CPPFLAGS) $(CFLAGS) $(SANITIZE) -MMD -MP -c $< -o $@

$(BUILD)/src/%.S.o: src/%.S Makefile
	@mkdir -p $(@D)
	$(CC) -Isrc -MMD -MP -c $< -o $@

$(BUILD)/src/recorder/%.c.o: src/recorder/%.c Makefile
	@mkdir -p $(@D)
	$(CC) $(BASE_FLAGS) $(WARNINGS) $(RECORDER_FLAGS) -MMD -MP -c $< -o $@

$(BUILD)/recorder.elf: src/recorder/recorder.ld $(RECORDER_OBJECTS)
	$(LD) -T $^ -o $@

$(BUILD)/recorder.bin: $(BUILD)/recorder.elf
	$(OBJCOPY) -O binary -j .text $< $@

$(BUILD)/src/probes/channel.c.o: $(BUILD)/recorder.bin

$(BUILD)/generated/%.pb-c.c $(BUILD)/generated/%.pb-c.h: src/report/%.proto
	@mkdir -p $(@D)
	protoc-c --proto_path=$(<D) --c_out=$(@D) $<

$(BUILD)/generated/%.o: $(BUILD)/generated/%.c
	$(CC) $(LIBRARY_FLAGS) $(CPPFLAGS) $(CFLAGS) -c $< -o $@

$(BUILD)/src/report/pprof.c.o: $(BUILD)/generated/profile.pb-c.h
.SECONDARY: $(BUILD)/generated/profile.pb-c.c

ZSH_FOLDER ?= site-functions
ROOT = $(DESTDIR)$(PREFIX)
PAGES := $(foreach page,$(notdir $(wildcard man/*)),share/man/man$(subst .,,$(suffix $(page)))/$(page))
COMPLETIONS = bash:share/bash-completion/completions/memspy zsh:share/zsh/$(ZSH_FOLDER)/_memspy \
	fish:share/fish/vendor_completions.d/memspy.fish

install: $(BUILD)/memspy
	install -D -m 755 $< "$(ROOT)/bin/memspy"
	for page in $(PAGES); do install -D -m 644 "man/$${page##*/}" "$(ROOT)/$$page" || exit; done
	for item in $(COMPLETIONS); do \
		$< completion "$${item%:*}" | install -D -m 644 /dev/stdin "$(ROOT)/$${item#*:}" || exit; done

uninstall:
	for item in bin/memspy $(PAGES) $(COMPLETIONS); do rm -f "$(ROOT)/$${item#*:}"; done

clean:
	rm -rf $(BUILD)

include packaging/packaging.mk
-include tests/tests.mk
-include $(OBJECTS:.o=.d) $(RECORDER_OBJECTS:.o=.d)
