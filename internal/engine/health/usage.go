package health

import (
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// mostWalkers bounds the walks that run at once on one disk.
	mostWalkers = 2
	// walkPatience is how long a caller waits for a walk, before it takes the last figures.
	walkPatience = 100 * time.Millisecond
	// walkRest is how many times its own duration a walk's figures are kept, which bounds the load.
	walkRest = 20
)

// directoryUsage is what is kept of a directory volume between two questions about its usage.
type directoryUsage struct {
	mu           sync.Mutex
	replacements uint32 // of the volume, when the figures were taken
	walked       tree.Usage
	freshUntil   time.Time
	walking      bool

	// whole is an answer of filesystem.IsWhole, which reads the kernel's list of mounts, for the root wholeOf.
	whole   bool
	wholeOf *fspath.ID
}

func usageOf(v *live.Volume) *directoryUsage { return live.Attached[directoryUsage](v) }

// Usage returns a volume's own figures, at once. Where they take a walk, they may lag behind.
func (h *Health) Usage(id string) (volume.Usage, error) {
	v, err := h.volumes.Find(id)
	if err != nil {
		return volume.Usage{}, err
	}
	type result struct {
		usage volume.Usage
		err   error
	}
	var r result
	if ofDisk := h.diskProblem(v.Record()); ofDisk != nil && ofDisk.Reason == volume.DiskHung {
		r.err = volume.AsError(ofDisk)
	} else if r, err = watchdog.Ask(v.Looks(), watchdog.ShortWait, func() (r result) {
		r.usage, r.err = h.usage(v)
		return r
	}); err != nil {
		r.err = volume.AsError(h.hung(v))
	}
	return r.usage, volume.About("volume", v.Record().Name, r.err)
}

func (h *Health) usage(v *live.Volume) (volume.Usage, error) {
	rec := v.Record()
	if rec.Kind != state.Directory || rec.HasOnlyMoments() {
		if u, mounted := h.attacher.Usage(h.backings.Storage(rec)); mounted {
			return u, nil
		}
		return volume.Usage{TotalBytes: rec.Bytes}, nil
	}
	if missing := h.backings.Missing(rec); missing != nil {
		return volume.Usage{}, volume.AsError(missing)
	}
	if meter, ok := h.plugins.Builtin(rec.Plugin).(volume.Meter); ok && h.disks.Named(rec.Disk) != nil {
		u, err := meter.Usage(h.backings.Request(rec, rec.Asked))
		if err == nil && u.TotalInodes == 0 && u.UsedInodes == 0 {
			u.UsedInodes = h.walked(v).Inodes
		}
		return u, err
	}
	path := h.backings.Path(rec)
	u, err := volume.StatFilesystem(path)
	// A bind of a directory is a mount too, but shows the figures of a whole disk.
	if err != nil || rec.Enforced && u.TotalBytes/2 <= max(rec.Bytes, rec.Answered) && usageOf(v).isWholeFilesystem(path) {
		return u, err
	}
	used := h.walked(v)
	u.UsedBytes, u.UsedInodes, u.TotalInodes = used.Bytes, used.Inodes, used.Inodes+u.AvailableInodes
	if rec.Bytes > 0 {
		u.TotalBytes, u.AvailableBytes = rec.Bytes, min(u.AvailableBytes, max(rec.Bytes-u.UsedBytes, 0))
	}
	return u, nil
}

func (u *directoryUsage) isWholeFilesystem(path string) bool {
	info, err := fspath.Stat(path)
	if err != nil || !info.MountRoot {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.wholeOf == nil || *u.wholeOf != info.ID {
		u.wholeOf, u.whole = &info.ID, filesystem.IsWhole(path)
	}
	return u.whole
}

// walked returns what a directory volume held at its last walk, and starts another if that is old.
func (h *Health) walked(v *live.Volume) tree.Usage {
	u := usageOf(v)
	u.mu.Lock()
	if u.replacements != v.Replacements() {
		u.replacements, u.walked, u.freshUntil = v.Replacements(), tree.Usage{}, time.Time{}
	}
	isDue := !u.walking && time.Now().After(u.freshUntil)
	u.walking = u.walking || isDue
	u.mu.Unlock()
	if isDue {
		walkers := h.walkers[v.Record().Disk]
		if walkers == nil {
			walkers = h.walkers[disk.Default]
		}
		queues, done := len(walkers) == mostWalkers, make(chan struct{})
		go func() {
			defer close(done)
			h.walk(v, walkers)
		}()
		if !queues {
			select {
			case <-done:
			case <-time.After(walkPatience):
			}
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.walked
}

func (h *Health) walk(v *live.Volume, walkers chan struct{}) {
	walkers <- struct{}{}
	fault.Point("usage.walk")
	began, replacements := time.Now(), v.Replacements()
	used, err := tree.Measure(h.work.Context(), h.backings.Path(v.Record()))
	<-walkers

	u := usageOf(v)
	u.mu.Lock()
	defer u.mu.Unlock()
	u.walking = false
	if replacements != v.Replacements() {
		return // The figures may be of the old content.
	}
	if err == nil {
		u.walked = used
	}
	u.freshUntil = time.Now().Add(walkRest * time.Since(began))
}
