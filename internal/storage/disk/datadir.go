package disk

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// DataDir is the directory of the state file. It need not be one of the disks.
type DataDir struct {
	Path      string
	StatePath string
	Ballast   *Ballast

	nodeID       string
	identityFile string
}

// NewDataDir describes a layout's data directory. It changes nothing.
func NewDataDir(layout Layout) *DataDir {
	return &DataDir{
		Path: layout.DataDir, StatePath: filepath.Join(layout.DataDir, "state.db"),
		Ballast: &Ballast{path: filepath.Join(layout.DataDir, "ballast"), statePath: filepath.Join(layout.DataDir, "state.db")},
		nodeID:  layout.NodeID, identityFile: layout.IdentityFile,
	}
}

// NewHeader returns the header of a state that has never been used.
func (d *DataDir) NewHeader() state.Header {
	return state.Header{ID: uuid.NewString(), NodeID: d.nodeID}
}

// Lock keeps other drivers and recovery commands out of the directory until the result is closed. bbolt's own lock
// would not cover the making or replacing of its file.
func (d *DataDir) Lock() (io.Closer, error) {
	if err := durable.MkdirAll(d.Path); err != nil {
		return nil, fmt.Errorf("make the data directory: %w", err)
	}
	dir, err := os.Open(d.Path)
	if err != nil {
		return nil, fmt.Errorf("open the data directory: %w", err)
	}
	// A killed driver's lock lasts until its last system call has returned.
	for deadline := time.Now().Add(2 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		if unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			return dir, nil
		}
		if time.Now().After(deadline) {
			_ = dir.Close()
			return nil, fmt.Errorf("state file %s %w: stop that driver, or give this one another --data-dir", d.StatePath, state.ErrLocked)
		}
	}
}

// Vet refuses a state that is not this node's or not these disks'.
func (d *DataDir) Vet(header state.Header, disks *Set) error {
	if header.NodeID != d.nodeID {
		return fmt.Errorf("state file %s belongs to node %q, not %q: use --node-id %s, since the node is part of every volume's ID",
			d.StatePath, header.NodeID, d.nodeID, header.NodeID)
	}
	if err := d.CheckIdentity(header); err != nil {
		return err
	}
	if err := disks.Vet(header); err != nil {
		return fmt.Errorf("state file %s %w", d.StatePath, err)
	}
	return nil
}
