// Package executable runs plugins that speak the protocol of Nomad's dynamic host volumes.
package executable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Config configures a Catalog.
type Config struct {
	Dir      string // absolute; may be absent
	RunDir   string // for the PID files of the runs under way; made when needed
	NodeID   string
	NodePool string
	Timeout  time.Duration // of create and delete
	MountNS  string        // a file that names the mount namespace to run in, if not the driver's

	// Observe, if set, is told of each run.
	Observe func(plugin, operation string, took time.Duration, err error)
}

// Catalog is a directory of plugins. It implements hostvol.Catalog.
type Catalog struct {
	cfg    Config
	bootID string
	slots  sync.Map // a *semaphore.Weighted for each plugin's name
}

// NewCatalog returns a Catalog. It changes nothing until a plugin is used.
func NewCatalog(cfg Config) *Catalog {
	return &Catalog{cfg: cfg, bootID: readBootID()}
}

// mostRuns bounds the creates and deletes of one plugin that run at once. Many plugins take a lock, and in a burst
// their runs would spend their time limit waiting for it.
const mostRuns = 8

// slotsOf returns what bounds the runs of a plugin.
func (c *Catalog) slotsOf(plugin string) *semaphore.Weighted {
	slots, _ := c.slots.LoadOrStore(plugin, semaphore.NewWeighted(mostRuns))
	return slots.(*semaphore.Weighted)
}

// Names lists the executables in the directory.
func (c *Catalog) Names() ([]string, error) {
	entries, err := os.ReadDir(c.cfg.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var names []string
	for _, entry := range entries {
		if c.check(entry.Name()) == nil {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// Lookup returns the named executable.
func (c *Catalog) Lookup(name string) (volume.Plugin, error) {
	if err := c.check(name); err != nil {
		return nil, err
	}
	return &plugin{catalog: c, name: name}, nil
}

func (c *Catalog) check(name string) error {
	if name == "" || !isPlainName(name) {
		return errors.New("a plugin is a name in the plugin directory, not a path")
	}
	// Links are followed as long as they stay inside, which a Kubernetes ConfigMap needs.
	path := filepath.Join(c.cfg.Dir, name)
	file, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%q does not exist", path)
	}
	if err != nil {
		return err
	}
	if dir, err := filepath.EvalSymlinks(c.cfg.Dir); err != nil || !strings.HasPrefix(file, dir+"/") {
		return fmt.Errorf("%q is a link that leaves the plugin directory", path)
	}
	if info, err := os.Stat(file); err != nil || !info.Mode().IsRegular() {
		return fmt.Errorf("%q is not an executable file", path)
	} else if info.Mode()&0o111 == 0 {
		return fmt.Errorf("%q is not an executable file, since it has no execute bit: run chmod +x on it", path)
	}
	return nil
}
