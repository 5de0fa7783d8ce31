package server

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/attach"
	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/propagation"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/executable"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/image"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/mkdir"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/quota"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/registered"
)

func (c *Config) propagationNeeds() propagation.Needs {
	needs := propagation.Needs{KubeletDir: c.KubeletDir, Disks: []string{c.DataDir}, Borrowed: slices.Clone(c.AllowPaths)}
	for _, disk := range c.Disks {
		needs.Disks = append(needs.Disks, disk.Dir)
	}
	for _, static := range c.Static {
		needs.Borrowed = append(needs.Borrowed, static.Dir)
	}
	return needs
}

func (in *instance) openVolumes() (err error) {
	cfg := in.cfg
	if err := propagation.Check(cfg.propagationNeeds()); err != nil {
		return err
	}
	catalog := executable.NewCatalog(executable.Config{
		Dir: cfg.PluginDir, RunDir: filepath.Join(cfg.RunDir(), "plugins"), NodeID: cfg.NodeID, NodePool: cfg.NodePool,
		Timeout: cfg.PluginTimeout, MountNS: cfg.PluginMountNS, Observe: in.metrics.PluginRan,
	})
	in.volumes, err = hostvol.Open(hostvol.Config{
		Layout: cfg.Layout, Overcommit: cfg.Overcommit, Reserve: cfg.Reserve, Static: cfg.Static,
		PluginDir: cfg.PluginDir, StrictRestore: cfg.StrictRestore,
		Builtins:   map[string]hostvol.Plugin{"mkdir": mkdir.Plugin{}, "image": image.Plugin{}, "quota": quota.New(cfg.VolumeDirs())},
		Registered: registered.Plugin{Roots: cfg.AllowPaths},
		Catalog:    catalog, Attacher: attach.New(cfg.RunDir(), cfg.Log), Remote: in.cluster.Remote(), Log: cfg.Log,
	})
	if err != nil {
		return err
	}
	// One that will not end keeps only its own volume waiting.
	if err := catalog.EndOrphans(); err != nil {
		cfg.Log.Error("a plugin has outlived the last driver", "error", err)
	}
	return nil
}

// Recovery returns what the offline commands need to work on a node's data.
func Recovery(layout hostvol.Layout) hostvol.RecoveryConfig {
	return hostvol.RecoveryConfig{Layout: layout, Identify: identify}
}

// identify tells which built-in plugin would have made an entry of a volumes directory.
func identify(path string) (hostvol.Volume, bool) {
	info, err := os.Lstat(path)
	switch {
	case err != nil:
		return hostvol.Volume{}, false
	case info.Mode().IsRegular() && info.Size() > 0:
		_, found, err := filesystem.Inspect(path)
		return hostvol.Volume{Plugin: "image", Bytes: info.Size(), Enforced: true, Filesystem: found, Block: found == ""}, err == nil
	case !info.IsDir():
		return hostvol.Volume{}, false
	}
	if limit := fsquota.Limit(path); limit > 0 {
		return hostvol.Volume{Plugin: "quota", Bytes: limit, Enforced: true}, true
	}
	return hostvol.Volume{Plugin: "mkdir"}, true
}

// Prepare is the first act of any start, even of one that will be refused: it thaws what a killed driver had frozen.
func Prepare(layout hostvol.Layout, log hclog.Logger) {
	routeLibraryLogs(log)
	attach.ThawLeftovers(layout.RunDir(), log)
}
