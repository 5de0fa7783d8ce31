package hostvol

import (
	"fmt"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// The names that stand in for a plugin's in volumes that have none.
const (
	staticPlugin     = "static"
	registeredPlugin = "path"
)

func (m *Manager) checkStatics() error {
	for i, s := range m.cfg.Static {
		if !ident.IsStaticName(s.Name) {
			return fmt.Errorf("static volume %q: a name is 1 to 63 of a-z, 0-9 and -, and not a UUID", s.Name)
		}
		dir := fspath.Resolve(s.Dir)
		if err := m.checkOutsideDriver(dir, true); err != nil {
			return about("static volume", s.Name, err)
		}
		for _, other := range m.cfg.Static[:i] {
			if otherDir := fspath.Resolve(other.Dir); other.Name == s.Name || fspath.Overlap(dir, otherDir) {
				return fmt.Errorf("static volumes %s=%s and %s=%s overlap: give each its own name and directory", other.Name, other.Dir, s.Name, s.Dir)
			}
		}
	}
	return nil
}

// addStatics adds the volumes that configuration declares. They have no stored record.
func (m *Manager) addStatics() {
	for _, s := range m.cfg.Static {
		if m.Holds(s.Name) {
			m.log.Warn("ignoring a static volume, because another volume has its name", "name", s.Name)
			continue
		}
		v := new(volume)
		dir := fspath.Resolve(s.Dir)
		v.rec.Store(&state.Volume{
			ID: s.Name, Name: s.Name, Phase: state.Ready, Created: time.Now().UnixNano(), Namespace: defaultNamespace,
			Plugin: staticPlugin, Shared: true, Kind: state.Directory, Path: s.Dir, RealPath: dir,
		})
		if err := m.holdPath(v, dir, true); err != nil {
			m.log.Warn("ignoring a static volume", "name", s.Name, "error", err)
			continue
		}
		m.volumes.add(s.Name, s.Name, v)
	}
}

func refuseStatic(rec *state.Volume, verb string) error {
	if rec.Plugin == staticPlugin {
		return ErrPrecondition.Errorf("volume %q is static and cannot be %s: it is declared by the driver's --static flag", rec.Name, verb)
	}
	return nil
}
