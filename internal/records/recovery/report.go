package recovery

import (
	"slices"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Recovered tells what a state holds.
type Recovered struct {
	Format    int
	Volumes   []volume.Volume
	Snapshots []volume.Snapshot
	Missing   []string // the names of volumes whose data is not there
	IfGone    []string // for each of Missing, what to do if its data does not come back
	Strays    []string // data without a record
	Leftovers []volume.Leftover
	Pools     []Pool
	Notes     []string // what the operator should know
	SetAside  string   // where the file that was replaced has been kept
}

// lacksData reports whether a volume's data is not there. A standby has only its last moment, or nothing before its first copy.
func (n *node) lacksData(backings *backing.Node, rec *state.Volume) bool {
	if !rec.HasOnlyMoments() {
		return backings.Missing(rec) != nil
	}
	d := n.disks.Named(rec.Disk)
	return d == nil || len(rec.Replica.History) > 0 && !moments.Of(d, rec.ID).Has(rec.Replica.History.Last()) && backings.Missing(rec) != nil
}

// report describes a state as a running driver would.
func (n *node) report(contents state.Contents) Recovered {
	result := Recovered{Format: contents.Header.Format, Volumes: []volume.Volume{}, Snapshots: []volume.Snapshot{}}
	result.Pools, result.Notes = n.pools(), n.unnamedPools()
	isUnseen := func(diskName string) bool {
		return slices.ContainsFunc(result.Pools, func(p Pool) bool { return p.Name == diskName && p.State == disk.PoolUnmounted })
	}
	volumes, known := map[string]*state.Volume{}, map[string]bool{}
	backings := backing.NewNode(backing.Config{Disks: n.disks, Record: func(id string) *state.Volume { return volumes[id] }})
	for _, rec := range contents.Volumes {
		volumes[rec.ID], known[rec.ID] = rec, true
		backings.New(rec) // It holds the volume's path, which is then no stray.
		if records.IsListed(rec.Phase) && rec.Deleted == 0 {
			result.Volumes = append(result.Volumes, backings.Describe(rec))
		}
		if rec.Phase == state.Ready && rec.Managed && !isUnseen(rec.Disk) && (n.hangs(rec.Disk) || n.lacksData(backings, rec)) {
			result.Missing, result.IfGone = append(result.Missing, rec.Name), append(result.IfGone, volume.IfDataIsGone(rec))
		}
	}
	for _, rec := range contents.Snapshots {
		if known[rec.ID] = true; records.IsListed(rec.Phase) && !rec.IsMoment() {
			result.Snapshots = append(result.Snapshots, volume.DescribeSnapshot(rec))
		}
	}
	for _, rec := range contents.Header.Leftovers {
		known[rec.ID] = true
	}
	for _, d := range n.disks.All() {
		result.Strays = append(result.Strays, backings.FindUnrecorded(d, func(id string) bool { return known[id] }).Strays...)
	}
	result.Leftovers = backings.Leftovers(contents.Header.Leftovers)
	slices.SortFunc(result.Volumes, func(a, b volume.Volume) int { return strings.Compare(a.ID, b.ID) })
	slices.SortFunc(result.Snapshots, func(a, b volume.Snapshot) int { return strings.Compare(a.ID, b.ID) })
	return result
}

func (n *node) hangs(diskName string) bool {
	problem := n.disks.Problem(diskName)
	return problem != nil && problem.Reason == volume.DiskHung
}
