// Package pool makes, mounts and grows a pool: an XFS with reflinks in a fully allocated file on another disk, its host.
//
//	pools/NAME.img          the file, whose filesystem has the state's ID as its UUID
//	pools/NAME              the mount point
//	pools/NAME.img.new      the file while it is being made, which alone is ever removed or formatted
//	pools/NAME.lost         made by the operator, to say that the file is gone for good
//	hostpath-csi.pool.NAME  the trace, which says that the pool has existed, also when all of pools/ is gone
//
// The UUID tells whose a file is without mounting it, so all that can refuse a start is known before anything changes.
// Any call here may hang with the host, so the caller watches the time.
package pool

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
)

const tracePrefix = "hostpath-csi.pool."

// Pool says where a pool is, or would be.
type Pool struct {
	Name    string
	HostDir string // free of links
}

// Home returns the directory that holds a disk's pools.
func Home(hostDir string) string { return filepath.Join(hostDir, "pools") }

// At returns the pool whose mount point a directory is, if it is one.
func At(dir string) (Pool, bool) {
	p := Pool{filepath.Base(dir), filepath.Dir(filepath.Dir(dir))}
	return p, p.Dir() == dir && !fspath.IsAbsent(p.trace())
}

// Dir returns the mount point.
func (p Pool) Dir() string { return filepath.Join(Home(p.HostDir), p.Name) }

// File returns the file that holds the filesystem.
func (p Pool) File() string { return p.Dir() + ".img" }

func (p Pool) temporary() string { return p.File() + ".new" }
func (p Pool) lostNote() string  { return p.Dir() + ".lost" }
func (p Pool) trace() string     { return filepath.Join(p.HostDir, tracePrefix+p.Name) }

// Traced returns the pools that a disk has had, whether or not their files are still there.
func Traced(hostDir string) (pools []Pool) {
	entries, _ := os.ReadDir(hostDir)
	for _, entry := range entries {
		if name, isTrace := strings.CutPrefix(entry.Name(), tracePrefix); isTrace {
			pools = append(pools, Pool{name, hostDir})
		}
	}
	return pools
}

// HasFile reports whether the file is known to be there.
func (p Pool) HasFile() bool {
	_, err := os.Lstat(p.File())
	return err == nil
}

// Found is what a host shows of a pool. In doubt, things count as being there.
type Found struct {
	HasFile bool
	Length  int64
	// Allocated is what the file takes of the host, or without a file, what a half-made one does.
	Allocated  int64
	Superblock filesystem.Superblock
	Unreadable error // why there is no Superblock

	Traced       bool
	DeclaredLost bool // by the operator
	Mounted      bool // whatever it is that is mounted there
	Linked       bool // the path of the mount point leads elsewhere
}

// Look examines the pool's files on its host, and changes nothing.
func (p Pool) Look() Found {
	f := Found{
		HasFile: !fspath.IsAbsent(p.File()), Traced: !fspath.IsAbsent(p.trace()), Mounted: p.isMounted(),
		Linked: fspath.Resolve(p.Dir()) != p.Dir(),
	}
	_, err := os.Lstat(p.lostNote())
	f.DeclaredLost = err == nil
	if !f.HasFile {
		_, f.Allocated, _ = measure(p.temporary())
		return f
	}
	if f.Length, f.Allocated, f.Unreadable = measure(p.File()); f.Unreadable == nil {
		f.Superblock, f.Unreadable = p.readSuperblock()
	}
	return f
}

func measure(path string) (length, allocated int64, err error) {
	info, err := os.Lstat(path)
	if err != nil {
		return 0, 0, fmt.Errorf("cannot be read (%w)", errors.Unwrap(err))
	}
	if !info.Mode().IsRegular() {
		return 0, 0, errors.New("is not a regular file")
	}
	return info.Size(), info.Sys().(*syscall.Stat_t).Blocks * 512, nil
}

func (p Pool) readSuperblock() (super filesystem.Superblock, err error) {
	file, err := os.Open(p.File())
	if err == nil {
		defer func() { _ = file.Close() }()
		// A read may meet a mounted filesystem's write of its superblock, and see half of each.
		if super, err = filesystem.ReadSuperblock(file); err != nil {
			super, err = filesystem.ReadSuperblock(file)
		}
	}
	if failed := (*fs.PathError)(nil); errors.As(err, &failed) {
		err = fmt.Errorf("cannot be read (%w)", failed.Err)
	}
	return super, err
}

// CheckFile returns an error if the file of a pool that is in use has gone or been cut short. The filesystem would
// go on for a while, and lose all that it is given.
func (p Pool) CheckFile(length int64) error {
	switch now, _, err := measure(p.File()); {
	case errors.Is(err, fs.ErrNotExist):
		return p.missing(p.isMounted())
	case err != nil:
		return p.damaged(err)
	case now < length:
		return p.cutShort(now, length)
	}
	return nil
}
