.PHONY: bench-forward fuzz-peers
bench-forward: ## Time a create forwarded to a peer against a local one
	go test ./test/cluster -run '^$$' -bench Create -benchtime 1000x

fuzz-peers: ## Fuzz the peers file and the frames of a copy, each for FUZZTIME (default 1m)
	go test ./internal/cluster/discovery -run '^$$' -fuzz PeersFile -fuzztime $(or $(FUZZTIME),1m) -fuzzminimizetime 10x
	go test ./internal/cluster -run '^$$' -fuzz AlteredFrame -fuzztime $(or $(FUZZTIME),1m) -fuzzminimizetime 10x
