# The commit that users run, which writes format 2. What its user docs show must work with every later one.
RELEASED := cb90c96
RELEASED_DIR := .cache/released-$(RELEASED)
# The release before that, whose stored data must still open.
FORMAT1_DIR := .cache/released-2ad71f1

.cache/released-%/bin/hostpath-csi:
	@git cat-file -e '$*^{commit}' || { echo 'This needs the commit $*: run git fetch --unshallow.' >&2; exit 1; }
	@mkdir -p .cache/released-$*
	git archive $* | tar -x -C .cache/released-$*
	go build -C .cache/released-$* -buildvcs=false -o bin/hostpath-csi ./cmd/hostpath-csi

.PHONY: e2e-compat
e2e-compat: $(RELEASED_DIR)/bin/hostpath-csi $(FORMAT1_DIR)/bin/hostpath-csi bin/restic ## Test upgrades from both releases, and that nothing of the interface has gone (root)
	@scripts/need.sh apt $(TEST_PACKAGES)
	@$(NEED_HELM)
	PATH=$(CURDIR)/bin:$$PATH RELEASED_DIR=$(CURDIR)/$(RELEASED_DIR) FORMAT1_DIR=$(CURDIR)/$(FORMAT1_DIR) \
		go test -tags e2e -count 1 -timeout 15m ./test/compat
