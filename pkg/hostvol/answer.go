package hostvol

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// rootID identifies a directory or device for as long as the machine is up.
type rootID struct {
	device, inode uint64
	medium        string // of a block device, whose node stays when other storage is put behind it
}

// root is what the kernel says of a volume's path.
type root struct {
	id       rootID
	birth    int64
	inMemory bool
	mounted  bool
}

func statRoot(path string) (root, error) {
	var sx unix.Statx_t
	var sf unix.Statfs_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_TYPE|unix.STATX_INO|unix.STATX_BTIME, &sx)
	if err == nil && sx.Mode&unix.S_IFMT != unix.S_IFLNK {
		err = unix.Statfs(path, &sf)
	}
	if err != nil {
		return root{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	r := root{
		id:       rootID{device: unix.Mkdev(sx.Dev_major, sx.Dev_minor), inode: sx.Ino},
		inMemory: sf.Type == unix.TMPFS_MAGIC || sf.Type == unix.RAMFS_MAGIC,
		mounted:  sx.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0,
	}
	if sx.Mode&unix.S_IFMT == unix.S_IFBLK {
		r.id.medium = filesystem.Sequence(unix.Mkdev(sx.Rdev_major, sx.Rdev_minor))
	}
	if sx.Mask&unix.STATX_BTIME != 0 {
		r.birth = sx.Btime.Sec*1e9 + int64(sx.Btime.Nsec)
	}
	return r, nil
}

func sizeOf(path string) (int64, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	return file.Seek(0, io.SeekEnd)
}

// located is an answer that has been looked at.
type located struct {
	path, realPath string
	kind           state.Kind
	root           root
	bytes          int64
}

// locate checks where an answer points, and holds that path for the volume.
func (m *Manager) locate(v *volume, rec *state.Volume, answer Answer) (l located, err error) {
	l.bytes = answer.Bytes
	if rec.Managed {
		l.kind, err = kindAt(m.realPath(rec))
		return l, err
	}
	bad := func(err error) (located, error) {
		if rec.Plugin == registeredPlugin || errors.Is(err, ErrExists) {
			return l, err
		}
		return l, fmt.Errorf("plugin %q answered with a bad path: %v", rec.Plugin, err) //nolint:errorlint // The plugin is at fault, not the request.
	}
	if !filepath.IsAbs(answer.Path) {
		return bad(fmt.Errorf("%q is not absolute", answer.Path))
	}
	l.path = filepath.Clean(answer.Path)
	if l.realPath, err = filepath.EvalSymlinks(l.path); err != nil {
		return bad(err)
	}
	if l.kind, err = kindAt(l.realPath); err != nil {
		return bad(err)
	}
	switch {
	case l.kind == state.Image:
		return bad(fmt.Errorf("%q is a file, not a directory or a block device", l.path))
	case rec.Kind != "" && l.kind != rec.Kind:
		return bad(fmt.Errorf("%q is a %s, where it was a %s before", l.path, l.kind, rec.Kind))
	}
	if l.root, err = statRoot(l.realPath); err != nil {
		return bad(err)
	}
	if l.kind == state.Device {
		size, err := sizeOf(l.realPath)
		if err != nil || size == 0 {
			return bad(cmp.Or(err, fmt.Errorf("device %q is empty", l.path)))
		}
		l.bytes = min(cmp.Or(l.bytes, size), size)
	}
	if err := m.holdPath(v, l.realPath, rec.Plugin == registeredPlugin); err != nil {
		return bad(err)
	}
	return l, nil
}

func (l located) apply(v *volume, rec *state.Volume) {
	rec.Kind, rec.Path, rec.RealPath = l.kind, l.path, l.realPath
	if l.kind == state.Directory {
		rec.Birth, rec.InMemory = l.root.birth, l.root.inMemory
	}
	v.root = l.root.id
}

// replaces reports whether this is another directory than the one that holds the record's data.
func (l located) replaces(rec *state.Volume) bool {
	if rec.Managed || rec.Kind != state.Directory || rec.Volatile || rec.InMemory {
		return false
	}
	if rec.Birth == 0 {
		return l.realPath != rec.RealPath
	}
	return l.root.birth != rec.Birth
}

func (m *Manager) takeFirstAnswer(v *volume, rec *state.Volume, answer Answer, plan Plan) error {
	l, err := m.locate(v, rec, answer)
	if err != nil {
		return err
	}
	if rec.Claimed && l.kind == state.Device && l.path != rec.Path {
		// It may be half written, and cannot be told from another's device. So it is neither used nor written
		// over, and the rollback goes on as if the plugin had never answered.
		unanswered := *rec
		unanswered.Path, unanswered.RealPath, unanswered.Claimed = "", "", false
		m.adopt(v, &unanswered)
		m.mu.Lock()
		defer m.mu.Unlock()
		m.paths.hold(v, "")
		return fmt.Errorf("its creation was interrupted, and its device has since gone from %q to %q", rec.Path, l.path)
	}
	// If the plugin answers with other storage than in an earlier run, that must be found empty again.
	rec.Claimed = rec.Claimed && l.path == rec.Path && !l.replaces(rec)
	l.apply(v, rec)
	m.adopt(v, new(*rec))
	switch {
	case l.kind == state.Directory && rec.Block:
		return ErrInvalid.Errorf("plugin %q makes directories, which cannot be used as raw block: ask for mount access, or use the plugin image", rec.Plugin)
	case l.kind == state.Directory:
		rec.Filesystem = ""
	}
	return takeSize(rec, l.bytes, 0, rec.Asked, plan)
}

func takeSize(rec *state.Volume, answered, before int64, asked state.Bounds, plan Plan) error {
	bytes, err := granted(answered, before, asked)
	if err != nil {
		return err
	}
	rec.Bytes, rec.Asked, rec.Answered, rec.Enforced = bytes, asked, answered, plan.Enforced || answered > 0
	return nil
}

// extent is how much of a volume has been written and must be flushed.
type extent int

const (
	itsEntry extent = iota // only its name in the parent directory
	itsRoot
	itsTree
)

// sync makes a volume's storage durable.
func (m *Manager) sync(rec *state.Volume, written extent) error {
	path := m.realPath(rec)
	d := m.disk(rec.Disk)
	var err error
	switch written {
	case itsTree:
		err = durable.SyncFilesystem(path)
	case itsRoot:
		err = durable.Sync(path)
	}
	if parent := filepath.Dir(path); err == nil && parent != d.path(volumesDir) && rec.Kind == state.Directory {
		err = durable.Sync(parent)
	}
	if err != nil {
		return err
	}
	return d.syncs.Do(struct{}{})
}
