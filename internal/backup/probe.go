package backup

import (
	"context"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const probeTimeout = 30 * time.Second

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
	return newStore(restic.New(cfg, "", nil), cfg, dataDir).probe(ctx)
}

// Probe looks at this node's repository.
func (s *Service) Probe(ctx context.Context) Probed {
	p := s.store.probe(ctx)
	if p.ResticErr == nil && p.Err == nil {
		p.OnDisks = s.maintenance.findSharedDisks()
		s.maintenance.retryNow() // The user may have removed the cause of a failure.
	}
	return p
}

func (s *store) probe(ctx context.Context) Probed {
	p := Probed{Location: s.location}
	if p.ResticVersion, p.ResticErr = s.restic.Version(ctx); p.ResticErr != nil {
		return p
	}
	timedOut := volume.ErrUnavailable.Errorf("the repository %s does not answer: see that it can be reached", s.location)
	ctx, cancel := context.WithTimeoutCause(ctx, probeTimeout, timedOut)
	defer cancel()
	var entries []entry
	entries, p.Exists, p.Err = s.read(ctx)
	p.Backups = len(newCatalog(entries).backups)
	return p
}
