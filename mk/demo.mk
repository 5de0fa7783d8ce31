.PHONY: demo
demo: $(BIN) ## Show a volume's life, a crash of the driver and two undone mistakes included; needs no root
	@scripts/demo.sh $(BIN)
