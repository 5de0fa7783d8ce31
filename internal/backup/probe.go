package backup

import (
	"context"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
)

// probeTime is how long someone who only asks is kept waiting.
const probeTime = 30 * time.Second

// Probed is what can be found out about a repository without a change to it.
type Probed struct {
	Location      string
	ResticVersion string
	// ResticErr says that restic is missing or too old, and Err that the repository does not open.
	ResticErr, Err error
	Exists         bool
	Backups        int
	// OnDisks names the node's disks that would be lost together with the repository.
	OnDisks []string
}

// Probe looks at the repository of a driver that is not running.
func Probe(ctx context.Context, cfg restic.Config, dataDir string) Probed {
	return newIndex(restic.New(cfg, "", nil), cfg, dataDir).probe(ctx)
}

// Probe looks at this node's repository.
func (s *Service) Probe(ctx context.Context) Probed {
	p := s.index.probe(ctx)
	if p.ResticErr == nil && p.Err == nil {
		p.OnDisks = s.locate()
		if s.tidyFailures.Load() > 0 {
			s.tidyUp.send() // The user may have removed the cause.
		}
	}
	return p
}

func (x *index) probe(ctx context.Context) Probed {
	p := Probed{Location: x.location}
	if p.ResticVersion, p.ResticErr = restic.Version(ctx); p.ResticErr != nil {
		return p
	}
	ctx, cancel := context.WithTimeoutCause(ctx, probeTime, x.silence())
	defer cancel()
	var entries []entry
	entries, p.Exists, p.Err = x.read(ctx)
	p.Backups = len(newCatalog(entries).backups)
	return p
}
