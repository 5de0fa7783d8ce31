# The commit that users run. What works with it must work with every later one.
RELEASED := 2ad71f1
RELEASED_DIR := .cache/released-$(RELEASED)
APIDIFF := golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f

$(RELEASED_DIR)/bin/hostpath-csi:
	@git cat-file -e '$(RELEASED)^{commit}' || { echo 'This needs the commit $(RELEASED): run git fetch --unshallow.' >&2; exit 1; }
	@mkdir -p $(RELEASED_DIR)
	git archive $(RELEASED) | tar -x -C $(RELEASED_DIR)
	go build -C $(RELEASED_DIR) -buildvcs=false -o bin/hostpath-csi ./cmd/hostpath-csi

.cache/bin/apidiff:
	GOBIN=$(CURDIR)/$(@D) go install $(APIDIFF)

.PHONY: apidiff e2e-compat
apidiff: $(RELEASED_DIR)/bin/hostpath-csi .cache/bin/apidiff ## Check that the Go API under pkg/ still serves programs written for the release
	scripts/apidiff.sh $(RELEASED_DIR)

e2e-compat: apidiff ## Test upgrades from the release, a cluster that mixes both, and that nothing of its interface has gone (root)
	@scripts/need.sh apt $(TEST_PACKAGES)
	@$(NEED_HELM)
	RELEASED_DIR=$(CURDIR)/$(RELEASED_DIR) go test -tags e2e -count 1 -timeout 10m ./test/compat
