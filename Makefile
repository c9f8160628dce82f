EXTENSION = pg_tsc_instr

# The build may be in another directory: make -f path/to/Makefile.
SOURCE := $(patsubst %/,%,$(dir $(lastword $(MAKEFILE_LIST))))
sources = $(patsubst $(SOURCE)/%,%,$(wildcard $(addprefix $(SOURCE)/,$(1))))

EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(SOURCE)/$(EXTENSION).control)

PG_CONFIG ?= pg_config

# These set themselves up, so they must work before PostgreSQL is installed.
SCRIPTED = demo test test-arm64 bench check-core lint dist deb rpm image

ifneq ($(filter-out $(SCRIPTED),$(or $(MAKECMDGOALS),all)),)

PG_MAJOR := $(shell $(PG_CONFIG) --version 2>/dev/null | sed 's/^[^0-9]*\([0-9]*\).*/\1/')
ifeq ($(PG_MAJOR),)
$(error $(PG_CONFIG) was not found. Install PostgreSQL's development files, or set PG_CONFIG)
else ifeq ($(filter $(PG_MAJOR),14 15 16 17 18 19),)
$(error $(EXTENSION) needs PostgreSQL 14 to 19, and $(PG_CONFIG) is for $(PG_MAJOR). Set PG_CONFIG to another)
endif

MODULE_big = $(EXTENSION)
OBJS = $(patsubst %.c,%.o,$(call sources,src/*.c src/*/*.c))
DATA = $(call sources,sql/$(EXTENSION)--*.sql)
REGRESS = install explain arguments
PG_CPPFLAGS = -I$(SOURCE)/src -DEXTENSION_VERSION='"$(EXTVERSION)"'
PG_CFLAGS = -fvisibility=hidden
SHLIB_LINK = $(if $(filter linux,$(PORTNAME)),-lrt) -pthread -lm

# JIT must not inline our functions: they refer to hidden symbols.
override with_llvm = no

PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

# A short query passes through a dozen small files, so inlining across them pays. Only GCC takes these flags.
LTO = -flto -flto-partition=one
ifeq ($(shell $(CC) $(LTO) -Werror -shared -x c /dev/null -o /dev/null 2>/dev/null && echo works),works)
override CFLAGS += $(LTO)
endif

# Look there for sources only. PGXS's VPATH would also find the objects of a build in the source tree.
override srcdir := $(SOURCE)
override VPATH :=
vpath %.c $(SOURCE)
vpath %.h $(SOURCE)
vpath %.control $(SOURCE)

OBJ_DIRS = $(sort $(dir $(OBJS)))
$(OBJS): $(call sources,src/*.h src/*/*.h) $(EXTENSION).control | $(OBJ_DIRS)
$(OBJ_DIRS):
	$(MKDIR_P) $@

endif

.PHONY: $(SCRIPTED)
$(SCRIPTED):
	@$(SOURCE)/scripts/$@ $(ARGS)
