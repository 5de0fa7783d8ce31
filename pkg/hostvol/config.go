package hostvol

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/attach"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/image"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/mkdir"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/registered"
)

type (
	// Layout says where a node keeps its state and its volumes.
	Layout = disk.Layout
	// NamedDir is a directory with a name: a disk or a static volume.
	NamedDir = disk.NamedDir
	// Reserve is the part of each disk that is never promised.
	Reserve = disk.Reserve
)

// Config configures a Manager. Only the Layout's NodeID and DataDir are required.
type Config struct {
	Layout
	Overcommit    float64 // how many times its size a disk may promise; 0 for 1
	Reserve       Reserve
	Static        []NamedDir
	PluginDir     string // kept clear of volumes
	StrictRestore bool   // refuse to open while a volume's plugin is missing

	KeepDeleted    time.Duration // how long a deleted volume's storage is kept for an undelete
	InlineMaxBytes int64         // the largest inline volume that a pod may ask for; 0 to allow none

	Builtins   map[string]Plugin // "mkdir" and "image", the defaults, are added unless it has them
	Registered Plugin            // serves the parameter "path"; nil to allow no directory
	Catalog    Catalog           // nil for none
	Attacher   Attacher          // nil for the driver's own
	Remote     Remote            // nil for a node on its own
	Log        hclog.Logger      // nil for none
}

// forEngine checks the configuration, and fills in its defaults.
func (c Config) forEngine() (engine.Config, error) {
	switch {
	case c.NodeID == "" || c.DataDir == "":
		return engine.Config{}, errors.New("the configuration has no NodeID or no DataDir: give both")
	case !(c.Overcommit >= 0) || math.IsInf(c.Overcommit, 0):
		return engine.Config{}, fmt.Errorf("the configuration's Overcommit is %v: give a positive factor such as 1.0", c.Overcommit)
	}
	builtins := map[string]Plugin{volume.DefaultDirectoryPlugin: mkdir.Plugin{}, volume.DefaultImagePlugin: image.Plugin{}}
	maps.Copy(builtins, c.Builtins)
	if c.Registered == nil {
		c.Registered = registered.Plugin{}
	}
	if c.Log == nil {
		c.Log = hclog.NewNullLogger()
	}
	if c.Attacher == nil {
		c.Attacher = attach.New(c.RunDir(), c.Log)
	}
	return engine.Config{
		Layout: c.Layout, Policy: disk.Policy{Overcommit: cmp.Or(c.Overcommit, 1), Reserve: c.Reserve},
		Static: c.Static, PluginDir: c.PluginDir, StrictRestore: c.StrictRestore, KeepDeleted: max(c.KeepDeleted, 0), InlineMaxBytes: c.InlineMaxBytes,
		Builtins: builtins, Registered: c.Registered, Catalog: c.Catalog, Attacher: c.Attacher, Remote: c.Remote, Log: c.Log,
	}, nil
}
