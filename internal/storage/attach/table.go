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

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/mountflags"
)

// mountEntry says that a volume was about to be mounted at a target. Only the kernel knows whether it still is.
// Entries are not synced: a power cut takes the mounts along with them.
type mountEntry struct {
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
	// Placeholder marks a stage that shows nothing. Root is then the placeholder's.
	Placeholder bool `json:"placeholder,omitempty"`
	// TrafficBefore is what the volume's device had counted for its earlier users.
	TrafficBefore filesystem.Traffic `json:"traffic_before,omitzero"`
}

// sameRequest reports whether n asks for the same mount as old did.
func (n *mountEntry) sameRequest(old mountEntry) bool {
	if old.Boot == "" {
		old.Options = n.Options
	}
	old.Boot, old.Sequence, old.Placeholder, old.TrafficBefore = n.Boot, n.Sequence, n.Placeholder, n.TrafficBefore
	return old == *n
}

// hasOptions reports whether the target was mounted with each of the options.
func (n *mountEntry) hasOptions(options []string) bool {
	own := strings.Split(n.Options, "\n")
	return !slices.ContainsFunc(options, func(option string) bool { return !slices.Contains(own, option) })
}

// stagedDevice is the file in a staging directory at which a raw block volume is bound.
const stagedDevice = "device"

func (n *mountEntry) mountPoint() string {
	if n.Raw && n.Staging {
		return filepath.Join(n.Target, stagedDevice)
	}
	return n.Target
}

func (n *mountEntry) onTop() bool {
	_, onTop := n.top()
	return onTop
}

// top returns what the mount point shows, and whether that is this entry's mount.
func (n *mountEntry) top() (seen pathInfo, onTop bool) {
	seen, err := statPath(unix.AT_FDCWD, n.mountPoint())
	return seen, err == nil && seen.mounted && seen.identity == n.Root
}

// isMountedAtTarget reports whether the volume is still at the target. In doubt, it is.
func (n *mountEntry) isMountedAtTarget() bool {
	seen, err := statPath(unix.AT_FDCWD, n.mountPoint())
	if err != nil {
		return !isAbsent(err)
	}
	if !seen.mounted || seen.identity == n.Root {
		return seen.mounted
	}
	// Something else is there, perhaps on top of the volume. That is rare enough to read the kernel's list for.
	layers, err := layersAt(n.mountPoint())
	return err != nil || len(layers) > 1
}

// layersAt returns the mounts that are stacked at a path. It reads the kernel's whole list.
func layersAt(path string) ([]*mountinfo.Info, error) {
	return mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != path, false })
}

// mountTable is the driver's own list of its mounts. It keeps one entry for each target, in memory and as the first
// line of a file. The files are used again and again: making one costs as much as the mount itself, and needs room.
type mountTable struct {
	dir      string
	mu       sync.Mutex
	byTarget map[string]*mountEntry
	byVolume map[string][]*mountEntry
	files    map[string]string // by target
	spare    []string
}

func newMountTable(dir string) *mountTable {
	return &mountTable{dir: dir, byTarget: map[string]*mountEntry{}, byVolume: map[string][]*mountEntry{}, files: map[string]string{}}
}

// load keeps entries whose targets are bare, as after a reboot, since those are about to be mounted again.
// It changes no file, and returns those that can be removed.
func (t *mountTable) load(known func(id string) bool) (stale []string, err error) {
	entries, err := os.ReadDir(t.dir)
	if err != nil {
		return nil, fmt.Errorf("read the mount table: %w", err)
	}
	clear(t.files) // It is run again if the start finds the disk full.
	t.spare = nil
	for _, entry := range entries {
		path := filepath.Join(t.dir, entry.Name())
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("read the mount table: %w", err)
		}
		line, _, _ := bytes.Cut(data, []byte{'\n'})
		n := new(mountEntry)
		if len(line) == 0 {
			t.spare = append(t.spare, path)
			continue
		}
		// A power cut, which leaves nothing mounted, can tear an entry or bring back one that was dropped.
		if json.Unmarshal(line, n) != nil || n.Target == "" || t.files[n.Target] != "" || !known(n.Volume) && !n.isMountedAtTarget() {
			stale = append(stale, path)
			continue
		}
		t.files[n.Target] = path
		t.set(n.Target, n)
	}
	return stale, nil
}

// fileFor returns the file of a target's entry, giving it one if need be.
func (t *mountTable) fileFor(target string) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch last := len(t.spare) - 1; {
	case t.files[target] != "":
	case last >= 0:
		t.files[target], t.spare = t.spare[last], t.spare[:last]
	default:
		t.files[target] = filepath.Join(t.dir, rand.Text())
	}
	return t.files[target]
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

func (t *mountTable) set(target string, n *mountEntry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if old := t.byTarget[target]; old != nil {
		delete(t.byTarget, target)
		if t.byVolume[old.Volume] = slices.DeleteFunc(t.byVolume[old.Volume], func(o *mountEntry) bool { return o == old }); len(t.byVolume[old.Volume]) == 0 {
			delete(t.byVolume, old.Volume)
		}
	}
	if n != nil {
		t.byTarget[target] = n
		t.byVolume[n.Volume] = append(t.byVolume[n.Volume], n)
	}
}

func (t *mountTable) at(target string) *mountEntry {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byTarget[target]
}

// covers reports whether a mount point is that of an entry.
func (t *mountTable) covers(point string) bool {
	n := cmp.Or(t.at(point), t.at(filepath.Dir(point)))
	return n != nil && n.mountPoint() == point
}

func (t *mountTable) put(n *mountEntry) error {
	if old := t.at(n.Target); old != nil && *old == *n {
		return nil
	}
	data, err := json.Marshal(n)
	if err == nil {
		err = writeLine(t.fileFor(n.Target), data)
	}
	if err != nil {
		t.drop(n.Target)
		return fmt.Errorf("write the mount table: %w", err)
	}
	t.set(n.Target, n)
	return nil
}

// drop forgets a target's entry, if it has one. The target's lock is held.
func (t *mountTable) drop(target string) {
	t.set(target, nil)
	t.mu.Lock()
	path := t.files[target]
	delete(t.files, target)
	t.mu.Unlock()
	if path == "" {
		return
	}
	finishesInTime(func() {
		if writeLine(path, nil) != nil {
			_ = os.Remove(path)
			return
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.spare = append(t.spare, path)
	})
}

func (t *mountTable) of(id string) []*mountEntry {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.byVolume[id])
}

// live returns a volume's entries whose targets still hold it, in order.
func (t *mountTable) live(id string) []*mountEntry {
	live := slices.DeleteFunc(t.of(id), func(n *mountEntry) bool { return !n.isMountedAtTarget() })
	slices.SortFunc(live, func(a, b *mountEntry) int { return strings.Compare(a.Target, b.Target) })
	return live
}
