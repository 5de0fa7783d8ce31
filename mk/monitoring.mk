lint-alerts: ## Check and test the Prometheus alert rules
	@command -v promtool >/dev/null || $(MAKE) --no-print-directory .cache/bin/promtool
	promtool check rules deploy/prometheus/alerts.yml
	promtool test rules deploy/prometheus/alerts_test.yml

.PHONY: e2e-monitoring
e2e-monitoring: bin/restic ## Run the dashboard's queries on a real Prometheus that scrapes two drivers (root)
	@scripts/need.sh apt $(TEST_PACKAGES)
	@command -v prometheus >/dev/null || $(MAKE) --no-print-directory .cache/bin/prometheus
	PATH=$(CURDIR)/bin:$$PATH go test -tags e2e -count 1 -timeout 5m ./test/monitoring

# Debian's package is unpacked and not installed, since installing it starts a server.
.cache/bin/promtool .cache/bin/prometheus:
	@command -v apt-get >/dev/null || { echo 'Put $(@F), which comes with Prometheus, on PATH.' >&2; exit 1; }
	@mkdir -p $(@D); work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; chmod 755 "$$work"; \
		(cd "$$work"; apt-get -qq download prometheus 2>/dev/null || { apt-get -qq update; apt-get -qq download prometheus; }); \
		dpkg-deb --extract "$$work"/*.deb "$$work/files"; \
		install "$$work/files/usr/bin/$(@F)" $@
