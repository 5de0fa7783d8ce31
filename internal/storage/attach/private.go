package attach

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/mountflags"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// privateMounts are the driver's own temporary mounts, which no workload sees.
type privateMounts struct {
	log    hclog.Logger
	dir    string
	spares *spares // for when dir's disk is full
}

// dropLeftovers takes off those that a killed driver has left.
func (p *privateMounts) dropLeftovers() error {
	entries, err := os.ReadDir(p.dir)
	for _, entry := range entries {
		p.drop(filepath.Join(p.dir, entry.Name()))
	}
	return err
}

// withDir gives fn a directory to mount on, and takes the mount off afterwards.
func (p *privateMounts) withDir(fn func(dir string) error) error {
	dir, err := p.makeDir(p.dir)
	if volume.IsFull(err) {
		inMemory, release, spareErr := p.spares.openDir()
		if spareErr != nil {
			return errors.Join(err, spareErr)
		}
		defer release()
		dir, err = p.makeDir(inMemory)
	}
	if err != nil {
		return err
	}
	defer p.drop(filepath.Dir(dir))
	return fn(dir)
}

func (p *privateMounts) makeDir(in string) (string, error) {
	parent, err := os.MkdirTemp(in, parentPrefix)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(parent, volume.VisitedName)
	if err := os.Mkdir(dir, 0o700); err != nil {
		p.drop(parent)
		return "", err
	}
	return dir, nil
}

// parentPrefix begins the name of a directory that holds a private mount. One that the first release has left is a
// mount itself.
const parentPrefix = "in-"

func (p *privateMounts) drop(dir string) {
	point := dir
	if strings.HasPrefix(filepath.Base(dir), parentPrefix) {
		point = filepath.Join(dir, volume.VisitedName)
	}
	if unix.Unmount(point, 0) != nil {
		_ = unix.Unmount(point, unix.MNT_DETACH)
	}
	_ = os.Remove(point) // The next line tells of a failure.
	if err := os.Remove(dir); err != nil && !errors.Is(err, os.ErrNotExist) {
		p.log.Warn("a private mount stays until the next start", "error", err)
	}
}

// visit attaches and closes tree.
func (p *privateMounts) visit(tree *os.File, fn func(root string) error) error {
	defer func() { _ = tree.Close() }()
	return p.withDir(func(dir string) error {
		err := setAttributes(tree, mountflags.NoDevices)
		if err == nil {
			err = attachTree(tree, dir)
		}
		_ = tree.Close() // It would keep the mount busy.
		if err != nil {
			return err
		}
		return fn(dir)
	})
}
