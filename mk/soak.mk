.PHONY: soak
soak: ## Crash the driver under load: 1,000 kills and 100 power cuts; needs root; SEED=N repeats a run's choices
	@scripts/need.sh apt $(TEST_PACKAGES)
	CI=true go test ./test/reliability -count 1 -parallel 4 -timeout 1h -v -run Storm -kills 1000 -cuts 100 -seed $(or $(SEED),$$RANDOM)
