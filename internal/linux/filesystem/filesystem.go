// Package filesystem knows ext4 and XFS: how to make, recognise, mount and grow them. It is where the
// driver runs their tools.
package filesystem

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

// Type is a kind of filesystem.
type Type struct {
	Name     string
	MinBytes int64

	tools        string // the Debian package
	mkfsArgs     []string
	thickArgs    []string // keep mkfs from punching holes, and the kernel from doing so later
	mountOptions []string
	magicAt      int
	magic        string
}

var types = []Type{{
	Name: "ext4", MinBytes: 8 << 20, tools: "e2fsprogs", magicAt: 1080, magic: "\x53\xef",
	// Small filesystems default to 1 KiB blocks, which would hamper one that grows.
	mkfsArgs:  []string{"-q", "-F", "-b", "4096", "-m", "0", "-O", ext4Features},
	thickArgs: []string{"-E", "nodiscard,lazy_itable_init=0,lazy_journal_init=0"},
	// By default ext4 goes on writing after it has lost metadata, and only the kernel's log tells of that.
	mountOptions: []string{"errors=remount-ro"},
}, {
	Name: "xfs", MinBytes: 300 << 20, tools: "xfsprogs", magic: "XFSB",
	mkfsArgs:     []string{"-q", "-f"},
	thickArgs:    []string{"-K"},
	mountOptions: []string{"nouuid"}, // A copy has its source's UUID.
}}

// Lookup returns the named type.
func Lookup(name string) (Type, error) {
	if i := slices.IndexFunc(types, func(t Type) bool { return t.Name == name }); i >= 0 {
		return types[i], nil
	}
	return Type{}, fmt.Errorf("filesystem %q is not supported: use ext4 or xfs", name)
}

func run(ctx context.Context, tool string, args ...string) error {
	cmd := exec.CommandContext(ctx, tool, args...)
	// Kill the tool if the driver dies, or it would go on writing beside the next driver. Pdeathsig is tied to the
	// parent thread, so that must stay.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := cmd.CombinedOutput()
	if err == nil {
		return nil
	}
	if strings.Contains(strings.ToLower(string(out)), syscall.ENOSPC.Error()) {
		err = syscall.ENOSPC
	}
	return fmt.Errorf("%s: %w: %s", cmd.Args[0], err, oneLine(string(out)))
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// inspected is how much of each end of a device must be zeros for it to count as blank. Every signature
// that blkid knows lies there, and so does the start of any raw data.
const inspected = 4 << 20

// Inspect tells whether a device is blank, and if not, which of the known filesystems it holds, if any.
// A device that cannot be read is never blank.
func Inspect(path string) (blank bool, name string, err error) {
	device, err := os.Open(path)
	if err != nil {
		return false, "", err
	}
	defer func() { _ = device.Close() }()
	size, err := device.Seek(0, io.SeekEnd)
	if err != nil {
		return false, "", err
	}
	head, tail := make([]byte, min(size, inspected)), make([]byte, min(size, inspected))
	if _, err := device.ReadAt(head, 0); err != nil {
		return false, "", err
	}
	if _, err := device.ReadAt(tail, size-int64(len(tail))); err != nil {
		return false, "", err
	}
	for _, t := range types {
		if len(head) > t.magicAt && bytes.HasPrefix(head[t.magicAt:], []byte(t.magic)) {
			return false, t.Name, nil
		}
	}
	return size > 0 && bytes.Count(head, []byte{0})+bytes.Count(tail, []byte{0}) == 2*len(head), "", nil
}
