package persist

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
)

// listFile is in the data directory, so it is lost only together with the state.
const listFile = "mounts.json"

// Mount is one that each start makes again.
type Mount struct {
	Volume   string `json:"volume"` // its whole ID
	Target   string `json:"target"` // free of links
	ReadOnly bool   `json:"read_only,omitempty"`
}

// list is the persistent mounts, in the order of their targets, so that each comes after those that it lies in.
type list struct {
	path     string
	changing sync.Mutex
	mounts   atomic.Pointer[[]Mount]
}

func readList(dataDir string) (*list, error) {
	l := &list{path: filepath.Join(dataDir, listFile)}
	var mounts []Mount
	text, err := os.ReadFile(l.path)
	if err == nil {
		err = json.Unmarshal(text, &mounts)
	}
	if err == nil && slices.ContainsFunc(mounts, func(m Mount) bool { return m.Volume == "" || !filepath.IsAbs(m.Target) }) {
		err = errors.New("an entry lacks its volume or an absolute target")
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the list of persistent mounts %s cannot be read: %w: repair it, or remove it and run each \"hostpath-csi volume mount --persist\" again", l.path, err)
	}
	slices.SortFunc(mounts, byTarget)
	l.mounts.Store(&mounts)
	return l, nil
}

func byTarget(a, b Mount) int { return strings.Compare(a.Target, b.Target) }

func (l *list) all() []Mount { return *l.mounts.Load() }

// replace durably takes out the mount at a target, and puts in the one given, if any.
func (l *list) replace(target string, with ...Mount) error {
	l.changing.Lock()
	defer l.changing.Unlock()
	mounts := append(slices.DeleteFunc(slices.Clone(l.all()), func(m Mount) bool { return m.Target == target }), with...)
	slices.SortFunc(mounts, byTarget)
	if slices.Equal(mounts, l.all()) {
		return nil
	}
	text, err := json.MarshalIndent(mounts, "", "  ")
	if err == nil {
		err = durable.WriteFile(l.path, append(text, '\n'))
	}
	if err != nil {
		return fmt.Errorf("write the list of persistent mounts: %w: make room on the disk of the data directory, and run this again", err)
	}
	l.mounts.Store(&mounts)
	return nil
}
