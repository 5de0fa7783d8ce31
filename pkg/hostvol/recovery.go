package hostvol

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// RecoveryConfig says where the offline commands find a node's data. The driver must be stopped.
type RecoveryConfig struct {
	Layout
	// Identify describes an entry of a volumes directory that has no label: one made within seconds of a
	// power cut. It may be nil, and reports false for an entry that no built-in plugin could have made.
	Identify func(path string) (Volume, bool)
}

// Recovered tells what a state holds.
type Recovered struct {
	Format    int
	Volumes   []Volume
	Snapshots []Snapshot
	Missing   []string // the names of volumes whose data is not there
	Strays    []string // data without a record
	Leftovers []Leftover
	Notes     []string // what the operator should know
	SetAside  string   // where the file that was replaced has been kept
}

// Check reads the state as a start of the driver would, and changes nothing.
func Check(cfg RecoveryConfig) (Recovered, error) {
	disks, err := cfg.newDisks()
	if err != nil {
		return Recovered{}, err
	}
	identity, err := cfg.readIdentity()
	if err == nil {
		err = cfg.checkStateIsThere(identity)
	}
	if err != nil {
		return Recovered{}, err
	}
	contents, err := state.Read(cfg.statePath())
	if err == nil {
		err = cfg.vet(contents.Header, disks)
	}
	if err != nil {
		return Recovered{}, err
	}
	return cfg.report(disks, contents, Recovered{}), nil
}

// Rebuild makes a new state from what is on the disks. A state that can still be read is kept, and added to.
func Rebuild(cfg RecoveryConfig) (Recovered, error) {
	return cfg.replaceState(fromDisks, func() (state.Contents, error) {
		contents, err := state.Read(cfg.statePath())
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, state.ErrDamaged) {
			return state.Contents{}, nil
		}
		return contents, err
	})
}

// Restore puts a backup in the state's place, brought up to date with what is on the disks.
func Restore(cfg RecoveryConfig, backupFile string) (Recovered, error) {
	return cfg.replaceState(fromBackup, func() (state.Contents, error) {
		contents, err := state.Read(backupFile)
		if err != nil {
			return contents, fmt.Errorf("the backup cannot be used: %w", err)
		}
		// What was under way then has long since ended, one way or the other. Redoing it could destroy data.
		contents.Volumes = slices.DeleteFunc(contents.Volumes, func(v *state.Volume) bool { return v.Phase != state.Ready })
		contents.Snapshots = slices.DeleteFunc(contents.Snapshots, func(s *state.Snapshot) bool { return s.Phase != state.Ready })
		return contents, nil
	})
}

// StartOver declares that the disk of the data directory is gone for good. It makes a new state, with the volumes
// that other disks still hold, and has the identity file name that state.
func StartOver(cfg RecoveryConfig) (Recovered, error) {
	return cfg.replaceState(afterLoss, func() (state.Contents, error) {
		contents, err := state.Read(cfg.statePath())
		if errors.Is(err, fs.ErrNotExist) {
			return state.Contents{}, nil
		}
		// A state that an earlier release made on the bare mount point may have been in use since.
		if err == nil && cfg.checkIdentity(contents.Header) == nil {
			err = fmt.Errorf("state file %s is there and is this node's, so nothing was changed: start the driver", cfg.statePath())
		}
		return contents, err
	})
}

// origin is where a recovered state comes from.
type origin int

const (
	fromDisks origin = iota
	fromBackup
	afterLoss
)

