# `make test` runs everything; `make check-attach ONLY='*signal*'` runs some cases of one group.

UNIT_GROUPS := $(basename $(notdir $(wildcard tests/unit/*.c)))
PROCESS_GROUPS := $(basename $(notdir $(wildcard tests/process/*.c)))
FUZZERS := $(basename $(notdir $(wildcard tests/fuzz/*.c)))
CHECKS := $(addprefix check-,$(PROCESS_GROUPS) $(UNIT_GROUPS))
JOBS := $(shell nproc)
FUZZ_LIMIT ?= -max_total_time=120

.PHONY: test check demo bench soak fuzz run-fuzzers lint tidy $(CHECKS)

# The driving programs are the same whichever memspy they drive.
DRIVERS ?= $(BUILD)/tests
SANITIZED := BUILD=$(BUILD)/sanitized DRIVERS=$(DRIVERS) STRIDE=7 ROUNDS=5 \
	SANITIZE='-fsanitize=address,undefined -fno-sanitize-recover=all'
FUZZING := BUILD=$(BUILD)/fuzzing CC=clang-22 SANITIZE='-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all'
SUBMAKE = $(MAKE) --no-print-directory -j$(JOBS) --output-sync=target

test:
	@tests/packages.sh test
	@tests/tools.sh $(DRIVERS)/tools
	@for release in bullseye trixie; do tests/other_glibc.sh $(DRIVERS)/tools $$release || echo "cannot fetch the glibc of $$release" >&2; done
	$(SUBMAKE) check
	$(SUBMAKE) check $(SANITIZED)
	$(SUBMAKE) run-fuzzers $(FUZZING) FUZZ_LIMIT='-runs=20000 -seed=1'

check: $(CHECKS)

demo:
	@tests/packages.sh demo
	@$(SUBMAKE) -s all
	$(BUILD)/memspy run -o $(BUILD)/demo.memspy sqlite3 :memory: '.read tests/bench/workloads/index.sql'
	$(BUILD)/memspy report --by peak --top 1 $(BUILD)/demo.memspy | sed '/^ARENA/,$$d'

bench:
	@tests/packages.sh bench
	@$(SUBMAKE) -s all
	python3 -B tests/bench/bench.py $(BUILD)/memspy $(ONLY)

soak:
	@tests/packages.sh test
	$(SUBMAKE) check-torment check-programs ROUNDS=500 VISITS=50

fuzz:
	@tests/packages.sh fuzz
	$(SUBMAKE) run-fuzzers $(FUZZING)

TEST_FLAGS = $(BASE_FLAGS) -Itests $(LIBRARY_FLAGS)
TEST_SUPPORT := $(wildcard tests/support/*.[ch])
TESTED_OBJECTS := $(filter-out %/main.c.o,$(OBJECTS))
# Set ONLY to a pattern to choose cases. A saboteur is preloaded into memspy, ahead of the sanitizer's runtime.
TEST_ENVIRONMENT = MEMSPY='$(abspath $(BUILD)/memspy)' TEST_SOURCES='$(abspath tests)' \
	TEST_PROGRAMS='$(abspath $(DRIVERS)/programs)' TEST_TOOLS='$(abspath $(DRIVERS)/tools)' G_SLICE=always-malloc \
	ASAN_OPTIONS=verify_asan_link_order=0:exitcode=99 UBSAN_OPTIONS=print_stacktrace=1:exitcode=99

$(DRIVERS)/process/%: tests/process/%.c $(TEST_SUPPORT)
	@mkdir -p $(@D)
	$(CC) $(TEST_FLAGS) $(WARNINGS) $(CFLAGS) $(filter %.c,$^) $(LIBRARY_LIBS) -lcmocka -lunwind-ptrace -lunwind-generic -o $@

$(BUILD)/unit/%: tests/unit/%.c $(TEST_SUPPORT) $(TESTED_OBJECTS)
	@mkdir -p $(@D)
	$(CC) $(TEST_FLAGS) $(WARNINGS) $(CFLAGS) $(SANITIZE) $(filter %.c %.o,$^) $(LIBRARY_LIBS) -lcmocka -o $@

$(addprefix check-,$(PROCESS_GROUPS)): check-%: $(DRIVERS)/process/% $(BUILD)/memspy
	@$(TEST_ENVIRONMENT) $< 2>&1

$(addprefix check-,$(UNIT_GROUPS)): check-%: $(BUILD)/unit/%
	@$(TEST_ENVIRONMENT) $< 2>&1

$(BUILD)/fuzz/%: tests/fuzz/%.c $(TESTED_OBJECTS)
	@mkdir -p $(@D)
	$(CC) $(TEST_FLAGS) $(WARNINGS) $(CFLAGS) $(SANITIZE) -fsanitize=fuzzer $^ $(LIBRARY_LIBS) -o $@

run-fuzzers: $(addprefix run-fuzzer-,$(FUZZERS))
.SECONDARY: $(addprefix $(BUILD)/fuzz/,$(FUZZERS))

run-fuzzer-%: $(BUILD)/fuzz/%
	@mkdir -p $<.corpus
	@case $* in \
	recording) for file in tests/recordings/*.memspy; do \
		cp $$file $<.corpus; zstd -dc $$file >$<.corpus/$$(basename $$file).inside; done ;; \
	perf_map) printf '0 10 first\n0x8 0x100 second one\n' >$<.corpus/seed ;; \
	esac
	@G_SLICE=always-malloc $< $(FUZZ_LIMIT) -timeout=20 -artifact_prefix=$<. $<.corpus >$<.log 2>&1 || { tail -40 $<.log; exit 1; }
	@echo "fuzzer $*: $$(tail -1 $<.log)"

FORMATTED := $(shell find src ui packaging tests -name node_modules -prune -o \( -name '*.[ch]' -o -name '*.cpp' \) -print)
TIDIED := $(filter-out %.h,$(FORMATTED))

lint:
	@tests/packages.sh lint
	clang-format-22 --dry-run --Werror $(FORMATTED)
	mandoc -T lint -W style man/*
	npm ci --prefix tests
	for script in src/report/web/*.js; do \
		tests/node_modules/.bin/tsc --allowJs --checkJs --noEmit --strict --target es2025 $$script || exit; done
	$(SUBMAKE) -s all BUILD=$(BUILD)/strict WERROR=-Werror
	$(SUBMAKE) -s all BUILD=$(BUILD)/strict-clang WERROR=-Werror CC=clang-22
	$(SUBMAKE) -s -k tidy

tidy: $(TIDIED:%=$(BUILD)/tidy/%.ok)

$(BUILD)/tidy/%.ok: % $(BUILD)/generated/profile.pb-c.h $(BUILD)/recorder.bin $(filter %.h,$(FORMATTED)) $(shell find . -name .clang-tidy -not -path './$(BUILD)/*')
	@mkdir -p $(@D)
	clang-tidy-22 --quiet $< -- $(if $(filter %.cpp,$<),-std=c++23,$(TEST_FLAGS)) -Itests/corpus >$@.log 2>&1 || \
		{ cat $@.log; exit 1; }
	@touch $@
