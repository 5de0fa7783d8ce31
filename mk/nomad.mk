.PHONY: nomad-tools e2e-nomad bench-nomad

nomad-tools:
	@scripts/need.sh conda nomad=$(NOMAD_VERSION)
	@scripts/need.sh apt btrfs-progs busybox-static docker.io e2fsprogs iproute2 jq xfsprogs

e2e-nomad: $(BIN) image-archive nomad-tools ## Test the files in deploy/nomad on real Nomad clusters (root)
	go test -tags e2e -count 1 -parallel 8 -timeout 20m -v ./test/nomad

bench-nomad: $(BIN) nomad-tools ## Time creates through Nomad, beside its own host volumes (root)
	go test -tags e2e -run '^$$' -bench . -benchtime 200x ./test/nomad
