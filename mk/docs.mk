.PHONY: docs
docs: ## Regenerate docs/cli.md from the code
	go test ./internal/cli -run TestReference -update
