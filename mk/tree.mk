.PHONY: bench-copy fuzz-archive
bench-copy: ## Time a copy of 50,000 small files against cp -a (needs root)
	go test ./internal/tree -run '^$$' -bench Copy -benchtime 3x

# Without a bound, the fuzzer spends all its time on shortening inputs.
fuzz-archive: ## Fuzz the unpacking of archives for FUZZTIME (default 1m)
	go test ./internal/tree -run '^$$' -fuzz Unpack -fuzztime $(or $(FUZZTIME),1m) -fuzzminimizetime 10x
