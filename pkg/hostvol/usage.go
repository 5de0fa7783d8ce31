package hostvol

import (
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	maxWalkers = 2
	// walkPatience is how long a caller waits for a walk, before it takes the last figures.
	walkPatience = 100 * time.Millisecond
	// walkRest is how many times its own duration a walk's figures are kept, which bounds the load.
	walkRest = 20
)

// Usage returns a volume's own figures, at once. Where they take a walk, they may lag behind.
func (m *Manager) Usage(id string) (Usage, error) {
	v, err := m.findVolume(id)
	if err != nil {
		return Usage{}, err
	}
	u, err := m.usage(v)
	return u, about("volume", v.record().Name, err)
}

func (m *Manager) usage(v *volume) (Usage, error) {
	rec := v.record()
	if rec.Kind != state.Directory {
		if u, mounted := m.cfg.Attacher.Usage(m.storage(rec)); mounted {
			return u, nil
		}
		return Usage{TotalBytes: rec.Bytes}, nil
	}
	if problem := m.dataProblem(rec); problem != nil {
		return Usage{}, problem.err()
	}
	if meter, ok := m.cfg.Builtins[rec.Plugin].(Meter); ok {
		u, err := meter.Usage(m.request(rec, rec.Asked, false))
		if err == nil && u.TotalInodes == 0 && u.UsedInodes == 0 {
			_, u.UsedInodes = m.walked(v)
		}
		return u, err
	}
	path := m.realPath(rec)
	u, err := StatFilesystem(path)
	if err != nil {
		return u, err
	}
	// A bind of a directory is a mount too, but shows the figures of a whole disk.
	if rec.Enforced && u.TotalBytes/2 <= max(rec.Bytes, rec.Answered) && v.isWholeFilesystem(path) {
		return u, nil
	}
	u.UsedBytes, u.UsedInodes = m.walked(v)
	if rec.Bytes > 0 {
		u.TotalBytes, u.AvailableBytes = rec.Bytes, min(u.AvailableBytes, max(rec.Bytes-u.UsedBytes, 0))
	}
	u.TotalInodes = u.UsedInodes + u.AvailableInodes
	return u, nil
}

// wholeness is an answer of filesystem.IsWhole, which reads the mount table, and the root that it holds for.
type wholeness struct {
	of    rootID
	whole bool
}

func (v *volume) isWholeFilesystem(path string) bool {
	r, err := statRoot(path)
	if err != nil || !r.mounted {
		return false
	}
	known := v.whole.Load()
	if known == nil || known.of != r.id {
		known = &wholeness{r.id, filesystem.IsWhole(path)}
		v.whole.Store(known)
	}
	return known.whole
}

// walked returns what a directory volume held at its last walk, starting another if that is old.
func (m *Manager) walked(v *volume) (bytes, inodes int64) {
	c := &v.walk
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.running == nil && time.Now().After(c.freshUntil) {
		done := make(chan struct{})
		c.running = done
		queued := len(m.walkers) == maxWalkers
		go m.walk(v, done)
		if !queued {
			c.mu.Unlock()
			select {
			case <-done:
			case <-time.After(walkPatience):
			}
			c.mu.Lock()
		}
	}
	return c.bytes, c.inodes
}

func (m *Manager) walk(v *volume, done chan struct{}) {
	m.walkers <- struct{}{}
	fault.Point("usage.walk")
	began := time.Now()
	used, err := tree.Measure(m.ctx, m.realPath(v.record()))
	<-m.walkers

	c := &v.walk
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		c.bytes, c.inodes = used.Bytes, used.Inodes
	}
	c.running, c.freshUntil = nil, time.Now().Add(walkRest*time.Since(began))
	close(done)
}
