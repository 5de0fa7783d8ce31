RESTIC := github.com/restic/restic@v0.18.1
RESTIC_SOURCE = "$$(go list -m -f '{{.Dir}}' $(RESTIC))"
RESTIC_TAGS := disable_grpc_modules

# The image and the archives get this restic. Like the driver, it is built for the architecture in GOARCH, from a module whose checksum Go verifies.
.PHONY: bin/restic backup-tools e2e-backup
bin/restic:
	@go mod download $(RESTIC)
	go build -C $(RESTIC_SOURCE) -trimpath -tags $(RESTIC_TAGS) -ldflags '-s -w' -o $(CURDIR)/$@ ./cmd/restic

backup-tools: bin/restic
	@scripts/need.sh apt $(TEST_PACKAGES) openssh-client
	@scripts/need.sh conda rclone

e2e-backup: backup-tools ## Test backups with restic, in a directory and on S3 and SFTP servers (root)
	PATH=$(CURDIR)/bin:$$PATH go test -tags e2e -count 1 -timeout 15m ./test/backup
	PATH=$(CURDIR)/bin:$$PATH go test -tags e2e -count 1 -run Backup ./test/tenants

.PHONY: drill-slow-link
drill-slow-link: backup-tools ## Back up 200 MiB over a failing link of 4 Mbit/s, through a restart (root, 9 minutes)
	PATH=$(CURDIR)/bin:$$PATH go test -tags e2e -count 1 -timeout 30m -v ./test/backup -run TestAFirstBackupEndsOverASlowLink -args -full-slow-link
