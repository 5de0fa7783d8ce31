package loop

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const defaultSectorBytes = 512

// blockBackingLock replaces flock where the backing is a block device, because that device's user may hold its flock.
var blockBackingLock sync.Mutex

// Attach returns the loop device on a file or block device that is as read-only as asked, attaching one
// only if there is none. Either way AutoClear and the file's present size apply to it afterwards.
func Attach(backing string, options Options) (*Device, error) {
	d, err := attach(backing, options)
	if err != nil {
		return nil, fmt.Errorf("attach %s to a loop device: %w", backing, err)
	}
	return d, nil
}

func attach(backing string, options Options) (*Device, error) {
	id, unlock, err := lock(backing)
	if err != nil {
		return nil, err
	}
	defer unlock()
	devices, err := find(backing, id)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(devices, func(d *Device) bool { return d.ReadOnly == options.ReadOnly }); i >= 0 {
		d := devices[i]
		closeAll(slices.Delete(devices, i, i+1))
		if err := errors.Join(d.Refresh(), d.apply(options)); err != nil {
			return nil, errors.Join(err, d.Close())
		}
		return d, nil
	}
	closeAll(devices)
	d, err := attachNew(backing, options)
	if err != nil {
		return nil, err
	}
	if err := d.apply(options); err != nil {
		return nil, errors.Join(err, d.Detach())
	}
	return d, nil
}

// lock keeps two callers from both finding no device and both attaching one.
func lock(backing string) (id identity, unlock func(), err error) {
	var stat unix.Stat_t
	if err := unix.Stat(backing, &stat); err != nil {
		return id, nil, err
	}
	id = identify(stat.Dev, stat.Ino, stat.Rdev)
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFBLK:
		blockBackingLock.Lock()
		return id, blockBackingLock.Unlock, nil
	case unix.S_IFREG:
	default:
		return id, nil, errors.New("it is neither a file nor a block device")
	}
	// Not the descriptor that the device gets, which would keep the lock if we were killed.
	file, err := os.Open(backing)
	if err != nil {
		return id, nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(file.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return id, nil, errors.Join(fmt.Errorf("lock it: %w", err), file.Close())
	}
	return id, func() { _ = file.Close() }, nil
}

func (d *Device) apply(options Options) error {
	if err := d.setAutoClear(options.AutoClear); err != nil || !options.thick() {
		return err
	}
	if err := enableFlushes(d.name); err != nil {
		return err
	}
	// Last, because older kernels turn discards back on with any change of status.
	return disableDiscards(d.name)
}

func (o Options) thick() bool { return !o.Discard && !o.ReadOnly }

func attachNew(backing string, options Options) (*Device, error) {
	// Autoclear for now, so that a kill before the options are applied leaves nothing behind.
	config := unix.LoopConfig{Size: uint32(cmp.Or(options.SectorBytes, defaultSectorBytes)), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	flag := os.O_RDWR
	if options.ReadOnly {
		flag = os.O_RDONLY
		config.Info.Flags |= unix.LO_FLAGS_READ_ONLY
	}
	file, err := os.OpenFile(backing, flag, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	config.Fd = uint32(file.Fd())
	copy(config.Info.File_name[:unix.LO_NAME_SIZE-1], backing)
	if SuitsDirectIO(file) {
		config.Info.Flags |= unix.LO_FLAGS_DIRECT_IO // the kernel drops it if the disk's sectors are larger
	}

	writable, err := claim(&config, options)
	if err != nil {
		return nil, err
	}
	defer func() { _ = writable.Close() }()
	// "blockdev --setro" by the number's last user outlives their attachment.
	if err := unix.IoctlSetPointerInt(writable.fd(), unix.BLKROSET, 0); err != nil {
		return nil, fmt.Errorf("reset %s: %w", writable.Path, err)
	}
	d, _, err := inspect(writable.name)
	return d, err
}

// SuitsDirectIO reports whether a loop device on an image would bypass the page cache.
func SuitsDirectIO(file *os.File) bool {
	var stat unix.Statfs_t
	// btrfs checksums a direct write from the caller's page. If the filesystem in the image changes that
	// page meanwhile, as it may, the block can never be read again.
	if unix.Fstatfs(int(file.Fd()), &stat) != nil || uint32(stat.Type) == unix.BTRFS_SUPER_MAGIC {
		return false
	}
	// Some kernels refuse the whole attachment if the filesystem has no direct I/O.
	direct, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", file.Fd()), os.O_RDONLY|unix.O_DIRECT, 0)
	return err == nil && direct.Close() == nil
}
