package disk

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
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

// identity is the content of Layout.IdentityFile. It is zero while the node has never had a state.
type identity struct {
	State string `json:"state"`
	Node  string `json:"node"`
}

func (d *DataDir) readIdentity() (found identity, err error) {
	if d.identityFile == "" {
		return found, nil
	}
	if dir := fspath.Resolve(d.Path); fspath.Within(fspath.Resolve(d.identityFile), dir) {
		return found, fmt.Errorf("--identity-file %s lies in the data directory %s, and would go missing with it: keep it on the system's disk", d.identityFile, dir)
	}
	data, err := os.ReadFile(d.identityFile)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(bytes.TrimSpace(data)) == 0 {
		return found, nil
	}
	if err != nil {
		return found, fmt.Errorf("--identity-file: %w", err)
	}
	if json.Unmarshal(data, &found) != nil || found.State == "" {
		return identity{}, fmt.Errorf("--identity-file %s was not written by the driver, or is damaged: make sure that the disk of %s is mounted, then remove the file", d.identityFile, d.Path)
	}
	return found, nil
}

// CheckStateIsThere refuses a data directory without a state on a node that has had one.
func (d *DataDir) CheckStateIsThere() error {
	if known, err := d.readIdentity(); err != nil || known.State == "" {
		return err
	}
	if info, err := os.Stat(d.StatePath); !errors.Is(err, fs.ErrNotExist) && (err != nil || info.Size() > 0) {
		return nil // Opening it tells the rest.
	}
	return fmt.Errorf("state file %s is missing or empty, but identity file %s says that this node has one: mount the disk of the data directory; "+
		"if only the file is lost, run \"hostpath-csi state restore\" or \"hostpath-csi state rebuild\"; if the disk is gone for good, run \"hostpath-csi state start-over\"",
		d.StatePath, d.identityFile)
}

// CheckIdentity refuses a state other than the one that the node has had.
func (d *DataDir) CheckIdentity(header state.Header) error {
	known, err := d.readIdentity()
	if err == nil && known.State != "" && known.State != header.ID {
		return fmt.Errorf("state file %s is not the one that identity file %s names: mount the right disk at %s; if that disk is gone for good, run \"hostpath-csi state start-over\"",
			d.StatePath, d.identityFile, d.Path)
	}
	return err
}

// WriteIdentity has the identity file name a state. A node that had none thus takes on the state that it finds.
func (d *DataDir) WriteIdentity(header state.Header) error {
	want := identity{State: header.ID, Node: header.NodeID}
	if known, _ := d.readIdentity(); d.identityFile == "" || known == want {
		return nil
	}
	path := fspath.Resolve(d.identityFile)
	data, _ := json.Marshal(want) // It always encodes.
	err := durable.MkdirAll(filepath.Dir(path))
	if err == nil {
		err = durable.WriteFile(path, append(data, '\n'))
	}
	if err != nil {
		return fmt.Errorf("write --identity-file %s: %w: give a file in a directory that the driver may write to", d.identityFile, err)
	}
	return nil
}

// KnownStateID returns the ID of the state that the identity file names, if it names one.
func (d *DataDir) KnownStateID() (string, error) {
	known, err := d.readIdentity()
	return known.State, err
}
