# The seeded simulator; see docs/simulator.md.

SIM_OBJECTS := $(call objects,test/sim/*.c test/sim/*/*.c) $(CHECKER_OBJECTS)
SIM_WRAPPED := $(shell sed -n 's/.* SIM_WRAPS(\([a-z0-9_]*\));$$/\1/p' test/sim/*.c)
# The simulator comes first, so its clock, threads, memory and acceptor win over those of the library.
SIM_LIBS := -Wl,--allow-multiple-definition $(SIM_WRAPPED:%=-Wl,--wrap=%)

.PHONY: sim
ifeq ($(VARIANT),)
# The release library has no assertions, so the simulator gets an optimised one of its own, in build/sim.
sim:
	@$(MAKE) --no-print-directory VARIANT=sim sim
else
sim: $(BUILD)/test/sim
endif

$(BUILD)/test/sim $(BUILD)/planted/%/sim: private ALL_LIBS += $(SIM_LIBS)
$(BUILD)/test/sim: $(SIM_OBJECTS) $(LIBRARY)
	$(link)

# plant_bugs.py writes bug.c, a changed copy of one file of the library.
$(BUILD)/planted/%/sim: $(BUILD)/planted/%/bug.o $(SIM_OBJECTS) $(LIBRARY)
	$(link)

$(BUILD)/planted/%/bug.o: $(BUILD)/planted/%/bug.c
	$(Q)$(CC) $(ALL_CFLAGS) -iquote lib -w -c -o $@ $<
