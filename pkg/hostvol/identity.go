package hostvol

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// identity is the content of Layout.IdentityFile. It is zero while the node has never had a state.
type identity struct {
	State string `json:"state"`
	Node  string `json:"node"`
}

func (l Layout) readIdentity() (found identity, err error) {
	if l.IdentityFile == "" {
		return found, nil
	}
	if dir := fspath.Resolve(l.DataDir); fspath.Within(fspath.Resolve(l.IdentityFile), dir) {
		return found, fmt.Errorf("--identity-file %s lies in the data directory %s, and would go missing with it: keep it on the system's disk", l.IdentityFile, dir)
	}
	data, err := os.ReadFile(l.IdentityFile)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(bytes.TrimSpace(data)) == 0 {
		return found, nil
	}
	if err != nil {
		return found, fmt.Errorf("--identity-file: %w", err)
	}
	if json.Unmarshal(data, &found) != nil || found.State == "" {
		return identity{}, fmt.Errorf("--identity-file %s was not written by the driver, or is damaged: make sure that the disk of %s is mounted, then remove the file", l.IdentityFile, l.DataDir)
	}
	return found, nil
}

// checkStateIsThere refuses a data directory without a state on a node that has had one.
func (l Layout) checkStateIsThere(known identity) error {
	if known.State == "" {
		return nil
	}
	if info, err := os.Stat(l.statePath()); !errors.Is(err, fs.ErrNotExist) && (err != nil || info.Size() > 0) {
		return nil // Opening it tells the rest.
	}
	return fmt.Errorf("state file %s is missing or empty, but identity file %s says that this node has one: mount the disk of the data directory; "+
		"if only the file is lost, run \"hostpath-csi state restore\" or \"hostpath-csi state rebuild\"; if the disk is gone for good, run \"hostpath-csi state start-over\"",
		l.statePath(), l.IdentityFile)
}

// checkIdentity refuses a state other than the one that the node has had.
func (l Layout) checkIdentity(header state.Header) error {
	known, err := l.readIdentity()
	if err == nil && known.State != "" && known.State != header.ID {
		return fmt.Errorf("state file %s is not the one that identity file %s names: mount the right disk at %s; if that disk is gone for good, run \"hostpath-csi state start-over\"",
			l.statePath(), l.IdentityFile, l.DataDir)
	}
	return err
}

// writeIdentity has the identity file name a state. A node that had none thus adopts the state that it finds.
func (l Layout) writeIdentity(header state.Header) error {
	want := identity{State: header.ID, Node: header.NodeID}
	if known, _ := l.readIdentity(); l.IdentityFile == "" || known == want {
		return nil
	}
	path := fspath.Resolve(l.IdentityFile)
	data, err := json.Marshal(want)
	if err == nil {
		err = durable.MkdirAll(filepath.Dir(path))
	}
	if err == nil {
		err = durable.Replace(path, func(temporary string) error { return os.WriteFile(temporary, append(data, '\n'), 0o600) })
	}
	if err != nil {
		return fmt.Errorf("write --identity-file %s: %w: give a file in a directory that the driver may write to", l.IdentityFile, err)
	}
	return nil
}
