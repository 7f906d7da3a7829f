# The libFuzzer targets; test/fuzz/run.sh builds and runs them.

.PHONY: fuzzers
ifeq ($(filter fuzz fuzz-coverage,$(VARIANT)),)
fuzzers:
	@$(MAKE) --no-print-directory VARIANT=fuzz fuzzers
else
FUZZ_MAINS := $(wildcard test/fuzz/fuzz_*.c)
FUZZ_SUPPORT := $(call objects,$(filter-out $(FUZZ_MAINS),$(wildcard test/fuzz/*.c)))
FUZZERS := $(patsubst test/fuzz/%.c,$(BUILD)/test/%,$(FUZZ_MAINS))

fuzzers: $(FUZZERS)

# Only the product's branches guide the search.
$(BUILD)/obj/test/fuzz/%.o: CODEGEN += -fno-sanitize=fuzzer-no-link

# Whatever the harness defines with REPLACE takes the place of the real thing. That is a link of its own, so that
# libFuzzer and the sanitizers keep the real calls.
$(FUZZERS:=.o): $(BUILD)/test/%.o: $(BUILD)/obj/test/fuzz/%.o $(FUZZ_SUPPORT) $(LIBRARY)
	@mkdir -p $(@D)
	$(Q)$(LD) -r -o $@ $$(nm $(filter %.o,$^) | sed -n 's/.* [A-TV-Z] __wrap_/--wrap=/p') $^

$(FUZZERS): $(CHECKER_OBJECTS)
$(FUZZERS): %: %.o
	$(link) -fsanitize=fuzzer
endif
