RESTIC_VERSION := v0.18.1

# The image gets this restic. Like the driver, it is built for the architecture in GOARCH, from a module whose checksum Go verifies.
.PHONY: bin/restic backup-tools e2e-backup
bin/restic:
	@go mod download github.com/restic/restic@$(RESTIC_VERSION)
	go build -C "$$(go list -m -f '{{.Dir}}' github.com/restic/restic@$(RESTIC_VERSION))" -tags disable_grpc_modules -ldflags '-s -w' \
		-o $(CURDIR)/$@ ./cmd/restic

backup-tools: bin/restic
	@scripts/need.sh apt $(TEST_PACKAGES) openssh-client
	@scripts/need.sh conda rclone

e2e-backup: backup-tools ## Test backups with restic, in a directory and on S3 and SFTP servers (root)
	PATH=$(CURDIR)/bin:$$PATH go test -tags e2e -count 1 -timeout 15m ./test/backup
