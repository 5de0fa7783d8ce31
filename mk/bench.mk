# With ENDPOINT=unix:///path, any running CSI driver is measured against the floor.
BENCH ?= $(if $(ENDPOINT),AgainstTheFloor,.)
# SCALE=N measures only that size of pgbench's tables for BENCH=EachKind, Undo or Standby.

.PHONY: bench
bench: $(BIN) $(if $(ENDPOINT),,bin/restic) ## Measure speed and memory as ratios, on the disk of TMPDIR (root); see docs/performance.md
	$(if $(ENDPOINT),,@scripts/need.sh apt btrfs-progs e2fsprogs fio postgresql rsync xfsprogs)
	PATH=$(CURDIR)/bin:$$PATH RIG_BINARY=$(CURDIR)/$(BIN) RIG_ROOT=$(CURDIR) go test -tags e2e ./test/bench -run '^$$' -bench '$(BENCH)' -benchtime 1x -timeout 90m \
		-args -endpoint '$(ENDPOINT)' $(if $(SCALE),-scale '$(SCALE)') | grep --line-buffered -vE '^(Benchmark.*ns/op|pkg:|goos:|goarch:)'

.PHONY: e2e-scale
e2e-scale: $(BIN) ## Test the memory and the limits of a node with 50,000 volumes
	RIG_BINARY=$(CURDIR)/$(BIN) RIG_ROOT=$(CURDIR) go test -tags e2e -count 1 -timeout 10m -v ./test/scale
