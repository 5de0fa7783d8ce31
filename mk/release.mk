PREFIX ?= /usr/local
ARCHES ?= amd64 arm64

# The binary for the machine that builds it also writes the completion scripts.
.PHONY: install
install: $(BIN) ## Install the binary, the operator's scripts and shell completion under PREFIX (/usr/local), inside DESTDIR
	install -D -m 755 $(BIN) '$(DESTDIR)$(PREFIX)/bin/hostpath-csi'
	install -m 755 deploy/operator/* '$(DESTDIR)$(PREFIX)/bin'
	$(BIN) completion bash | install -D -m 644 /dev/stdin '$(DESTDIR)$(PREFIX)/share/bash-completion/completions/hostpath-csi'
	$(BIN) completion zsh | install -D -m 644 /dev/stdin '$(DESTDIR)$(PREFIX)/share/zsh/site-functions/_hostpath-csi'
	$(BIN) completion fish | install -D -m 644 /dev/stdin '$(DESTDIR)$(PREFIX)/share/fish/vendor_completions.d/hostpath-csi.fish'

DIST ?= dist

.PHONY: dist
dist: ## Build the release archives and their checksums in dist/
	scripts/dist.sh '$(DIST)' '$(VERSION)' '$(STAMP)' $(ARCHES)

# The build also fetches the modules, which the tests, having no network, cannot.
.PHONY: e2e-release
e2e-release: $(BIN) ## Install from a release archive and from a clone, and use the result
	go test -tags e2e -count=1 -timeout 20m ./test/release