func (cfg RecoveryConfig) replaceState(from origin, base func() (state.Contents, error)) (Recovered, error) {
	var result Recovered
	disks, err := cfg.newDisks()
	if err != nil {
		return result, err
	}
	lock, err := cfg.lock()
	if err != nil {
		return result, err
	}
	defer func() { _ = lock.Close() }()
	contents, err := base()
	if err != nil {
		return result, err
	}
	if contents.Header.ID == "" {
		if contents.Header, err = cfg.headerFromMarkers(disks, from); err != nil {
			return result, err
		}
	}
	vetted := cfg.Layout
	if from == afterLoss {
		vetted.IdentityFile = ""
	}
	if err := vetted.vet(contents.Header, disks); err != nil {
		return result, err
	}
	if result.Notes, err = cfg.reconcileWithDisks(disks, from, &contents); err != nil {
		return result, err
	}

	fault.Point("recovery.write.before")
	path := cfg.statePath()
	aside := path + ".replaced-" + time.Now().UTC().Format("20060102T150405.000Z")
	if err := os.Link(path, aside); err == nil {
		result.SetAside = aside
	} else if !errors.Is(err, fs.ErrNotExist) {
		return result, fmt.Errorf("keep the old state file: %w", err)
	}
	if err := state.Write(path, contents); err != nil {
		return result, fmt.Errorf("write state file %s: %w", path, err)
	}
	fault.Point("recovery.write.after")
	if err := cfg.writeIdentity(contents.Header); err != nil {
		return result, err
	}
	contents.Header.Format = state.Format()
	return cfg.report(disks, contents, result), nil
}

// reconcileWithDisks brings contents up to date with the disks, and returns notes for the operator.
func (cfg RecoveryConfig) reconcileWithDisks(disks []*disk, from origin, contents *state.Contents) (notes []string, err error) {
	logs := map[*disk]labelLog{}
	for _, d := range disks {
		logs[d] = d.labels.read()
		// The data directory may have been lost whole, with its marker, while other disks remain.
		if found, _ := d.readMarker(); found == nil && d.dir == fspath.Resolve(cfg.DataDir) {
			if err := d.mark(); err != nil {
				return nil, err
			}
		}
		if err := d.present(); err != nil {
			return nil, err
		}
		if !slices.Contains(contents.Header.Disks, d.name) {
			contents.Header.Disks = append(contents.Header.Disks, d.name)
		}
		notes = append(notes, cfg.survey(d, logs[d], contents)...)
	}
	if from == fromBackup {
		for _, d := range disks {
			notes = append(notes, judgeUnlabelled(d, logs[d], contents)...)
		}
	}
	return slices.Concat(notes, dropPathTwins(contents), renameTwins(contents)), nil
}

func (cfg RecoveryConfig) headerFromMarkers(disks []*disk, from origin) (state.Header, error) {
	for _, d := range disks {
		found, err := d.readMarker()
		if err != nil {
			return state.Header{}, fmt.Errorf("%w: remove it if it is damaged", err)
		}
		if found != nil {
			return state.Header{ID: found.State, NodeID: found.Node}, nil
		}
	}
	if from == afterLoss {
		return state.Header{ID: uuid.NewString(), NodeID: cfg.NodeID}, nil
	}
	if _, err := os.Stat(disks[0].path(volumesDir)); err != nil {
		return state.Header{}, fmt.Errorf("no driver has used %s: give the --data-dir and every --disk that it runs with", disks[0].dir)
	}
	identity, err := cfg.readIdentity()
	return state.Header{ID: cmp.Or(identity.State, uuid.NewString()), NodeID: cfg.NodeID}, err
}

// report describes contents through a manager that has no store and does no work.
func (cfg RecoveryConfig) report(disks []*disk, contents state.Contents, result Recovered) Recovered {
	m := &Manager{key: ident.NodeKey(cfg.NodeID), disks: disks, paths: newPathIndex()}
	m.indexRecords(contents)
	result.Format, result.Volumes, result.Snapshots, result.Strays = contents.Header.Format, m.List("", 0), m.ListSnapshots("", "", 0), m.Strays()
	result.Leftovers = m.Leftovers()
	for _, rec := range contents.Volumes {
		if rec.Phase == state.Ready && rec.Managed && m.dataProblem(rec) != nil {
			result.Missing = append(result.Missing, rec.Name)
		}
	}
	return result
}
