.PHONY: demo demo-cluster
demo: $(BIN) ## Show a volume's life, a crash of the driver and two undone mistakes included; needs no root
	@scripts/demo.sh $(BIN)

demo-cluster: $(BIN) ## Show a volume with a standby: it is handed over, loses its node and is promoted (root)
	@[ "$$(id -u)" = 0 ] || { echo 'This demo needs root, for loop devices. make demo needs none.' >&2; exit 1; }
	@scripts/need.sh apt e2fsprogs iproute2 xfsprogs
	@scripts/demo-cluster.sh $(BIN)
