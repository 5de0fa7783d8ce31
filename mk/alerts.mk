lint-alerts: ## Check and test the Prometheus alert rules
	@command -v promtool >/dev/null || $(MAKE) --no-print-directory .cache/bin/promtool
	promtool check rules deploy/prometheus/alerts.yml
	promtool test rules deploy/prometheus/alerts_test.yml

# Debian's package is unpacked and not installed, since installing it starts a server.
.cache/bin/promtool:
	@command -v apt-get >/dev/null || { echo 'Put promtool, which comes with Prometheus, on PATH.' >&2; exit 1; }
	@mkdir -p $(@D); work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; chmod 755 "$$work"; \
		(cd "$$work"; apt-get -qq download prometheus 2>/dev/null || { apt-get -qq update; apt-get -qq download prometheus; }); \
		dpkg-deb --extract "$$work"/*.deb "$$work/files"; \
		install "$$work/files/usr/bin/promtool" $@
