.PHONY: e2e-postgres
e2e-postgres: $(BIN) ## Test schedules, revert and group snapshots with PostgreSQL under pgbench (root)
	@scripts/need.sh apt e2fsprogs postgresql xfsprogs
	RIG_BINARY=$(CURDIR)/$(BIN) RIG_ROOT=$(CURDIR) go test -tags e2e -count 1 -timeout 10m ./test/postgres
