.PHONY: demo
demo: $(BIN) ## Show a volume's life, a crash of the driver included; needs no root
	@scripts/demo.sh $(BIN)
