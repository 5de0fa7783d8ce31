VM_DIR := .cache/vm
VM_PACKAGES := ./internal/loop ./internal/fsquota ./pkg/hostvol/quota ./test/storage ./test/undo

.PHONY: e2e-vm
e2e-vm: ## Test project quotas and online ext4 growth on Debian's kernel, under emulation
	@scripts/need.sh apt busybox-static cpio e2fsprogs kmod qemu-system-x86 xfsprogs
	@mkdir -p $(VM_DIR)/share
	go test -c -o $(VM_DIR)/share/ $(VM_PACKAGES)
	go build -tags faults -o $(VM_DIR)/share/ ./cmd/hostpath-csi
	test/vm/boot.sh $(VM_DIR)
