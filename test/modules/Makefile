# Libraries that tests and benchmarks load into throwaway servers.
MODULES = bare_wrapper chores custom_scan fake_system meddler odd_waits normalizer old_library outsider sleepy
PG_CPPFLAGS = -I../../src
override with_llvm = no

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

fake_system$(DLSUFFIX): LDFLAGS_SL += -Wl,--no-as-needed -ldl
normalizer.o: $(wildcard ../../src/statement/*.[ch])
