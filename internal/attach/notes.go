package attach

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/mountflags"
)

// note says that a volume was about to be mounted at a target. Only the kernel knows whether it still is.
// Notes are not synced: a power cut takes the mounts along with them.
type note struct {
	Volume     string                `json:"volume"`
	Target     string                `json:"target"`
	Staging    bool                  `json:"staging,omitempty"`
	Raw        bool                  `json:"raw,omitempty"`
	Exclusive  bool                  `json:"exclusive,omitempty"`
	Attributes mountflags.Attributes `json:"attributes"`
	Root       identity              `json:"root"`

	// The first release wrote none of these.
	Boot     string `json:"boot,omitempty"`
	Sequence string `json:"sequence,omitempty"` // of a raw device; see filesystem.Sequence
	Options  string `json:"options,omitempty"`  // of the filesystem, a line each
	// Unmounted marks the stage of a directory, which mounts nothing. Root is then the bare target's.
	Unmounted bool `json:"unmounted,omitempty"`
}

// repeats reports whether n asks for just what old did.
func (n *note) repeats(old note) bool {
	if old.Boot == "" {
		old.Options = n.Options
	}
	old.Boot, old.Sequence = n.Boot, n.Sequence
	return old == *n
}

// hasOptions reports whether the target was mounted with each of the options.
func (n *note) hasOptions(options []string) bool {
	own := strings.Split(n.Options, "\n")
	return !slices.ContainsFunc(options, func(option string) bool { return !slices.Contains(own, option) })
}

// stagedDevice is the file in a staging directory at which a raw block volume is bound.
const stagedDevice = "device"

func (n *note) mountPoint() string {
	if n.Raw && n.Staging {
		return filepath.Join(n.Target, stagedDevice)
	}
	return n.Target
}

func (n *note) onTop() bool {
	seen, err := look(unix.AT_FDCWD, n.mountPoint())
	return err == nil && seen.mounted && seen.identity == n.Root
}

// holds reports whether the volume is still at the target. In doubt, it is.
func (n *note) holds() bool {
	seen, err := look(unix.AT_FDCWD, n.mountPoint())
	if err != nil {
		return !isAbsent(err)
	}
	if n.Unmounted {
		return seen.identity == n.Root && n.Boot == bootID()
	}
	if !seen.mounted || seen.identity == n.Root {
		return seen.mounted
	}
	// Something else is there, perhaps on top of the volume. That is rare enough to read the table for.
	layers, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != n.mountPoint(), false })
	return err != nil || len(layers) > 1
}

// notes keeps one note for each target, in memory and as the first line of a file. The files are used
// again and again: making one costs as much as the mount itself, and needs room on the disk.
type notes struct {
	dir      string
	mu       sync.Mutex
	byTarget map[string]*note
	byVolume map[string][]*note
	files    map[string]string // by target
	spare    []string

	unaccounted *unaccounted
}

func newNotes(dir, unaccountedDir string) *notes {
	return &notes{
		dir: dir, byTarget: map[string]*note{}, byVolume: map[string][]*note{}, files: map[string]string{},
		unaccounted: &unaccounted{dir: unaccountedDir, volumes: map[string]bool{}},
	}
}

// load keeps notes whose targets are bare, as after a reboot, since those are about to be mounted again.
// It changes no file, and returns those that can be removed.
func (ns *notes) load(known func(id string) bool) (useless []string, err error) {
	entries, err := os.ReadDir(ns.dir)
	if err != nil {
		return nil, fmt.Errorf("read the notes of mounts: %w", err)
	}
	clear(ns.files) // It is run again if the start finds the disk full.
	ns.spare = nil
	for _, entry := range entries {
		path := filepath.Join(ns.dir, entry.Name())
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("read the note of a mount: %w", err)
		}
		line, _, _ := bytes.Cut(data, []byte{'\n'})
		n := new(note)
		if len(line) == 0 {
			ns.spare = append(ns.spare, path)
			continue
		}
		// A power cut, which leaves nothing mounted, can tear a note or bring back one that was dropped.
		if json.Unmarshal(line, n) != nil || n.Target == "" || ns.files[n.Target] != "" || !known(n.Volume) && !n.holds() {
			useless = append(useless, path)
			continue
		}
		ns.files[n.Target] = path
		ns.set(n.Target, n)
	}
	return useless, nil
}

// fileFor returns the file of a target's note, giving it one if need be.
func (ns *notes) fileFor(target string) string {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	switch last := len(ns.spare) - 1; {
	case ns.files[target] != "":
	case last >= 0:
		ns.files[target], ns.spare = ns.spare[last], ns.spare[:last]
	default:
		ns.files[target] = filepath.Join(ns.dir, rand.Text())
	}
	return ns.files[target]
}

// writeLine doesn't truncate, which would make ext4 flush the file.
func writeLine(path string, line []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(append(line, '\n'))
	return errors.Join(err, file.Close())
}

func (ns *notes) set(target string, n *note) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if old := ns.byTarget[target]; old != nil {
		delete(ns.byTarget, target)
		if ns.byVolume[old.Volume] = slices.DeleteFunc(ns.byVolume[old.Volume], func(o *note) bool { return o == old }); len(ns.byVolume[old.Volume]) == 0 {
			delete(ns.byVolume, old.Volume)
		}
	}
	if n != nil {
		ns.byTarget[target] = n
		ns.byVolume[n.Volume] = append(ns.byVolume[n.Volume], n)
	}
}

func (ns *notes) at(target string) *note {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	return ns.byTarget[target]
}

// covers reports whether a mount point is that of a note.
func (ns *notes) covers(point string) bool {
	n := cmp.Or(ns.at(point), ns.at(filepath.Dir(point)))
	return n != nil && n.mountPoint() == point
}

func (ns *notes) put(n *note) error {
	if old := ns.at(n.Target); old != nil && *old == *n {
		return nil
	}
	data, err := json.Marshal(n)
	if err == nil {
		err = writeLine(ns.fileFor(n.Target), data)
	}
	if err != nil {
		ns.drop(n.Target)
		return fmt.Errorf("note the mount: %w", err)
	}
	ns.set(n.Target, n)
	return nil
}

// drop forgets a target's note, if it has one. The target's lock is held.
func (ns *notes) drop(target string) {
	ns.set(target, nil)
	ns.mu.Lock()
	path := ns.files[target]
	delete(ns.files, target)
	ns.mu.Unlock()
	if path == "" {
		return
	}
	finishes(func() {
		if writeLine(path, nil) != nil {
			_ = os.Remove(path)
			return
		}
		ns.mu.Lock()
		defer ns.mu.Unlock()
		ns.spare = append(ns.spare, path)
	})
}

func (ns *notes) of(id string) []*note {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	return slices.Clone(ns.byVolume[id])
}

// live returns a volume's notes whose targets still hold it, in order.
func (ns *notes) live(id string) []*note {
	live := slices.DeleteFunc(ns.of(id), func(n *note) bool { return !n.holds() })
	slices.SortFunc(live, func(a, b *note) int { return strings.Compare(a.Target, b.Target) })
	return live
}
