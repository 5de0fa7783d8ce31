package persist

import (
	"context"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// WhileUnmounted takes a volume's persistent mounts off, runs fn, and makes them again whatever fn returns. They stay
// in the list throughout, so after a crash the next start makes them. If the volume also has other mounts, they all
// stay, and fn finds it in use.
func (s *Service) WhileUnmounted(ctx context.Context, id string, fn func() error) error {
	var mounts []Mount
	for _, m := range s.list.all() {
		if m.Volume == id && s.isMounted(m) {
			mounts = append(mounts, m)
		}
	}
	if targets, _ := s.engine.Mounts().Targets(id); len(targets) != len(mounts) {
		return fn()
	}
	// The caller may have given up by now. A mount that fails is the problem MountMissing, and is tried again.
	defer func() {
		lifetime := s.lifetime()
		for _, m := range mounts {
			if !s.try(lifetime, m) {
				go s.retry(lifetime, m)
			}
		}
	}()
	for _, m := range slices.Backward(mounts) {
		unlock, err := s.targetLocks.Lock(ctx, m.Target)
		if err != nil {
			return err
		}
		defer unlock()
		if err := s.engine.Mounts().Unmount(ctx, id, volume.Target{Path: m.Target, Keep: true}); err != nil {
			return err
		}
	}
	return fn()
}
