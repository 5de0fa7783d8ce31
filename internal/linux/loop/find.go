package loop

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
)

// identity names a backing file, or a backing block device by whichever node it is reached.
type identity struct{ device, inode, blockDevice uint64 }

func identify(device, inode, blockDevice uint64) identity {
	if blockDevice != 0 {
		return identity{blockDevice: blockDevice}
	}
	return identity{device: device, inode: inode}
}

// cachedBacking is what a device was attached to. The kernel gives each attachment a new sequence number.
type cachedBacking struct {
	sequence string
	backing  identity
}

// backingCache avoids opening other programs' devices again and again. Each open delays their detach, and calls into
// their filesystem, which may hang.
var backingCache = struct {
	sync.Mutex
	byName map[string]cachedBacking
}{byName: map[string]cachedBacking{}}

// Find returns every loop device on a file or block device. An absent file has none. The caller closes them.
func Find(backing string) ([]*Device, error) {
	var stat unix.Stat_t
	if err := unix.Stat(backing, &stat); errors.Is(err, unix.ENOENT) {
		return nil, nil
	} else if err != nil {
		return nil, &fs.PathError{Op: "stat", Path: backing, Err: err}
	}
	devices, err := find(backing, identify(stat.Dev, stat.Ino, stat.Rdev))
	if err != nil {
		return nil, fmt.Errorf("look for loop devices on %s: %w", backing, err)
	}
	return devices, nil
}

// FindByName returns the loop devices on a file that cannot be examined, since its disk has failed or has been taken
// away. It goes by the path that the kernel remembers, so the file's name must be unique. The caller closes them.
func FindByName(backing string) ([]*Device, error) {
	indexes, err := existing()
	if err != nil {
		return nil, err
	}
	var found []*Device
	for _, index := range indexes {
		name := nameOf(index)
		if !hasBackingPath(name, backing) {
			continue
		}
		d, err := open(name, os.O_RDONLY)
		switch {
		case gone(err):
		case err != nil:
			closeAll(found)
			return nil, fmt.Errorf("look for loop devices on %s: %w", backing, err)
		case hasBackingPath(name, backing): // Now that the device is open, it cannot pass to another file.
			readOnly, _ := readAttribute(name, "ro")
			d.ReadOnly = readOnly == "1"
			found = append(found, d)
		default:
			_ = d.Close()
		}
	}
	return found, nil
}

// hasBackingPath reports whether a device's file has a path. If the mount that it was opened through has gone, as with
// an earlier container, the kernel gives only the part of the path below that mount.
func hasBackingPath(name, path string) bool {
	file, err := readAttribute(name, "loop/backing_file")
	return err == nil && filepath.IsAbs(file) && strings.HasSuffix(path, strings.TrimSuffix(file, " (deleted)"))
}

func find(path string, backing identity) ([]*Device, error) {
	indexes, err := existing()
	if err != nil {
		return nil, err
	}
	var found []*Device
	for _, index := range indexes {
		name := nameOf(index)
		if !bound(name) || isCachedAsOther(name, backing) || isOtherOrHung(name, path, backing) {
			continue
		}
		d, its, err := inspect(name)
		switch {
		case gone(err):
		case errors.Is(err, errNoStatus) && (hasOtherBaseName(name, path) || isOnOtherFailedDisk(name, path)):
			// Its file is on a failed disk, which must not keep every other image from being used.
		case err != nil:
			closeAll(found)
			return nil, err
		case its == backing:
			found = append(found, d)
		default:
			_ = d.Close()
		}
	}
	return found, nil
}

// hasOtherBaseName reports that a device's file has another base name than path, which the kernel can tell
// without asking the file's disk.
func hasOtherBaseName(name, path string) bool {
	file, err := readAttribute(name, "loop/backing_file")
	return gone(err) || err == nil && filepath.Base(file) != filepath.Base(path)
}

// isOnOtherFailedDisk reports that a device's status cannot be read because its own file is on a failed disk: that
// file has another path, and the file at path can be examined. The base name is not enough, since the pools of two
// drivers may share it.
func isOnOtherFailedDisk(name, path string) bool {
	if file, err := readAttribute(name, "loop/backing_file"); err != nil || file == path {
		return gone(err)
	}
	answers := func() bool { return unix.Stat(path, new(unix.Stat_t)) == nil }
	if !answers() {
		return false
	}
	d, _, err := inspect(name)
	if err == nil {
		_ = d.Close()
	}
	return gone(err) || errors.Is(err, errNoStatus) && answers()
}

// isOtherOrHung reports that a device whose file has another base name is not on this backing, or that its disk hangs.
// A pool's device is always attached, so without the timeout it would block the images of every other disk.
func isOtherOrHung(name, path string, backing identity) bool {
	if !hasOtherBaseName(name, path) {
		return false
	}
	isElsewhere, hung := watchdog.Ask(watchdog.For("/dev/"+name), watchdog.ShortWait, func() bool {
		d, its, err := inspect(name)
		if err != nil {
			return false
		}
		_ = d.Close()
		return its != backing
	})
	return isElsewhere || hung != nil
}

func isCachedAsOther(name string, backing identity) bool {
	backingCache.Lock()
	seen, ok := backingCache.byName[name]
	backingCache.Unlock()
	if !ok || seen.backing == backing {
		return false
	}
	sequence, err := readAttribute(name, "diskseq")
	return err == nil && sequence == seen.sequence
}

var errNoStatus = errors.New("does not tell its backing file")

// inspect opens an attached device and asks what is behind it.
func inspect(name string) (*Device, identity, error) {
	d, err := open(name, os.O_RDONLY)
	if err != nil {
		return nil, identity{}, err
	}
	// Read the sequence number first. If the device changes in between, the cached number is outdated, and the device
	// is just inspected again.
	sequence, sequenceErr := readAttribute(name, "diskseq") // absent before Linux 5.15
	info, err := unix.IoctlLoopGetStatus64(d.fd())
	if err != nil {
		_ = d.Close()
		return nil, identity{}, fmt.Errorf("%s %w: %w", d.Path, errNoStatus, err)
	}
	d.ReadOnly = info.Flags&unix.LO_FLAGS_READ_ONLY != 0
	backing := identify(info.Device, info.Inode, info.Rdevice)
	if sequenceErr == nil {
		backingCache.Lock()
		backingCache.byName[name] = cachedBacking{sequence, backing}
		backingCache.Unlock()
	}
	return d, backing, nil
}

func closeAll(devices []*Device) {
	for _, d := range devices {
		_ = d.Close()
	}
}
