FUZZTIME ?= 20s

# Go fuzzes one target at a time. Without a bound, it spends most of that time on shortening inputs.
.PHONY: fuzz
fuzz: ## Run each fuzz target for FUZZTIME (20s)
	@grep -roE --include '*_test.go' '^func Fuzz\w*' internal pkg | while IFS=': ' read -r file _ name; do \
		echo "$$name"; \
		go test "./$$(dirname "$$file")" -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 10x | tail -n 3; \
	done
