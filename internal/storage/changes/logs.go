package changes

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/tracking"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Config says where the changes are kept.
type Config struct {
	// Dir has the files of bookmarks, and RunDir the mount point of the BPF filesystem.
	Dir, RunDir string
	// IsOff keeps the driver from using BPF.
	IsOff bool
	// IsWanted reports whether the volume with a UUID is to be tracked even while nothing reads it.
	IsWanted func(id string) bool
	Log      hclog.Logger
}

// Logs has the Log of each of a node's images. It implements volume.DeviceWatcher.
type Logs struct {
	cfg     Config
	tracker *tracking.Tracker

	mu   sync.Mutex
	byID map[string]*state // only those that are in use, or hold anything
	lost sync.Map          // of *atomic.Int64, by UUID
}

// New returns a node's Logs. It touches nothing before Recover.
func New(cfg Config) *Logs {
	return &Logs{cfg: cfg, tracker: tracking.New(filepath.Join(cfg.RunDir, "tracking")), byID: map[string]*state{}}
}

var errOff = errors.New("the driver runs with --track-writes=false")

// Check returns why this node cannot track the writes to a mounted image, or nil.
func (ls *Logs) Check() error {
	if ls.cfg.IsOff {
		return errOff
	}
	return ls.tracker.Check()
}

// Recover takes up the tracking that has gone on since the last driver. It looks at no image, whose disk may hang.
// It returns the UUIDs of the volumes whose devices it holds open.
func (ls *Logs) Recover() (held []string) {
	_ = os.MkdirAll(ls.cfg.Dir, 0o700) // Without it, bookmarks last only as long as the driver.
	bitmaps := ls.tracker.Recover()
	files, _ := os.ReadDir(ls.cfg.Dir)
	for _, file := range files {
		if !ls.cfg.IsWanted(file.Name()) {
			_ = os.Remove(filepath.Join(ls.cfg.Dir, file.Name()))
		} else if len(bitmaps) > 0 && !ls.cfg.IsOff {
			s := ls.acquire(file.Name())
			if s.load(bitmaps); s.device != nil {
				held = append(held, s.id)
			}
			s.release()
		}
	}
	for sequence, unclaimed := range bitmaps {
		ls.tracker.Remove(sequence, unclaimed)
	}
	return held
}

// acquire returns a volume's state with its lock held.
func (ls *Logs) acquire(id string) *state {
	ls.mu.Lock()
	s := ls.byID[id]
	if s == nil {
		s = &state{logs: ls, id: id}
		ls.byID[id] = s
	}
	s.references++
	ls.mu.Unlock()
	s.mu.Lock()
	return s
}

// release ends an acquire. A state that nobody wants any more is emptied.
func (s *state) release() {
	if s.isLoaded && !s.isKept() {
		s.discard()
	}
	isBlank := len(s.bookmarks)+len(s.cursors)+s.mounters+s.editors == 0 && s.device == nil && !s.hasFile
	s.logs.mu.Lock()
	if s.references--; s.references == 0 && isBlank {
		delete(s.logs.byID, s.id)
	}
	s.logs.mu.Unlock()
	s.mu.Unlock()
}

// with runs fn on a volume's state, with its lock held.
func (ls *Logs) with(id string, fn func(*state)) {
	s := ls.acquire(id)
	defer s.release()
	s.load(nil)
	fn(s)
}

func (ls *Logs) known() []*state {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	all := make([]*state, 0, len(ls.byID))
	for _, s := range ls.byID {
		all = append(all, s)
	}
	return all
}

// Attached implements volume.DeviceWatcher.
func (ls *Logs) Attached(image volume.Storage, device string) (done func()) {
	ls.with(image.ID, func(s *state) {
		s.mounters++
		s.isLeaving.Store(false)
		s.watch(image.Path, device)
	})
	return func() { ls.with(image.ID, func(s *state) { s.mounters-- }) }
}

// Unmounted implements volume.DeviceWatcher.
func (ls *Logs) Unmounted(id string) {
	ls.mu.Lock()
	isKnown := ls.byID[id] != nil
	ls.mu.Unlock()
	if isKnown {
		ls.with(id, func(s *state) {
			s.letGoIfUnmounted()
			s.isLeaving.Store(s.device != nil)
		})
	}
}

// Run lets go of the devices whose filesystems have outlasted their last target, as in a container that is still
// ending. When ctx ends, it saves the bookmarks of the mounted images, which spares the next driver some reading.
func (ls *Logs) Run(ctx context.Context) {
	for tick := time.Tick(250 * time.Millisecond); ctx.Err() == nil; {
		select {
		case <-tick:
		case <-ctx.Done():
		}
		for _, s := range ls.known() {
			if s.isLeaving.Swap(false) {
				go ls.Unmounted(s.id) // Its disk may hang.
			}
		}
	}
	for _, s := range ls.known() {
		if s.mu.TryLock() {
			if s.device != nil {
				s.save()
			}
			s.mu.Unlock()
		}
	}
}

// Forget drops all that is known of a volume that is gone.
func (ls *Logs) Forget(id string) {
	ls.with(id, (*state).discard)
	ls.lost.Delete(id)
}

// Losses returns how often a volume's bookmarks have been dropped since the start.
func (ls *Logs) Losses(id string) int64 {
	if count, has := ls.lost.Load(id); has {
		return count.(*atomic.Int64).Load()
	}
	return 0
}
