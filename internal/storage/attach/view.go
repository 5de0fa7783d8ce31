package attach

import (
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// View mounts an image through a read-only device, so the kernel cannot write to it.
func (a *Attacher) View(s volume.Storage, wasFrozen bool, fn func(root string) error) error {
	kind, err := filesystem.Lookup(s.Filesystem)
	if err != nil {
		return err
	}
	device, err := loop.Attach(s.Path, loop.Options{ReadOnly: true, AutoClear: true, SectorBytes: s.SectorBytes})
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	return a.withPrivateDir(func(dir string) error {
		if err := kind.MountReadOnly(device.Path, dir, wasFrozen); err != nil {
			return fmt.Errorf("%w: %w", volume.ErrNotClean, err)
		}
		return fn(dir)
	})
}
