.PHONY: soak soak-node soak-homes
soak: soak-node soak-homes ## Run both soaks; needs root; SEED=N repeats a run's choices

soak-node: ## Crash one driver under load: 1,000 kills and 100 power cuts
	@scripts/need.sh apt $(TEST_PACKAGES)
	CI=true go test ./test/reliability -count 1 -parallel 4 -timeout 1h -v -run Storm -kills 1000 -cuts 100 -seed $(or $(SEED),$$RANDOM)

soak-homes: ## Explore the ownership protocol further, and hit three drivers with 1,000 faults while volumes move
	@scripts/need.sh apt $(TEST_PACKAGES)
	go test ./internal/replication/ownership -count 1 -timeout 1h -v -run EveryWorld -deep
	CI=true go test ./test/storm -count 1 -timeout 1h -v -run Storm -faults 1000 -seed $(or $(SEED),$$RANDOM)
