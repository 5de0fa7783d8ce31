package pool

import (
	"fmt"
	"strconv"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Want is what the flags and the state say of a pool.
type Want struct {
	Bytes int64  // in whole MiB
	State string // the ID of the state that it belongs to
	// Existed says that the state or another disk knows of a disk with this name.
	Existed bool
}

// Plan is what a start does about a pool. The zero value mounts it as it is.
type Plan struct {
	// Absent, if set, says why the pool cannot be used. Nothing is then done.
	Absent error
	Make   bool
	// Takes is how much longer the file becomes, and Holds how much of that an interrupted start has allocated.
	Takes, Holds int64
}

// Decide returns an error if the start is to be refused.
func (p Pool) Decide(f Found, want Want) (Plan, error) {
	switch {
	case f.Linked:
		return Plan{}, fmt.Errorf("pool %q cannot be mounted at %s, since a link leads elsewhere from there: remove the link; to keep a pool on another disk, use --pool NAME=SIZE:DISK",
			p.Name, p.Dir())
	case !f.HasFile && (f.Mounted || (f.Traced || want.Existed) && !f.DeclaredLost):
		return Plan{Absent: p.missing(f.Mounted)}, nil
	case !f.HasFile:
		return Plan{Make: true, Takes: want.Bytes, Holds: f.Allocated}, nil
	case f.Unreadable != nil:
		return Plan{Absent: p.damaged(f.Unreadable)}, nil
	case f.Superblock.UUID.String() != want.State:
		return Plan{}, fmt.Errorf("pool %q in %s was made with another state: bring back that state, or take the file away", p.Name, p.File())
	case f.Length < f.Superblock.Bytes:
		// Lengthening it would pass zeros off as the data that is lost.
		return Plan{Absent: p.cutShort(f.Length, f.Superblock.Bytes)}, nil
	}
	takes := max(want.Bytes-f.Length, 0) // A pool that is larger than wanted keeps its size.
	return Plan{Takes: takes, Holds: min(max(f.Allocated-f.Length, 0), takes)}, nil
}

// CheckSize returns the size that a pool gets, which is in whole MiB.
func CheckSize(name string, bytes int64) (int64, error) {
	if least := filesystem.XFS().MinBytes; bytes < least {
		return 0, fmt.Errorf("pool %q is too small for XFS: give it a size of %s or more", name, Size(least))
	}
	if bytes > volume.MaxBytes {
		return 0, fmt.Errorf("pool %q is larger than any disk: give it a size that its disk has room for", name)
	}
	return (bytes + volume.MiB - 1) / volume.MiB * volume.MiB, nil
}

// Size writes a size so that it can be given to --pool as it stands. It rounds up to whole MiB.
func Size(bytes int64) string {
	mib := (bytes + volume.MiB - 1) / volume.MiB
	if mib > 0 && mib%1024 == 0 {
		return strconv.FormatInt(mib/1024, 10) + "GiB"
	}
	return strconv.FormatInt(mib, 10) + "MiB"
}

func (p Pool) missing(mounted bool) error {
	if mounted {
		return fmt.Errorf("its file %s is missing, but a filesystem is still mounted at %s: if the file was moved, move it back; "+
			"if it was removed, stop the pool's workloads, freeze it with fsfreeze, and copy its device to that path, before an unmount or a reboot loses it; "+
			"then thaw and unmount the pool, and restart the driver", p.File(), p.Dir())
	}
	return fmt.Errorf("its file %s is missing: bring it back and restart the driver; if it is lost for good, %s", p.File(), p.howToStartOver())
}

func (p Pool) damaged(cause error) error {
	return fmt.Errorf("its file %s %w, and was left as it is: look in the kernel's log, bring back a whole copy or run xfs_repair on one, and restart the driver; "+
		"if it is lost for good, move it away, %s", p.File(), cause, p.howToStartOver())
}

func (p Pool) cutShort(length, whole int64) error {
	return p.damaged(fmt.Errorf("is cut short, to %d of its %d bytes", length, whole))
}

func (p Pool) howToStartOver() string {
	return fmt.Sprintf("make an empty file %s and restart the driver, which then makes an empty pool", p.lostNote())
}
