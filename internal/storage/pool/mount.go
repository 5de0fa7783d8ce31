package pool

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
)

// Mount sees to it that a file which Decide has passed is mounted, once. The mount alone holds the loop device.
func (p Pool) Mount(f Found) error {
	if err := p.writeTrace(f); err != nil {
		return fmt.Errorf("it could not be noted on its disk (%w): remove the cause, and restart the driver", err)
	}
	if f.Mounted {
		return p.CheckMount()
	}
	// A filesystem that is in use where this process cannot see it still has its device, which is found here.
	device, err := p.attach(f)
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	fault.Point("pool.mount.before")
	if filesystem.IsClaimed(device.Path) && filesystem.Propagates(Home(p.HostDir)) {
		// The host may have a mount here that this container was not given, on which ours would be stacked. Removing
		// an empty directory takes the mounts on it out of all other namespaces, and disturbs none of their users.
		_ = unix.Rmdir(p.Dir())
	}
	if err := durable.MkdirAll(p.Dir()); err != nil {
		return fmt.Errorf("its mount point could not be made (%w): remove the cause, and restart the driver", err)
	}
	// The mount command of a killed driver may have got there first, and the kernel then refuses a second.
	if err := filesystem.XFS().Mount(device.Path, p.Dir(), nil); err != nil && !p.isMounted() {
		return p.damaged(fmt.Errorf("does not mount (%w)", err))
	}
	fault.Point("pool.mount.after")
	return p.CheckMount()
}

func (p Pool) attach(f Found) (*loop.Device, error) {
	device, err := loop.Attach(p.File(), loop.Options{AutoClear: true, SectorBytes: f.Superblock.SectorBytes})
	if err != nil {
		return nil, fmt.Errorf("%w; then restart the driver", err)
	}
	return device, nil
}

func (p Pool) isMounted() bool {
	var st unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, p.Dir(), unix.AT_SYMLINK_NOFOLLOW, 0, &st); err != nil {
		// A filesystem that has failed answers nothing, but its host does.
		return errors.Is(filesystem.Check(p.Dir()), filesystem.ErrDead) && !errors.Is(filesystem.Check(Home(p.HostDir)), filesystem.ErrDead)
	}
	return st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// CheckMount returns an error unless the mount point shows the filesystem in the file.
func (p Pool) CheckMount() error {
	var st unix.Stat_t
	if err := unix.Stat(p.Dir(), &st); err != nil {
		return fmt.Errorf("its filesystem at %s has failed (%w): look for the cause in the kernel's log, stop its workloads, unmount it, and restart the driver", p.Dir(), err)
	}
	devices, err := loop.Find(p.File())
	if err != nil {
		return fmt.Errorf("%w: remove the cause, and restart the driver", err)
	}
	isOurs := slices.ContainsFunc(devices, func(d *loop.Device) bool { return d.Number == st.Dev })
	for _, device := range devices {
		_ = device.Close()
	}
	if !isOurs {
		return fmt.Errorf("what is mounted at %s is not its file %s, which may have been replaced: stop what uses that mount, unmount it, and restart the driver", p.Dir(), p.File())
	}
	return nil
}
