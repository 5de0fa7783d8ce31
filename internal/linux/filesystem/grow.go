package filesystem

import (
	"errors"
	"fmt"
	"os"

	mount "k8s.io/mount-utils"
	kexec "k8s.io/utils/exec"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

// GrowMounted grows a mounted filesystem to the size of its device.
func (t Type) GrowMounted(device, dir string) error {
	// An earlier growth may have been interrupted before its superblock was written.
	if err := t.writeSuperblock(dir); err != nil {
		return err
	}
	grown, err := mount.NewResizeFs(kexec.New()).Resize(device, dir)
	if err != nil {
		return errors.New(oneLine(err.Error()))
	}
	if !grown {
		return fmt.Errorf("blkid finds no filesystem on %s", device)
	}
	return t.writeSuperblock(dir)
}

// _IOR(0x94, 49, char[256]) and _IOW(0x94, 50, char[256]), from linux/fs.h.
const (
	ioctlGetLabel = 0x81009431
	ioctlSetLabel = 0x41009432
)

// writeSuperblock has XFS write its new size in place, which a sync leaves in the log for half a minute. If the
// superblock is logged again meanwhile, as by a second growth, the log can lose the first entry. After a power cut
// the kernel then meets blocks past the size that it knows, and refuses to mount. Setting the label, here to what
// it is, writes the superblock without freezing the workload.
func (t Type) writeSuperblock(dir string) error {
	if t.Name != "xfs" {
		return nil
	}
	root, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	var label [256]byte
	for _, request := range []uintptr{ioctlGetLabel, ioctlSetLabel} {
		if err := ioctl.Do(int(root.Fd()), request, &label); err != nil {
			return fmt.Errorf("write the superblock: %w", err)
		}
	}
	return nil
}
